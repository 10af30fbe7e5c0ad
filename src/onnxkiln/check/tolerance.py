"""The error that a check allows when the user names none, and how each output is compared."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln.base.formats import Precision
from onnxkiln.check.compare import Rule
from onnxkiln.graph.nodes import is_constant, subgraphs, values_read, with_nested
from onnxkiln.graph.operators import Kind, is_random, ml, operator

# Shares of the largest reference value. docs/checking.md gives the reason for each.
BY_PRECISION = {
    Precision.F32: 1e-3,
    Precision.AUTO: 1e-3,
    Precision.INT16: 5e-3,
    Precision.F16: 2e-2,
    Precision.BF16: 5e-2,
    Precision.INT8: 1e-1,
}
# The entry for int8 above serves language models and models that come quantized. Any other model
# with `precision="int8"` is held to this.
NARROWED_TO_INT8 = 3e-2

# The reference's Sigmoid is off by up to 2e-7 however small its result is. A detector that finds
# nothing in noise gives only such results, and they must not fail a more accurate engine.
LEAST_PROBABILITY_SCALE = 1e-3

# Limits on local errors that are tighter than the tolerance. Two float32 models on one engine round
# almost alike. A quantized model may exceed its limit only where noise in the reference does too.
SAME_ENGINE_LIMIT = 1e-5
QUANTIZED_LIMIT = 2e-2

_SMALLEST_NORMAL_FLOAT16 = 6.1e-5

_STORED_PRECISIONS = {ir.DataType.FLOAT16: Precision.F16, ir.DataType.BFLOAT16: Precision.BF16}


@dataclass(frozen=True)
class Limits:
    """What `check/local_errors.py` allows beyond the reference's own noise."""

    tolerance: float  # An output whose error is over this has failed already.
    error: float  # As a share of the largest value of a column, a channel or the whole tensor.
    bias: float | None = None  # The gain or the offset that all values may have.
    is_named: bool = False  # By the user, who then means it for every float, whole ones too.

    @property
    def noise(self) -> float:
        """The relative noise in each operand whose effect on the outputs is no error."""
        return min(self.error / 4, 0.1)

    @property
    def least_scale(self) -> float:
        """Smaller values may underflow, and are judged as if they were this large."""
        return _SMALLEST_NORMAL_FLOAT16 if self.error > BY_PRECISION[Precision.F32] else 1e-30


def limits_for(
    model: ir.Model, precision: Precision, tolerance: float | None, *, same_engine: bool = False
) -> Limits:
    if tolerance is not None:
        return Limits(tolerance, tolerance, is_named=True)
    tolerance = default_tolerance(model, precision)
    error = max(map(BY_PRECISION.__getitem__, [precision, *_stored_precisions(model)]))
    if quantizes_activations(model):
        error = max(error, QUANTIZED_LIMIT)
    if error > BY_PRECISION[Precision.F32]:
        return Limits(tolerance, error, bias=error / 2)
    return Limits(tolerance, SAME_ENGINE_LIMIT if same_engine else error)


def default_tolerance(model: ir.Model, precision: Precision = Precision.F32) -> float:
    return BY_PRECISION[lowest_precision(model, precision)]


def lowest_precision(model: ir.Model, precision: Precision = Precision.F32) -> Precision:
    """The lowest of the precision asked for and those of the model's own arithmetic."""
    found = [precision, *_stored_precisions(model)]
    if quantizes_activations(model):
        found.append(Precision.INT8)
    return max(found, key=BY_PRECISION.__getitem__)


def quantizes_activations(model: ir.Model) -> bool:
    """A last bit that differs then moves a value by a level, which the next layer amplifies."""
    return any(operator(node).quantizes() for node in model.graph.all_nodes())


def output_rules(model: ir.Model) -> dict[str, Rule]:
    inexact = _fed_by_floats(model)
    return {
        str(value.name): Rule(
            exact=value not in inexact,
            rounded=_is_rounded(value, inexact),
            least_scale=LEAST_PROBABILITY_SCALE if _is_probability(value) else 0.0,
        )
        for value in model.graph.outputs
    }


def _stored_precisions(model: ir.Model) -> set[Precision]:
    return {_STORED_PRECISIONS.get(dtype, Precision.F32) for dtype in _dtypes(model)}


def _is_rounded(output: ir.Value, inexact: set[ir.Value]) -> bool:
    """Whether its elements come from rounding or quantizing, and not from a choice."""
    pending, seen = [output], {output}
    while pending:
        if (node := pending.pop().producer()) is None:
            return True  # A float input.
        op = operator(node)
        if op.kind in Kind.QUANTIZATION or op.weight_levels or subgraphs(node):
            return True
        if op.chooses_from and (not op.returns_scores or node.outputs[0] not in seen):
            continue
        if op.kind in Kind.COMPARISON | Kind.SELECTION or isinstance(op, ml.Tabular):
            continue
        # Of a look-up, only the table counts.
        sources = [x for at, x in enumerate(node.inputs) if x in inexact and not op.table(at)]
        fresh = {x for x in sources if x not in seen and not is_constant(x)}
        pending += fresh
        seen |= fresh
        if not sources and op.kind not in Kind.MOVEMENT:
            return True  # Integers that became floats.
    return False


def _is_probability(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()):
        if not operator(node).rearranges:
            return operator(node).gives_probability
        value = node.inputs[0]
    return False


def _fed_by_floats(model: ir.Model) -> set[ir.Value]:
    """The values in which rounding could excuse a difference."""
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    sources = [*model.graph.inputs, *weights]
    inexact = {value for value in sources if value.dtype is None or value.dtype.is_floating_point()}
    for node in model.graph:
        measures = operator(node).kind is Kind.MEASUREMENT
        returned = [value for graph in subgraphs(node) for value in graph.outputs]
        reads_floats = not measures and not inexact.isdisjoint([*values_read(node), *returned])
        if reads_floats or any(map(_may_make_floats, with_nested(node))):
            inexact.update(node.outputs)
    return inexact


def _dtypes(model: ir.Model) -> set[ir.DataType]:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    declared = {value.dtype for value in [*values, *model.graph.inputs] if value.dtype is not None}
    return declared.union(*(_named_dtypes(node) for node in model.graph.all_nodes()))


def _named_dtypes(node: ir.Node) -> Iterator[ir.DataType]:
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.value.dtype
        elif name in ("to", "dtype") and attribute.type == ir.AttributeType.INT:
            yield ir.DataType(attribute.as_int())


def _may_make_floats(node: ir.Node) -> bool:
    kinds = {attribute.type for attribute in node.attributes.values()}
    return (
        bool(kinds & {ir.AttributeType.FLOAT, ir.AttributeType.FLOATS})
        or is_random(node)
        or any(dtype.is_floating_point() for dtype in _named_dtypes(node))
    )
