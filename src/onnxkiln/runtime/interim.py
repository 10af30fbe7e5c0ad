"""`load(wait=False)`: the source runs on ONNX Runtime until the prepared model is there."""

from onnxkiln.base.errors import DeviceError, InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.formats import Precision
from onnxkiln.base.notices import inform
from onnxkiln.base.report import Check, Report
from onnxkiln.preparation.interpreter import obstacle_to_preparing
from onnxkiln.runtime.background import Preparation, start_preparing
from onnxkiln.runtime.lookup.caching import Prepared, writable
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import require_whole
from onnxkiln.runtime.opening import open_model
from onnxkiln.runtime.sharing import Handle, LoadedModel
from onnxkiln.targets.manifest import Manifest
from onnxkiln.targets.ort.unprepared import open_unprepared
from onnxkiln.targets.target import facts_here

_REPORT = Report(
    target="ort",
    precision=Precision.F32,
    check=Check("not checked", reason="ONNX Runtime runs the model as it is"),
    fallback="it is being prepared in the background",
)


class Pending:
    """The prepared model that a session will switch to."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._preparation: Preparation | None = None
        self._obstacle = obstacle_to_preparing()
        if self._obstacle is None:
            origin.cache = writable(origin.cache)
            try:
                self._preparation = start_preparing(origin)
            except (KilnError, OSError) as error:
                self._obstacle = str(error)

    def is_due(self) -> bool:
        """Whether preparing has ended, well or badly."""
        return self._preparation is None or self._preparation.is_over()

    def open(self, threads: int) -> Handle:
        """Open the prepared model, waiting for it if need be, or raise why there is none."""
        due = self.is_due()
        if due and (why := self._obstacle or (self._preparation and self._preparation.failure())):
            raise KilnError(why)
        return open_model(self._origin, threads, lambda _: None, may_prepare=not due)


def open_interim(origin: Origin, threads: int) -> tuple[Handle, Pending] | None:
    """Open the source itself, and start preparing it. None if ONNX Runtime does not take it.

    Preparing then either copes with the model, or has the clearer error.
    """
    query = origin.query()
    require_whole(query.source)
    source = origin.pin()
    try:
        facts_here(query.targets[0], origin.options)  # A missing device shows here.
        runner, interface, details = open_unprepared(
            source.files, source.name, origin.options, threads
        )
    except (DeviceError, InputError, ModelError, UnsupportedError) as error:
        inform(f"waiting for {source.label} to be prepared: {error}")
        return None
    manifest = Manifest(interface, _REPORT, facts={}, details=details)
    unprepared = Prepared(manifest, source.files, source.label, lambda: source)
    pending = Pending(origin)
    return Handle(LoadedModel(unprepared, origin.options, runner)), pending
