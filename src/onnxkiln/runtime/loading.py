"""`load` and `prepare`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import InputError
from onnxkiln.base.options import (
    Providers,
    Samples,
    Shapes,
    checked_count,
    checked_options,
)
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, start_watch
from onnxkiln.runtime.lookup.caching import listed_name
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import Model
from onnxkiln.runtime.opening import announce
from onnxkiln.runtime.session import Recipe, Session, open_session
from onnxkiln.store.cache import Cache

PathLike = str | os.PathLike[str]


def load(
    model: Model,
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
    cpu: str | None = None,
    padding: str = "keep",
    cache_dir: PathLike | None = None,
    prepare: bool = True,
    cancel: Event | None = None,
    progress: Callable[[float], object] | None = None,
    wait: bool = True,
) -> Session:
    """Open a model for running, preparing it first if the cache does not hold it.

    Args:
        model: A path, bytes, an `onnx.ModelProto`, a .kiln file or
            `hf://owner/repo[@revision]/path/model.onnx`.
        target: "native", "ort", "webgpu", or "auto" for native if it can and ort otherwise.
        threads: The most threads that one run may use. By default, all usable cores.
        precision: "f32", "int16", "bf16", "int8" or "f16". A target that cannot stays in float32
            and warns. "auto" gives each layer the fastest format that holds `tolerance`.
        shapes: Input name to sizes, with None for one that stays free.
        providers: ONNX Runtime's providers, each a name or (name, options).
        require_device: Whether to raise DeviceError instead of falling back to the CPU.
        samples: Inputs for the check against the source, as a list of dicts.
        tolerance: The error allowed in that check, as a share of each column's largest value.
        skip: Names of passes to leave out.
        cpu: The CPU to prepare for, such as "x86-64-v3". Also ONNXKILN_CPU.
        padding: With "skip", positions that the attention mask hides are not computed, and are 0
            in the outputs. With "keep", they are skipped only where no output can tell.
        cache_dir: The cache's folder. Also ONNXKILN_CACHE.
        prepare: False raises ModelError instead of preparing.
        cancel: An Event. Once it is set, loading raises Cancelled.
        progress: Called with a fraction that rises to 1.0.
        wait: False answers on ONNX Runtime at once, prepares in the background, and then switches.
    """
    options = checked_options(
        target=target,
        precision=precision,
        shapes=shapes,
        providers=providers,
        require_device=require_device,
        samples=samples,
        tolerance=tolerance,
        skip=skip,
        cpu=cpu,
        padding=padding,
    )
    count = usable_cores() if threads is None else checked_count("threads", threads)
    watch = start_watch("preparing", None, cancel, progress)
    origin = Origin(model, options, Cache(cache_dir), count)
    named = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    cache_root = origin.cache.root if cache_dir else None
    recipe = Recipe(
        named and listed_name(named), origin.digest, origin.options, cache_root, prepare, wait
    )
    session = open_session(recipe, origin, count, watch)
    try:
        if progress is not None:
            progress(1.0)
    except BaseException:
        session.close()
        raise
    return session


def prepare(
    model: Model,
    output: PathLike | None = None,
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
    cpu: str | None = None,
    padding: str = "keep",
    cache_dir: PathLike | None = None,
    prepare: bool = True,
    cancel: Event | None = None,
    progress: Callable[[float], object] | None = None,
) -> Report:
    """Prepare a model into the cache without opening it, and write the .kiln file `output`.

    The options are those of `load`. Here `cpu` may name a CPU that this machine cannot run, and
    `threads` has no effect.
    """
    options = checked_options(
        target=target,
        precision=precision,
        shapes=shapes,
        providers=providers,
        require_device=require_device,
        samples=samples,
        tolerance=tolerance,
        skip=skip,
        cpu=cpu,
        padding=padding,
    )
    if threads is not None:
        checked_count("threads", threads)
    if output is not None and Path(output).suffix.lower() != ".kiln":
        raise InputError(f"the output must be a file whose name ends in .kiln, not {output}")
    watch = start_watch("preparing", None, cancel, progress)
    origin = Origin(model, options, Cache(cache_dir))
    to_file = output is not None
    prepared = origin.on_device_or_cpu(
        lambda: origin.obtain(watch, may_prepare=prepare, exact=to_file, persistent=not to_file)
    )
    try:
        if output is not None:
            from onnxkiln.runtime.lookup.kiln import write_kiln

            write_kiln(Path(output), prepared, origin.options, origin.cache)
    finally:
        prepared.release()
    report = announce(prepared.manifest.report, prepared.place, origin)
    if progress is not None:
        progress(1.0)
    return report
