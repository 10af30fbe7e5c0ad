"""The traits and rules that describe an operator. Each default is the cautious answer."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Fact, FactTable, Unknown, need
from onnxkiln.graph.intervals import EVERYTHING, Interval
from onnxkiln.graph.nodes import attribute, constant, operands, subgraphs
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.sizes.dims import Shape


class Role(enum.Flag):
    """What an input is to its operator."""

    OTHER = 0
    DATA = enum.auto()  # Its values reach the result, and the operator computes in its dtype.
    SIZE = enum.auto()  # Sizes, axes, counts or scales.
    EXTENT = enum.auto()  # A size that can make the result arbitrarily large.
    TARGET = enum.auto()  # The target shape of a reshape.
    SCALAR = enum.auto()  # A bound, a fill or a condition, which a GPU kernel reads on the host.
    INDEX = enum.auto()  # Indices into a table.
    LENGTH = enum.auto()  # It may say how much of a sequence is in use.
    DIVISOR = enum.auto()  # The result is steep or undefined where this is near 0.
    EXACT = enum.auto()  # A small error moves the result by a whole step, a pixel or a phase.
    SIGNAL = enum.auto()  # A window slides over it.
    PAST = enum.auto()  # It may hold earlier keys or values.
    OFFSET = enum.auto()  # It is added or subtracted.
    FACTOR = enum.auto()  # It multiplies or divides, element by element.


class Kind(enum.Flag):
    """What an operator does to values."""

    OTHER = enum.auto()
    MOVEMENT = enum.auto()  # The result holds only elements of the data, and zeros.
    CONVERSION = enum.auto()  # The same numbers in the same places, perhaps in another type.
    EXTREMUM = enum.auto()
    ARITHMETIC = enum.auto()
    COMPARISON = enum.auto()
    SUMMATION = enum.auto()  # It combines any number of terms.
    NORMALIZATION = enum.auto()  # It divides by a deviation or a norm.
    QUANTIZATION = enum.auto()  # It reads or makes levels, by a scale.
    MEASUREMENT = enum.auto()  # It reads only its input's shape.
    SELECTION = enum.auto()  # How much of its input it keeps depends on the values.


class Float64(enum.Enum):
    """What can compute an operator in float64, for the reference that `check/float64.py` builds."""

    RUNTIME = enum.auto()  # ONNX Runtime has a float64 kernel.
    NUMPY = enum.auto()  # Only `onnx.reference` has one.


class AxisMap(NamedTuple):
    """How one axis of a result comes from the inputs. All axes are counted from the end.

    Place i along that axis is computed from place i of the listed inputs, and from the whole of the
    other inputs, in the same way for every i. A listed input is broadcast if it lacks the axis or
    has size 1 there.
    """

    inputs: Mapping[int, int]  # The position of an input -> its axis.
    # Place i may also depend on i and on earlier places, as in a cumulative sum. It still does not
    # depend on later places or on the axis's length, so a shorter run gives a prefix of the result.
    causal: bool = False


IntervalOf = Callable[[ir.Value], Interval]
Spans = Iterable[tuple[int, Interval]]


class Operator:
    """A node, read by its operator's record. A rule raises Unknown where it has nothing to say."""

    # What it is.
    roles: ClassVar[Sequence[Role]] = (Role.OTHER,)  # The last one applies to all further inputs.
    kind: ClassVar[Kind] = Kind.OTHER
    # Attributes of old opsets that later became inputs, in order from the second input.
    former_attributes: ClassVar[Sequence[str]] = ()
    fused_since: ClassVar[int] = 0  # If a fusion creates it, the opset that introduced it.
    elementwise: ClassVar[bool] = False
    commutative: ClassVar[bool] = False
    takes_containers: ClassVar[bool] = False  # An input may be a sequence or an optional value.
    has_branches: ClassVar[bool] = False  # Its inputs decide whether its subgraphs run.

    # What it does to shapes and places.
    sized_by_onnx: ClassVar[bool] = False  # onnx infers its sizes exactly, and not just its ranks.
    length_input: ClassVar[int | None] = None  # The input that may give a mapped axis's length.
    # A mapped axis may be merged with later axes or split from them, so its length may change.
    regroups: ClassVar[bool] = False
    rearranges: ClassVar[bool] = False  # Its result holds each element of its input exactly once.
    concatenates: ClassVar[bool] = False
    unstacks: ClassVar[bool] = False  # Exporters use it to take one tensor out of a stack.
    passes_columns: ClassVar[bool] = False  # Most values of its input reach the same column.
    tokenizes: ClassVar[bool] = False  # It splits text into words.
    takes_padding: ClassVar[bool] = True  # If not, its result is undefined for a padded row.
    # For each output that continues a past: the position of that input, and the axis that grows.
    caches: ClassVar[Mapping[int, tuple[int, int]]] = {}

    # What it does to numbers.
    # Types that it can compute in instead, for whole numbers that those types hold exactly.
    carriers: ClassVar[Sequence[ir.DataType]] = ()
    widens: ClassVar[bool] = False  # It takes a power or an exponential, so it overflows easily.
    rounds: ClassVar[bool] = True  # Rounding may put a float result just outside its `interval`.
    stored_types: ClassVar[bool] = False  # Its result depends on the dtype, which must not change.
    keeps_relative_error: ClassVar[bool] = False  # Its result is as accurate as its operands.
    approximated: ClassVar[bool] = False  # Runtimes bound only the absolute error of its result.
    gives_probability: ClassVar[bool] = False  # Each element is a probability of its own.
    float64: ClassVar[Float64 | None] = None
    chooses_from: ClassVar[int] = 0  # It chooses by so many leading inputs, where near ties matter.
    returns_scores: ClassVar[bool] = False  # It gives the chosen scores, and then their indices.
    dequantizes: ClassVar[bool] = False
    makes_levels: ClassVar[bool] = False  # Its result is its first input's work, quantized.
    # The inputs that hold its weights in blocks, with their scales and zero points.
    block_weights: ClassVar[Sequence[int]] = ()
    # If it multiplies 8-bit levels: the position of each weight, and that of its zero point.
    weight_levels: ClassVar[Sequence[tuple[int, int]]] = ()

    def __init__(self, node: ir.Node, facts: FactTable | None = None) -> None:
        self.node, self.facts = node, FactTable() if facts is None else facts

    @classmethod
    def op_types(cls) -> list[str]:
        """The standard operators of this family."""
        standard = ((name, found) for (domain, name), found in RECORDS.items() if not domain)
        return [name for name, found in standard if issubclass(found, cls)]

    @functools.cached_property
    def inputs(self) -> Sequence[ir.Value | None]:
        """The inputs as the newest opset has them. A former attribute is a nameless constant."""
        inputs = list(self.node.inputs)
        for index, name in enumerate(self.former_attributes, 1):
            if name in self.node.attributes and index >= len(self.node.inputs):
                given = self.attribute(name)
                array = np.array(given, np.float32 if isinstance(given, float) else np.int64)
                inputs += [None] * (index + 1 - len(inputs))
                inputs[index] = ir.Value(const_value=ir.Tensor(array))
        return inputs

    @property
    def attributes(self) -> Mapping[str, ir.Attr]:
        """The attributes, without those that `inputs` presents as inputs."""
        moved = self.former_attributes[len(self.node.inputs) - 1 :]
        return {name: entry for name, entry in self.node.attributes.items() if name not in moved}

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def role(self, index: int) -> Role:
        return self.roles[min(index, len(self.roles) - 1)]

    def inputs_as(self, role: Role) -> dict[int, ir.Value]:
        """The node's inputs that have any of these roles, by position."""
        return {at: v for at, v in enumerate(self.node.inputs) if v and self.role(at) & role}

    def optional(self, index: int) -> ir.Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def operand(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise Unknown
        return value

    def fact(self, index: int) -> Fact:
        return self.facts[self.operand(index)]

    @property
    def x(self) -> Fact:
        return self.fact(0)

    @property
    def result(self) -> Fact:
        return self.facts[self.node.outputs[0]]

    def numbers(self, index: int) -> list[int]:
        """An input that is the same in every run. Empty if it is absent."""
        return self.fact(index).numbers if self.optional(index) else []

    def integers(self, index: int) -> list[int] | None:
        """A constant input. Empty if it is absent, and None if it is computed."""
        if (array := constant(self.optional(index))) is None:
            return None if self.optional(index) else []
        return [int(number) for number in array.flat]

    def is_random(self) -> bool:
        """Whether two runs of the node, or of anything in its subgraphs, may differ."""
        return any(is_random(inner) for graph in subgraphs(self.node) for inner in graph)

    def quantizes(self) -> bool:
        """Whether it rounds activations to a few levels."""
        return self.kind is Kind.QUANTIZATION and not self.dequantizes

    def integer_divisor(self) -> ir.Value | None:
        """The input that it divides by, if it can divide integers and so fail at run time."""
        return self.inputs_as(Role.DIVISOR).get(1)

    def amplifies_error(self) -> bool:
        """Whether a small relative error in an operand can become a large one in the result."""
        is_exact = self.kind in Kind.MOVEMENT | Kind.EXTREMUM | Kind.MEASUREMENT
        return not (is_exact or self.keeps_relative_error or subgraphs(self.node))

    def is_approximated(self) -> bool:
        return self.approximated

    def is_unsorted(self) -> bool:
        """Whether it may give its results in any order."""
        return False

    def window_terms(self) -> int | None:
        """How many terms it sums for each result, if it sums over a sliding window."""
        return None

    def deciding_inputs(self) -> Sequence[ir.Value]:
        """The inputs that decide whether its subgraphs run."""
        return operands(self.node)

    def has_fixed_branch(self) -> bool:
        """Whether the facts show that every run takes the same one of its subgraphs."""
        return False

    def picked_columns(self, count: int) -> Sequence[int] | None:
        """The columns that it takes from a first input of `count`, if constants name them.

        This is a clue for drawing inputs, so it takes for granted that the axis is the last.
        """
        return None

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        """The table that the input `index` indexes, and the one axis that it indexes."""
        return None

    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        """The sizes, by axis, that a second input of this shape demands of the first."""
        return {}

    def columns(self) -> int | None:
        """The last axis of its result, if its weights or attributes fix that."""
        inputs = self.inputs if self.elementwise else ()
        makers = (operator(node) for value in inputs if value and (node := value.producer()))
        return max((maker.columns() or 0 for maker in makers), default=0) or None

    def input_width(self, index: int) -> int | None:
        """The last axis of an input, if the facts or the weights that make it fix that."""
        if (value := self.optional(index)) is None:
            return None
        maker = value.producer()
        return self.facts[value].fixed_size(-1) or (operator(maker).columns() if maker else None)

    def head_size(self, output: int) -> int | None:
        """The last axis of one of its `caches`, which the model's inputs may leave free."""
        return None

    def cache_window(self) -> int | None:
        """If its `caches` hold only the latest positions: the least capacity that they need."""
        return None

    def results(self) -> list[Fact] | None:
        """The facts about its results, if they come from subgraphs or attributes alone."""
        return None

    def dtype(self) -> ir.DataType | None:
        """The type of its result, if an attribute gives that."""
        return None

    def shape(self) -> Shape | list[Shape]:
        """The shape that all outputs have, or a list of the first outputs' shapes."""
        raise Unknown

    def compute(self) -> Any:
        """The elements of its result, whose shape is static, from formulas or from constants."""
        raise Unknown

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        """The inputs' axes that give this axis of a result. Unknown if it mixes their places."""
        raise Unknown

    def map_except(self, axis: int, worked_axes: Iterable[int]) -> AxisMap:
        """The same axis of the first input, unless it is one that the operator works along."""
        need(self.x.rank + axis not in normalize_axes(list(worked_axes), self.x.rank))
        return AxisMap({0: axis})

    def map_broadcast(self, axis: int) -> AxisMap:
        """The same axis of every input."""
        return AxisMap({at: axis for at, value in enumerate(self.node.inputs) if value})

    def map_batch(self, result: ir.Value, axis: int, positions: Iterable[int]) -> AxisMap:
        """The first axis of these inputs, if `axis` is the first of the result."""
        need(axis == -self.facts[result].rank)
        return AxisMap({at: -self.fact(at).rank for at in positions if self.optional(at)})

    def first_only_axes(self) -> Sequence[int]:
        """The axes of the first input, from the start, of which it reads only place 0."""
        return ()

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        """Bounds on every element of one result, NaN aside."""
        return EVERYTHING

    def float_interval(self, *inputs: Interval) -> Interval | None:
        """Bounds on a float result in real arithmetic, where `interval` has none.

        Raises Unknown if the result may be NaN or infinite.
        """
        return None

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        """If the results may be clamped to `result`: what each input may be clamped to."""
        return ()


class SameShape(Operator):
    """Its first result has the shape of its first input."""

    def shape(self) -> Shape | list[Shape]:
        return [self.x.dims]


RECORDS: dict[tuple[str, str], type[Operator]] = {}  # By domain and name.
_Record = TypeVar("_Record", bound=type[Operator])


def record(names: str, domain: str = "", **traits: Any) -> Callable[[_Record], _Record]:
    """Register a class, with these traits, as the record of the space-separated operators."""

    def register(cls: _Record) -> _Record:
        for trait, value in traits.items():
            assert hasattr(cls, trait), f"{trait} is no trait of {names}"
            setattr(cls, trait, value)
        for name in names.split():
            assert (domain, name) not in RECORDS, f"{name} has two records"
            RECORDS[domain, name] = cls
        return cls

    return register


def define(names: str, family: type[Operator] = Operator, domain: str = "", **traits: Any) -> None:
    """Give operators a record that differs from their family's only in traits."""
    record(names, domain, **traits)(type(names, (family,), {}))


def operator(node: ir.Node, facts: FactTable | None = None) -> Operator:
    return RECORDS.get((node.domain, node.op_type), Operator)(node, facts)


def is_random(node: ir.Node) -> bool:
    return operator(node).is_random()
