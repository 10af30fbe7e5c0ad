"""`onnxkiln bench`: one model on onnxkiln and on its peers, with equal threads and precision."""

import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.formats import Precision
from onnxkiln.base.padding import Padding, zero_hidden
from onnxkiln.base.report import Check
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import largest_error
from onnxkiln.check.derandomize import random_nodes
from onnxkiln.check.inputs.search import generate_inputs
from onnxkiln.check.inputs.sizes import Pins
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import EXTERNAL_FILES, read_model
from onnxkiln.graph.io.write import write_model
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.tools.bench.contenders import Run, open_onnxruntime, open_openvino
from onnxkiln.tools.bench.processes import time_start
from onnxkiln.tools.bench.rounds import alternate

STARTS = 3


@dataclass(frozen=True)
class Standing:
    """One runtime's results. Times are medians in seconds, and memory is in bytes."""

    runtime: str
    precision: str
    latency: float
    latency_spread: tuple[float, float]  # The fastest and the slowest round.
    warm_start: float | None  # From import to first answer in a fresh process, with warm caches.
    private_memory: int | None
    difference: float | None  # From unoptimized ORT, as a share of its largest value.


@dataclass(frozen=True)
class Bench:
    """`standings` has onnxkiln first. `absent` says why each other peer took no part.

    `auto` is a float32 model's result with `precision="auto"`, if that narrows any layer.
    """

    target: str
    fallback: str | None
    check: Check
    threads: int
    shapes: dict[str, tuple[int, ...]]
    standings: tuple[Standing, ...]
    absent: dict[str, str] = field(default_factory=dict)
    auto: Standing | None = None


@dataclass(frozen=True)
class Contender:
    """An opened runtime, and what a fresh process needs to open it again."""

    runtime: str
    precision: str
    run: Run
    model: str
    options: Mapping[str, Any]


def bench(
    session: Session,
    model: str,
    options: Mapping[str, Any],
    *,
    given: Mapping[str, Array] | None = None,
    shapes: Pins | None = None,
    rounds: int = 7,
    progress: Callable[[float], None] | None = None,
) -> Bench:
    """Measure `session`, which is `load(model, **options)`. Inputs not `given` are generated."""
    report = session.report
    with (
        executor_of(session).handle as opened,
        opened.source() as path,
        tempfile.TemporaryDirectory() as scratch,
        ExitStack() as stack,
    ):
        source = read_model(path)
        (inputs,) = generate_inputs(source, shapes=shapes, given=given or {}, count=1)
        session.run(inputs)  # Its complaint about a bad input is the clearest.
        expected = deterministic_answer(source, inputs)
        if any(file.is_symlink() for file in source.meta[EXTERNAL_FILES]):
            # The peers may refuse data behind a link, as Hugging Face's cache has it.
            path = Path(scratch, "model.onnx")
            write_model(source, path, external=True)
        peers, absent = open_peers(path, inputs, session.threads, report.precision, scratch)
        contenders = [Contender("onnxkiln", report.precision, session.run, model, options), *peers]
        if auto := _with_auto_precision(session, model, options, stack):
            contenders.append(auto)
        runs = {str(at): partial(c.run, inputs) for at, c in enumerate(contenders)}
        times = alternate(runs, rounds, progress)
        padding = opened.manifest.interface.padding if opened.options.padding == "skip" else None

        def difference(contender: Contender) -> float | None:
            if expected is None:
                return None
            actual = dict(contender.run(inputs))
            if isinstance(padding, Padding):  # Skipped positions do not count.
                for answer in (actual, expected):
                    zero_hidden(answer, inputs[padding.mask], padding)
            return largest_error(actual, expected)

        standings = [
            _standing(c, times[at], inputs, difference(c))
            for at, c in zip(runs, contenders, strict=True)
        ]
    input_shapes = {name: array.shape for name, array in inputs.items()}
    return Bench(
        report.target,
        report.fallback,
        report.check,
        session.threads,
        input_shapes,
        tuple(standings[:-1] if auto else standings),
        absent,
        standings[-1] if auto else None,
    )


def _with_auto_precision(
    session: Session, model: str, options: Mapping[str, Any], stack: ExitStack
) -> Contender | None:
    """The same model with `precision="auto"`, if it is in float32 now and would not stay so."""
    if session.report.precision is not Precision.F32 or not session.report.formats:
        return None
    options = {**options, "precision": Precision.AUTO}
    auto = stack.enter_context(load(model, **options))
    if auto.report.precision is not Precision.AUTO:
        return None
    return Contender("onnxkiln", Precision.AUTO, auto.run, model, options)


def deterministic_answer(source: ir.Model, inputs: Mapping[str, Array]) -> dict[str, Array] | None:
    """The reference's outputs. None if it has none, or if they are random on these inputs."""
    try:
        reference = Reference(source)
    except ModelError:
        return None
    answer = reference.run(inputs)
    return None if random_nodes(source) and largest_error(reference.run(inputs), answer) else answer


def open_peers(
    path: Path, inputs: Mapping[str, Array], threads: int, precision: str, cache: str = ""
) -> tuple[list[Contender], dict[str, str]]:
    """The peers that can run the model, and for each of the others, why not.

    A peer computes in float32 unless it has the precision asked for.
    """
    shared = precision if precision == "bf16" else "f32"
    settings: dict[str, tuple[Callable[..., Run], dict[str, Any]]] = {
        "onnxruntime": (open_onnxruntime, {"threads": threads}),
        "openvino": (open_openvino, {"threads": threads, "precision": shared, "cache": cache}),
    }
    peers, absent = [], {}
    for runtime, (open_peer, options) in settings.items():
        if importlib.util.find_spec(runtime) is None:
            absent[runtime] = f"not installed: pip install {runtime}"
            continue
        try:
            run = open_peer(str(path), **options)
            run(inputs)
        except Exception as error:  # Each peer has errors of its own.
            absent[runtime] = " ".join(str(error).split())[:200]
        else:
            peers.append(
                Contender(runtime, options.get("precision", "f32"), run, str(path), options)
            )
    return peers, absent


def _standing(
    contender: Contender,
    times: list[float],
    inputs: Mapping[str, Array],
    difference: float | None,
) -> Standing:
    try:
        starts = [
            time_start(contender.runtime, contender.model, contender.options, inputs)
            for _ in range(STARTS)
        ]
    except KilnError:
        if contender.runtime == "onnxkiln":
            raise
        starts = []
    memory = starts[-1][1] if starts else None
    return Standing(
        runtime=contender.runtime,
        precision=contender.precision,
        latency=statistics.median(times),
        latency_spread=(min(times), max(times)),
        warm_start=statistics.median(seconds for seconds, _ in starts) if starts else None,
        private_memory=None if memory is None else memory.private,
        difference=difference,
    )
