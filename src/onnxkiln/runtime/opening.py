"""Opens a prepared model, or shares one that is open, and issues its warnings."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkiln.base.cpu import host_cpu
from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Watch
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.sharing import Handle, LoadedModel, share
from onnxkiln.store.cache import Cache

if TYPE_CHECKING:
    import onnx_ir as ir


def open_model(origin: Origin, threads: int, watch: Watch, *, may_prepare: bool = True) -> Handle:
    if origin.named_cpu and not origin.named_cpu.runs_on(host_cpu()):
        raise InputError(
            f"code for {origin.named_cpu.name} cannot run on this {host_cpu().name} CPU. "
            "It can only be prepared here, with `onnxkiln prepare`."
        )

    def attempt() -> Handle:
        return share(
            origin.identity,
            threads,
            lambda: _open(origin, threads, may_prepare, watch),
            lambda: watch(0.0),
        )

    handle = origin.on_device_or_cpu(attempt)
    try:
        with handle as loaded:
            report = announce(loaded.manifest.report, loaded.place, origin)
    except BaseException:
        handle.close()
        raise
    handle.manifest = handle.manifest._replace(report=report)
    return handle


def open_variant(model: "ir.Model", options: Options, threads: int) -> Handle:
    """Open a changed copy of a source model. It is prepared and cached like any other."""
    import tempfile

    from onnxkiln.graph.io.write import write_model

    with tempfile.TemporaryDirectory(prefix="onnxkiln-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_model(model, path)
        return open_model(Origin(path, options, Cache()), threads, lambda _: None)


def _open(
    origin: Origin, threads: int, may_prepare: bool, watch: Watch, *, retry: bool = True
) -> LoadedModel:
    prepared = origin.obtain(watch, may_prepare=may_prepare)
    try:
        return LoadedModel(prepared, origin.options, threads)
    except BaseException as error:
        prepared.release()
        if not (isinstance(error, ModelError) and prepared.discard and may_prepare and retry):
            raise
        # It opened when it was checked, so it has been damaged since.
        inform(f"preparing again, because {prepared.place} does not open: {error}")
        prepared.discard()
    return _open(origin, threads, may_prepare, watch, retry=False)


def announce(report: Report, place: str, origin: Origin) -> Report:
    """Issue the report's warnings, and add the fallback from a device if this call made one."""
    for message in report.warnings:
        warn(message)
    if report.check.status == "not checked":
        warn(f"the model was not checked against its source: {report.check.reason}", once_for=place)
    return dataclasses.replace(report, fallback=origin.fallback) if origin.fallback else report
