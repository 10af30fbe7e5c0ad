"""`onnxkiln verify`: do two models, or one model on two targets, give the same answers?"""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import CheckError, InputError, KilnError
from onnxkiln.base.formats import Precision
from onnxkiln.base.merged import decode_mapping, stack_inputs
from onnxkiln.base.options import Samples, Shapes, checked_options
from onnxkiln.base.report import Check
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.compare import Difference
from onnxkiln.check.derandomize import derandomized, random_nodes
from onnxkiln.check.divergence import Divergence, divergence_at, first_divergence, shared_ancestors
from onnxkiln.check.explain import Edit, Run
from onnxkiln.check.reference import Reference, with_outputs
from onnxkiln.check.tolerance import default_tolerance, lowest_precision
from onnxkiln.graph.half.rounding import with_real_rounding
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.signature import input_specs
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.runtime.lookup.source import Model
from onnxkiln.runtime.opening import open_variant
from onnxkiln.runtime.packing import MergedSignature
from onnxkiln.runtime.session import Session

REFERENCE = "reference"  # Unoptimized ONNX Runtime, as a target of this command.


@dataclass(frozen=True)
class Verification:
    """The verdict, each output's largest difference, and where a failure begins."""

    check: Check
    outputs: dict[str, Difference]
    first_divergence: Divergence | None = None

    @property
    def passed(self) -> bool:
        return self.check.status == "passed"

    @property
    def unseen(self) -> tuple[str, ...]:
        """The outputs and branches that were not compared."""
        return self.check.unseen

    def __bool__(self) -> bool:
        return self.passed


def verify(
    a: Model,
    b: "Model | None" = None,
    *,
    targets: str | Sequence[str] = (),
    precision: str = "f32",
    samples: Samples | None = None,
    shapes: Shapes | None = None,
    tolerance: float | None = None,
) -> Verification:
    """Compare `b` with `a`. A disagreement is returned, not raised.

    Args:
        a: The model whose answers count as right.
        b: The model to compare with it. By default `a` itself, on the target "auto".
        targets: Where `b` runs, or a pair of where `a` and `b` run. "reference", the default for
            .onnx files, is unoptimized ONNX Runtime with real float16 arithmetic.
        precision: The precision that `b` is prepared in.
        samples: Inputs, as a dict or a list of dicts. By default they are generated.
        shapes: Sizes for the generated inputs.
        tolerance: The error allowed, as a share of each column's largest value.
    """
    options = checked_options(
        precision=precision, samples=samples, shapes=shapes, tolerance=tolerance
    )
    precision = options.precision
    first_target, second_target = _targets(
        targets, prepares=b is None or precision != Precision.F32
    )
    with ExitStack() as stack:
        first = _Side(a, first_target, Precision.F32, stack)
        second = _Side(a if b is None else b, second_target, precision, stack)
        _share_noise(first, second)
        if default_tolerance(second.model) > default_tolerance(first.model, precision):
            precision = lowest_precision(second.model)
        pins = _fixed_sizes(_original_inputs(first.model), _original_inputs(second.model))
        baseline = Baseline(
            first.model,
            samples=options.samples,
            shapes={**pins, **options.shapes},
            precision=precision,
        )
        if not baseline.answers:
            return Verification(Check("not checked", reason=baseline.obstacle), {})
        if b is not None:
            baseline.cover_branches_of(
                second.model, lambda inputs: _adapted(inputs, first.model, second.model)
            )
        if precision == Precision.F32:
            baseline.vary()
        baseline.answer_with(first.open(first.model))
        check, found = baseline.examine(
            second.open(first.model),
            precision=precision,
            tolerance=tolerance,
            rebuild=functools.partial(second.open, first.model),
            same_engine=first.target == second.target == REFERENCE,
        )
        outputs = {name: max((f[name] for f in found), key=_error) for name in (found or [{}])[0]}
        divergence = None
        if check.status == "failed" and len(found) == len(baseline.answers):
            worst = max(range(len(found)), key=lambda at: max(map(_error, found[at].values())))
            allowed = check.tolerance or 0.0
            wrong = {n: each for n, each in found[worst].items() if not each.error <= allowed}
            divergence = _locate(first, second, baseline.samples[worst], wrong, allowed)
    return Verification(check, outputs, divergence)


def inputs_of(model: Model) -> list[TensorSpec]:
    source = source_of(model)
    return _original_inputs(read_model(source.path()))


class _Side:
    """One of the two models, and where it runs."""

    def __init__(
        self, given: Model, target: str | None, precision: Precision, stack: ExitStack
    ) -> None:
        self._given, self._precision, self._stack = given, precision, stack
        self._source = source_of(given)  # Its files last as long as it does.
        self.model = read_model(self._source.path())
        is_kiln = isinstance(given, str | os.PathLike) and str(given).lower().endswith(".kiln")
        self.target = target or ("auto" if is_kiln else REFERENCE)
        if self.target == REFERENCE and precision != Precision.F32:
            raise InputError(f'precision "{precision}" needs a target other than the reference')
        self._is_derandomized = False

    def derandomize(self, *, by_name: bool) -> None:
        if random_nodes(self.model):
            self.model, self._is_derandomized = derandomized(self.model, by_name=by_name), True

    def open(self, first: ir.Model, edit: Edit | None = None) -> Run:
        """Return a function of `first`'s inputs, which runs the model as `edit` leaves it."""
        model = edit(self.model) if edit else self.model
        if self.target == REFERENCE:
            run: Run = Reference(with_real_rounding(model)).run
        else:
            changed = model if edit or self._is_derandomized else None
            try:
                run = self._load(changed, None)
            except CheckError:  # How far off it is, and where, is what the user came to see.
                run = self._load(changed, math.inf)
        return lambda inputs: run(_adapted(inputs, first, model))

    def _load(self, changed: ir.Model | None, tolerance: float | None) -> Run:
        if changed is None:
            session = load(
                self._given, target=self.target, precision=self._precision, tolerance=tolerance
            )
            return self._stack.enter_context(session).run
        options = checked_options(
            target=self.target, precision=self._precision, tolerance=tolerance
        )
        threads = usable_cores()
        session = Session(open_variant(changed, options, threads), threads)
        return self._stack.enter_context(session).run


def _targets(targets: str | Sequence[str], *, prepares: bool) -> list[str | None]:
    named: list[str | None] = [targets] if isinstance(targets, str) else list(targets)
    if len(named) > 2:
        raise InputError(f"there are two sides to run, but {len(named)} targets were named")
    for target in named:
        if target != REFERENCE:
            checked_options(target=str(target))
    return [None, *(named or ["auto" if prepares else None])][-2:]


def _share_noise(first: _Side, second: _Side) -> None:
    """Pair the random nodes by name if one model kept the other's names, and else by order."""
    ours, theirs = ({node.name for node in random_nodes(side.model)} for side in (first, second))
    for side in (first, second):
        side.derandomize(by_name=ours <= theirs or theirs <= ours)


def _fixed_sizes(free: Sequence[TensorSpec], fixed: Sequence[TensorSpec]) -> Shapes:
    """The sizes that the second model has pinned and the first leaves free."""
    others = {spec.name: spec.shape for spec in fixed}
    pins = {}
    for spec in free:
        other = others.get(spec.name)
        if spec.shape is not None and other is not None and len(other) == len(spec.shape):
            pins[spec.name] = [
                theirs if isinstance(theirs, int) and not isinstance(ours, int) else None
                for ours, theirs in zip(spec.shape, other, strict=True)
            ]
    return pins


def _original_inputs(model: ir.Model) -> list[TensorSpec]:
    return list(MergedSignature(model.metadata_props, input_specs(model), ()).inputs.values())


def _adapted(inputs: Mapping[str, Array], first: ir.Model, model: ir.Model) -> dict[str, Array]:
    """The inputs of `first` as `model` takes them, which may have merged or narrowed them."""
    apart = dict(inputs)
    for name, members in decode_mapping(first.metadata_props)[0].items():
        apart.update(zip(members, map(np.asarray, apart.pop(name)), strict=True))
    narrow = {spec.name for spec in input_specs(model) if spec.dtype == np.int32}
    return {
        name: array.astype(np.int32) if name in narrow and array.dtype == np.int64 else array
        for name, array in stack_inputs(model.metadata_props, apart).items()
    }


def _locate(
    first: _Side,
    second: _Side,
    inputs: Mapping[str, Array],
    wrong: Mapping[str, Difference],
    allowed: float,
) -> Divergence | None:
    names = shared_ancestors(first.model, second.model, wrong)
    # Making every tensor an output stops fusions. If that hides the fault, name the output.
    for edit in (functools.partial(with_outputs, names=names), None):
        try:
            expected, actual = (side.open(first.model, edit)(inputs) for side in (first, second))
        except KilnError:
            continue
        if found := first_divergence(first.model, names, actual, expected, allowed):
            return found
    # A flaw that only the tests of local errors see is within the tolerance in every tensor.
    flawed = (name for name in names if name in wrong and wrong[name].reason)
    return next((divergence_at(first.model, name, wrong[name]) for name in flawed), None)


def _error(difference: Difference) -> float:
    return difference.error
