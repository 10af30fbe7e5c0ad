"""Opens a prepared model, or shares one that is open, and issues its warnings."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from onnxkiln.base.cpu import host_cpu
from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Watch
from onnxkiln.runtime.lookup.caching import Prepared
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.sharing import Handle, LoadedModel, share
from onnxkiln.store.cache import Cache
from onnxkiln.targets.target import target_named

if TYPE_CHECKING:
    import onnx_ir as ir


class _NotPrepared(Exception):
    pass


def open_model(origin: Origin, threads: int, watch: Watch, *, may_prepare: bool = True) -> Handle:
    """Open a model, preparing it first if need be."""

    def obtain() -> Prepared:
        return origin.obtain(watch, may_prepare=may_prepare)

    return _open_shared(origin, threads, obtain, lambda: watch(0.0), may_discard=may_prepare)


def open_if_prepared(origin: Origin, threads: int) -> Handle | None:
    """Open a model unless that means waiting for it to be prepared, here or by another thread."""

    def give_up() -> NoReturn:
        raise _NotPrepared

    try:
        return _open_shared(origin, threads, lambda: origin.find() or give_up(), give_up)
    except _NotPrepared:
        return None


def _open_shared(
    origin: Origin,
    threads: int,
    obtain: Callable[[], Prepared],
    wait: Callable[[], None],
    *,
    may_discard: bool = True,
) -> Handle:
    if origin.named_cpu and not origin.named_cpu.runs_on(host_cpu()):
        raise InputError(
            f"code for {origin.named_cpu.name} cannot run on this {host_cpu().name} CPU. "
            "It can only be prepared here, with `onnxkiln prepare`."
        )

    def load() -> LoadedModel:
        return _open(obtain, origin.options, threads, may_discard)

    handle = origin.on_device_or_cpu(lambda: share(origin.identity, threads, load, wait))
    try:
        with handle as loaded:
            report = announce(loaded.manifest.report, loaded.place, origin)
    except BaseException:
        handle.close()
        raise
    handle.manifest = handle.manifest._replace(report=report)
    return handle


def open_variant(
    model: "ir.Model", options: Options, threads: int, cache: Cache | None = None
) -> Handle:
    """Open a changed copy of a source model. It is prepared and cached like any other."""
    import tempfile

    from onnxkiln.graph.io.write import write_model

    with tempfile.TemporaryDirectory(prefix="onnxkiln-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_model(model, path)
        return open_model(Origin(path, options, cache or Cache(), threads), threads, lambda _: None)


def _open(
    obtain: Callable[[], Prepared], options: Options, threads: int, may_discard: bool
) -> LoadedModel:
    prepared = obtain()
    try:
        target = target_named(prepared.manifest.report.target)
        runner = target.open_runner(prepared.files, prepared.manifest.details, options, threads)
        return LoadedModel(prepared, options, runner)
    except BaseException as error:
        prepared.release()
        if not (isinstance(error, ModelError) and prepared.discard and may_discard):
            raise
        # It opened when it was checked, so it has been damaged since.
        inform(f"preparing again, because {prepared.place} does not open: {error}")
        prepared.discard()
    return _open(obtain, options, threads, may_discard=False)


def announce(report: Report, place: str, origin: Origin) -> Report:
    """Issue the report's warnings, and add the fallback from a device if this call made one."""
    for message in report.warnings:
        warn(message)
    if report.check.status == "not checked":
        warn(f"the model was not checked against its source: {report.check.reason}", once_for=place)
    return dataclasses.replace(report, fallback=origin.fallback) if origin.fallback else report
