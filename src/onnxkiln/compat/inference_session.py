"""A stand-in for `onnxruntime.InferenceSession`, as lenient about inputs as that is."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.options import Options
from onnxkiln.base.ort import CPU, runtime
from onnxkiln.base.signature import SizesDisagree
from onnxkiln.base.specs import TensorSpec
from onnxkiln.compat.session_options import Providers, load_options
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.opening import open_variant
from onnxkiln.runtime.session import Session, loaded_model, manifest_of

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Takes the arguments of ONNX Runtime's class, and also the options of `onnxkiln.load`.

    Like that class it needs no closing.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._source, self._sess_options, self._options = path_or_bytes, sess_options, options
        self._lock = threading.Lock()
        self._held = _Held()
        weakref.finalize(self, self._held.close)
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again for other providers."""
        options = load_options(self._sess_options, providers, provider_options, self._options)
        session = load(self._source, **options)
        self._held.close()
        self._session = self._held["named"] = session
        self._provider_options = dict(options["providers"] or ())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the outputs as a list. Setting `run_options.terminate` cancels the run."""
        inputs, wanted = self._converted(input_feed), output_names or None
        cancel = run_options and SimpleNamespace(is_set=lambda: run_options.terminate)
        try:
            answer = self._session.run(inputs, wanted, cancel=cancel)
        except SizesDisagree:
            answer = self._with_unnamed_axes().run(inputs, wanted, cancel=cancel)
        return [answer[name] for name in wanted or (spec.name for spec in self._session.outputs)]

    def get_inputs(self) -> list[NodeArg]:
        return [self._node_arg(spec) for spec in self._session.inputs if not _has_default(spec)]

    def get_outputs(self) -> list[NodeArg]:
        return [self._node_arg(spec) for spec in self._session.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._node_arg(spec) for spec in self._session.inputs if _has_default(spec)]

    def get_modelmeta(self) -> SimpleNamespace:
        about = manifest_of(self._session).interface.about
        return SimpleNamespace(**about, custom_metadata_map=self._session.metadata)

    def get_providers(self) -> list[str]:
        """The providers in use. The native engine counts as the CPU provider."""
        return list(manifest_of(self._session).details.get("providers", [CPU]))

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(self._provider_options.get(name, {})) for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._sess_options or runtime().SessionOptions()

    def disable_fallback(self) -> None:
        """Do nothing: a run never moves to another provider."""

    def io_binding(self) -> None:
        raise UnsupportedError(
            "onnxkiln has no IO binding. Use onnxkiln.load, whose run takes buffers as `out`"
        )

    def _node_arg(self, spec: TensorSpec) -> NodeArg:
        tensor = f"tensor({_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name)})"
        types = manifest_of(self._session).details.get("types", {})
        return NodeArg(spec.name, types.get(spec.name, tensor), list(spec.shape or ()))

    def _converted(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """ONNX Runtime casts lists, unwraps its own values, and takes any shape for a scalar."""
        if not isinstance(feed, Mapping):
            return feed
        specs, converted = self._session._signature.inputs, dict(feed)
        for name, value in feed.items():
            spec = specs.get(name)
            if spec is None or spec.dtype.hasobject:
                continue
            if type(value).__name__ == "OrtValue":
                value = value.numpy()
            elif type(value) is list:
                value = _cast(value, spec)
            is_one_number = spec.shape == () and isinstance(value, np.ndarray) and value.size == 1
            converted[name] = value.reshape(()) if is_one_number else value
        return converted

    def _with_unnamed_axes(self) -> Session:
        """Exporters give one name to axes that differ, and ONNX Runtime does not mind.

        Our kernels rely on the names, so such inputs go to the model prepared without them.
        """
        with self._lock:
            if "unnamed" not in self._held:
                with loaded_model(self._session) as model, model.source() as path:
                    session = _load_with_unnamed_axes(path, model.options, self._session.threads)
                self._held["unnamed"] = session
            return self._held["unnamed"]


class _Held(dict[str, Session]):
    """The sessions to close when their InferenceSession is collected."""

    def close(self) -> None:
        while self:
            self.popitem()[1].close()


def _has_default(spec: TensorSpec) -> bool:
    return spec.optional and not (spec.dtype.hasobject and spec.shape is None)


def _cast(values: list[Any], spec: TensorSpec) -> Any:
    try:
        return np.array(values, spec.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f'input "{spec.name}" cannot be read as {spec.dtype}: {error}') from None


def _load_with_unnamed_axes(source: Path, options: Options, threads: int) -> Session:
    """Load the model so that no two of its free sizes need agree."""
    import onnx_ir as ir

    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.signature import pin_shapes

    model = read_model(source)
    pin_shapes(model, options.shapes)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [axis if isinstance(axis, int) else None for axis in value.shape]
            )
    return Session(open_variant(model, options, threads), threads)
