"""Compiles a cleaned-up model into one program image."""

import mmap
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import onnx_ir as ir

from onnxkiln.base.cpu import Cpu, native_obstacle, usable_cores
from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.formats import FormatPlan, Formats, Precision
from onnxkiln.base.options import IN_PLACE, SLIDING_WINDOW
from onnxkiln.base.progress import Progress, counting
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import InPlace, StateLayout
from onnxkiln.compiler.entries import header_of, plan_entry_point, plan_in_place
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.lowering.model import lower_model
from onnxkiln.compiler.lowering.streaming import lower_step
from onnxkiln.compiler.runtime.library import linked_runtime
from onnxkiln.compiler.schedule.library import Library
from onnxkiln.compiler.schedule.planner import Planner
from onnxkiln.compiler.select.formats import is_language_model, plan_formats
from onnxkiln.compiler.tensor.scope import Settings
from onnxkiln.engine.image import ImageWriter
from onnxkiln.engine.program import Program
from onnxkiln.engine.stream_layout import describe_stream
from onnxkiln.graph.analysis.appends import find_appends, find_bounded_caches, state_layout
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.graph.nodes import count_nodes
from onnxkiln.graph.signature import input_specs

_MOST_PACKERS = 4  # Each holds one whole weight, and they write one at a time.


@dataclass(frozen=True)
class Compilation:
    rewrites: tuple[Rewrite, ...]
    outputs: tuple[TensorSpec, ...]
    formats: Formats  # The format that each layer was compiled in.
    delegated: tuple[Rewrite, ...]
    in_place: InPlace | None
    weight_bytes: int
    _library: Library

    @property
    def kernels(self) -> dict[str, str]:
        """The LLVM IR of each kernel."""
        return self._library.sources()


@contextmanager
def _within_the_stack() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsupportedError(
            "the native engine cannot run a model whose sizes or indices are nested so deeply"
        ) from None


@contextmanager
def _writing_weights(image: ImageWriter, progress: Progress) -> Iterator[None]:
    """Other threads pack the deferred weights meanwhile. NumPy and LLVM both give up the GIL."""
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_PACKERS), "onnxkiln-pack")
    try:
        writes = [pool.submit(write) for write in image.deferred]
        yield
        after_write = counting(progress, len(writes))
        for write in writes:
            write.result()
            after_write()
    finally:
        pool.shutdown(cancel_futures=True)


@_within_the_stack()
def compile_model(
    model: ir.Model,
    file: BinaryIO,
    *,
    cpu: Cpu,
    formats: FormatPlan | None = None,
    skip: frozenset[str] = frozenset(),
    delegates: bool = False,
    state: StateLayout | None = None,
    progress: Progress | None = None,
) -> Compilation:
    if obstacle := native_obstacle(cpu):
        raise UnsupportedError(obstacle)
    report = progress or (lambda _: None)
    settings = Settings(cpu, formats or FormatPlan(), skip, is_language_model(model), delegates)
    isa, lowered = isa_for(cpu), lower_model(model, settings)
    report(0.1)

    image, library = ImageWriter(file), Library(isa)
    bounded = [] if SLIDING_WINDOW in skip else find_bounded_caches(model)
    appends = [] if IN_PLACE in skip else [*find_appends(model), *bounded]
    steps = 2 * count_nodes(model) * (2 if appends else 1)  # About one kernel for each node.
    planner = Planner(library, image, counting(lambda share: report(0.1 + 0.5 * share), steps))
    entry_points = [plan_entry_point(planner, lowered)]
    rewrites, in_place = [*planner.rewrites, *lowered.scope.rewrites], None
    if appends:
        try:
            step = lower_step(model, settings, appends, lowered)
        except (ModelError, UnsupportedError) as error:
            rewrites.append(Rewrite(IN_PLACE, (), str(error)))
        else:
            rewrites += [Rewrite(IN_PLACE, ()), *step.rewrites]
            in_place = step.description
            entry_points.append(plan_in_place(planner, step, entry_points[0]))
    inputs, state = input_specs(model), state or state_layout(model)
    pairs = usual_pairs(inputs, lowered.specs, state.appends)
    stream = describe_stream(entry_points[0], inputs, lowered.specs, pairs, state, in_place)
    report(0.6)

    weight_bytes = image.weight_bytes
    with _writing_weights(image, lambda share: report(0.8 + 0.2 * share)):
        code = library.linked(lambda share: report(0.6 + 0.2 * share)), linked_runtime(isa)
    image.finish(header_of(planner, entry_points, stream, lowered.objects, *code))
    report(1.0)
    delegated = tuple(dict.fromkeys(lowered.scope.delegated))
    return Compilation(
        tuple(rewrites),
        lowered.specs,
        lowered.scope.formats,
        delegated,
        in_place,
        weight_bytes,
        library,
    )


def compile_and_open(
    model: ir.Model, cpu: Cpu, precision: Precision = Precision.F32
) -> tuple[Program, Compilation]:
    """Compile a model and open it in this process, with no cache and no check."""
    with tempfile.TemporaryFile() as file:
        compilation = compile_model(
            model, file, cpu=cpu, formats=plan_formats(model, cpu, precision)
        )
        file.flush()
        image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Program(memoryview(image)), compilation
