"""Prepares a model for each CPU, and writes the files of an export."""

import dataclasses
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.errors import InputError
from onnxkiln.base.options import Options
from onnxkiln.base.padding import Padding
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Watch
from onnxkiln.base.system import map_file
from onnxkiln.engine.image import Image
from onnxkiln.exporting.edges import exported_header, exported_interface
from onnxkiln.exporting.linking import header_text, link_library
from onnxkiln.exporting.platforms import WEB, System
from onnxkiln.exporting.tables import Build, ModelSource
from onnxkiln.exporting.web import files as web
from onnxkiln.exporting.web.script import WeightsSummary
from onnxkiln.exporting.weights import MAGIC, Relocated, WeightsFile
from onnxkiln.exporting.wrapper import MARK, wrapper_model
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import Model
from onnxkiln.store.cache import Cache
from onnxkiln.targets.native import PROGRAM

# What each file of every release's exports holds, in the order of `Paths`.
_MARKS = (
    rb"\A/\* The C interface of a model that onnxkiln exported",
    MARK.encode(),
    rb"\A" + MAGIC,
    MAGIC,
)
_IMPORT_LIBRARY_MARK = rb"(?s)\A!<arch>.*kiln_abi_version"


class Paths(NamedTuple):
    header: Path
    onnx: Path
    weights: Path
    library: Path


@dataclass(frozen=True)
class ExportSpec:
    """Everything about an export but the model."""

    name: str
    system: System
    cpus: Sequence[Cpu]
    options: Options
    cache_dir: Path | None
    may_prepare: bool
    onnx_suffix: str = "onnx"

    def origin(self, model: Model, cpu: Cpu) -> Origin:
        options = dataclasses.replace(self.options, cpu=cpu.full_name)
        return Origin(model, options, Cache(self.cache_dir))

    def paths(self, folder: Path) -> Paths:
        suffixes = "d.ts" if self.system == WEB else "h", self.onnx_suffix, "weights"
        names = [f"{self.name}.{suffix}" for suffix in suffixes]
        names.append(self.system.file_name.format(self.name))
        return Paths(*(folder / name for name in names))

    def files(self, folder: Path) -> dict[Path, bytes]:
        """Each file, with a pattern that only an export's own matches. The library comes last."""
        paths = self.paths(folder)
        marks = dict(zip(paths, _MARKS, strict=True))
        if self.system.name == "windows":
            return {paths.library.with_suffix(".lib"): _IMPORT_LIBRARY_MARK} | marks
        if self.system != WEB:
            return marks
        own = {folder / name: mark for name, mark in web.marks(self.name, self.cpus).items()}
        return {path: marks[path] for path in (paths.onnx, paths.weights)} | own


def check_replaceable(files: Mapping[Path, bytes]) -> None:
    """The user names only the folder, so a file that is there already may be anyone's."""
    for path, mark in files.items():
        if not (path.exists() or path.is_symlink()):
            continue
        if not path.is_file() or ((data := map_file(path)) and not re.search(mark, data)):
            raise InputError(
                f"{path} is in the way, and no export wrote it. "
                "Move it, or choose another name or folder."
            )


def zeroed_padding(model: Model, recipe: ExportSpec) -> Padding | None:
    """How the export's batches are padded, if its outputs are 0 at the padding."""
    if recipe.options.padding != "skip":
        return None
    origin = recipe.origin(model, recipe.cpus[0])
    prepared = origin.obtain(lambda _: None, may_prepare=recipe.may_prepare, exact=True)
    prepared.release()
    padding = prepared.manifest.interface.padding
    return padding if isinstance(padding, Padding) else None


def write_export(
    model: Model, source: Path, recipe: ExportSpec, folder: Path, watch: Watch
) -> list[Report]:
    """`source` is the model's ONNX file. Returns the report of each build."""
    paths, builds, reports = recipe.paths(folder), list[Build](), list[Report]()

    def watch_build(share: float) -> None:
        watch((len(builds) + share) / (len(recipe.cpus) + 1))

    with ExitStack() as stack:
        weights = WeightsFile(stack.enter_context(paths.weights.open("w+b")))
        for cpu in recipe.cpus:
            origin = recipe.origin(model, cpu)
            prepared = origin.obtain(watch_build, may_prepare=recipe.may_prepare, exact=True)
            stack.callback(prepared.release)
            image = Image(prepared.files.view(PROGRAM))
            interface = exported_interface(prepared.manifest.interface, image, source)
            header, blocks = weights.add(image)
            header = exported_header(header, interface, recipe.options)
            builds.append(Build(cpu, Relocated(header, blocks)))
            reports.append(prepared.manifest.report)
            if recipe.system == WEB:
                web.refuse_oversized(weights.size)
        watch_build(0.0)
        wrapper = wrapper_model(recipe.name, interface, source, origin.query().source.digest)
        paths.onnx.write_bytes(wrapper)
        stamp = weights.finish(recipe.options.padding)
        if recipe.system == WEB:
            headers = {x.cpu: x.plan.header for x in builds}
            summary = WeightsSummary(stamp, weights.size, weights.checksums())
            web.write_files(recipe.name, folder, interface, headers, summary, wrapper)
            return reports
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxkiln-")))
        tables = ModelSource(interface, work).text(recipe.name, builds, stamp, weights)
        link_library(recipe.name, tables, recipe.system, recipe.cpus[0], work, paths.library)
    paths.header.write_text(header_text(recipe.name))
    return reports
