"""`export`."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.extras import require
from onnxkiln.base.notices import warn
from onnxkiln.base.options import Providers, Samples, Shapes, checked_count, checked_options
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, start_watch
from onnxkiln.base.writing import check_outputs, drafts
from onnxkiln.exporting.check import check_export
from onnxkiln.exporting.platforms import WEB, default_cpus, resolve_cpus, system_named
from onnxkiln.exporting.web.files import refuse_oversized_source
from onnxkiln.exporting.writing import ExportSpec, check_replaceable, write_export, zeroed_padding
from onnxkiln.runtime.loading import PathLike
from onnxkiln.runtime.lookup.origin import Origin, paths_of, source_of
from onnxkiln.runtime.lookup.source import Model, Source
from onnxkiln.store.cache import Cache

_LONGEST_NAME = 100
_WRITING = 0.8  # The share of the progress that comes before the check.


@dataclass(frozen=True, kw_only=True)
class Export(Report):
    """The files of an export, with the report of its best build. `check` is the export's own."""

    library: Path  # For the web, the script.
    header: Path  # For the web, its types.
    weights: Path
    onnx: Path  # A model of one node, which runs the library as a custom operator.
    files: tuple[Path, ...]  # All that was written.
    system: str
    cpus: tuple[str, ...]


def export(
    model: Model,
    folder: PathLike,
    name: str | None = None,
    system: str | None = None,
    *,
    target: str = "auto",
    threads: int | None = None,
    precision: str = "f32",
    shapes: Shapes | None = None,
    providers: Providers | None = None,
    require_device: bool | None = None,
    samples: Samples | None = None,
    tolerance: float | None = None,
    skip: Iterable[str] = (),
    cpu: str | Sequence[str] | None = None,
    padding: str = "keep",
    cache_dir: PathLike | None = None,
    prepare: bool = True,
    cancel: Event | None = None,
    progress: Callable[[float], object] | None = None,
    wait: bool = True,
) -> Export:
    """Write a shared library, its C header and its weights into `folder`.

    For the web, write a JavaScript module, its types, its WebAssembly and its weights.

    Args:
        name: A C identifier, for the files and the functions. By default, the model file's name.
        system: "linux", "windows", "macos" or "web". By default, this machine's.
        cpu: One CPU or several. The library holds a build for each, and picks one when it opens.

    The other options are those of `load`, except that `threads` and `wait` have no effect. If
    anything fails, an earlier export in the folder stays as it was. No other file is replaced.
    """
    if target not in ("auto", "native") or providers:
        raise InputError(
            "an export runs the native engine, so it takes no other target or provider"
        )
    if threads is not None:
        checked_count("threads", threads)
    given = checked_options(
        target="native",
        precision=precision,
        shapes=shapes,
        samples=samples,
        tolerance=tolerance,
        skip=skip,
        padding=padding,
    )
    chosen, names = system_named(system), _checked_cpu_names(cpu)
    watch = start_watch("exporting", None, cancel, progress)
    require("export", "ziglang")
    cache = Cache(cache_dir)
    source = source_of(model, cache)
    options = Origin(model, given, cache).options  # A .kiln file brings its own.
    name = _checked_name(name, source)
    if chosen == WEB:
        require("export")
        refuse_oversized_source(source.path(), options.precision)
    names = names or default_cpus(chosen, options.precision, _is_quantized(source))
    cache_folder = None if cache_dir is None else Path(cache_dir)
    recipe = ExportSpec(name, chosen, resolve_cpus(names, chosen), options, cache_folder, prepare)

    sources, wrapper = paths_of(model, cache), recipe.paths(Path(folder)).onnx
    if wrapper.exists() and any(map(wrapper.samefile, sources)):  # NAME.onnx is the source itself.
        recipe = dataclasses.replace(recipe, onnx_suffix="op.onnx")
    paths, files = recipe.paths(Path(folder)), recipe.files(Path(folder))
    try:
        check_outputs(files, sources)
        check_replaceable(files)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with drafts([*files], sources) as staging:
            reports = write_export(
                model, source.path(), recipe, staging, lambda done: watch(_WRITING * done)
            )
            zeroed = zeroed_padding(model, recipe)
            check = check_export(
                source.path(), recipe, staging, reports, zeroed, lambda _: watch(_WRITING)
            )
            check_replaceable(files)
    except OSError as error:
        raise KilnError(f"cannot write {os.fspath(folder)}: {error.strerror}") from error

    best = reports[0]
    for message in best.warnings:
        warn(message)
    if check.status == "not checked":
        warn(f"the export was not checked against its source: {check.reason}")
    if progress is not None:
        progress(1.0)

    fields = vars(dataclasses.replace(best, check=check)) | paths._asdict()
    cpus = tuple(each.name for each in recipe.cpus)
    return Export(**fields, files=tuple(files), system=chosen.name, cpus=cpus)


def _checked_cpu_names(cpu: str | Sequence[str] | None) -> list[str]:
    names = list(cpu) if isinstance(cpu, list | tuple) else [] if cpu is None else [cpu]
    if not all(name and isinstance(name, str) for name in names):
        raise InputError(f'cpu must be a name such as "x86-64-v3", or a list of them, not {cpu!r}')
    return list(map(str, names))


def _checked_name(name: str | None, source: Source) -> str:
    if name is None:
        stem = Path(source.label).stem if Path(source.label).suffix else "model"
        return re.sub(r"^(?=\d)", "model_", re.sub(r"\W", "_", stem, flags=re.ASCII))[
            :_LONGEST_NAME
        ]
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise InputError(f"the name must be a C identifier, such as my_model, not {name!r}")
    if len(name) > _LONGEST_NAME:
        raise InputError(f"the name may have {_LONGEST_NAME} characters, and has {len(name)}")
    return name


def _is_quantized(source: Source) -> bool:
    """Whether any weight is an integer of 8 bits or fewer."""
    from onnxkiln.graph.io.read import read_model

    graphs = read_model(source.path()).graphs()
    dtypes = {value.dtype for graph in graphs for value in graph.initializers.values()}
    return any(dtype and dtype.is_integer() and dtype.bitwidth <= 8 for dtype in dtypes)
