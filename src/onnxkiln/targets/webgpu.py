"""The `webgpu` target: the `ort` target, on ONNX Runtime's WebGPU plugin.

The `ort` target already fits a graph to that provider. Naming this one picks the provider, and
makes a missing device an error rather than a reason to use the CPU.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkiln.base.errors import InputError
from onnxkiln.base.options import Options
from onnxkiln.targets import ort
from onnxkiln.targets.ort.providers import WEBGPU, accelerators
from onnxkiln.targets.target import Json

if TYPE_CHECKING:
    from onnxkiln.base.runner import Runner
    from onnxkiln.store.files import Files
    from onnxkiln.targets.job import Built, Job

CAPABILITIES, fits = ort.CAPABILITIES, ort.fits


def facts(options: Options) -> Json:
    return ort.facts(_on_plugin(options))


def requires_device(options: Options) -> bool:
    return options.require_device is not False


def prepare(job: "Job", folder: Path) -> "Built":
    return ort.prepare(dataclasses.replace(job, options=_on_plugin(job.options)), folder)


def open_runner(files: "Files", details: Json, options: Options, threads: int) -> "Runner":
    return ort.open_runner(files, details, _on_plugin(options), threads)


def _on_plugin(options: Options) -> Options:
    """`providers` may still name the plugin, to give it options."""
    named = dict(accelerators(options.providers))
    if others := [name for name in named if name != WEBGPU]:
        raise InputError(f'the target "webgpu" cannot use {others[0]}. Use the target "ort".')
    return dataclasses.replace(options, providers=((WEBGPU, named.get(WEBGPU, {})),))
