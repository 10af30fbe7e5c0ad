"""A graph under construction, in which every value is known on each of two sets of inputs.

Each node runs on ONNX Runtime as it is added. So a step can look at real shapes and numbers, and
one that turns out to be invalid is taken back.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

FLOAT, INT64, BOOL = np.dtype("f4"), np.dtype("i8"), np.dtype("?")
OPSETS = [17, 7, 9, 11, 12, 13, 13, 14, 17, 18, 18, 19, 20, 21, 23]
SIZES = [2, 3, 1, 4, 1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65]
MOST_ELEMENTS = 60_000

# How ONNX Runtime rejects a model or its inputs. These have no base class of their own.
ORT_ERRORS = (
    ort_state.Fail,
    ort_state.InvalidArgument,
    ort_state.InvalidGraph,
    ort_state.NotImplemented,
    ort_state.RuntimeException,
)

# The size of an axis on each set of inputs. A plain number stands for the same on both.
ONE = (1, 1)

_ODDITIES = {
    **dict.fromkeys(["float32", "float64"], (np.nan, np.inf, -np.inf)),
    "int64": (2**24 + 1, 2**31, -(2**31) - 1, 2**32 + 3),
    "int32": (2**24 + 1, -(2**30)),
    "uint8": (255, 128),
    "int8": (127, -128),
}

# The opset from which these attributes are inputs, in the order of those inputs.
_MOVED = {
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads", "value"]),
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
    "Split": (13, ["split"]),
    "TopK": (10, ["k"]),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "ReduceSum"], (13, ["axes"])),
}


class Invalid(Exception):
    """The step cannot be taken here."""


def require(condition):
    if not condition:
        raise Invalid


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple[np.ndarray, np.ndarray]
    is_exact: bool = False  # No rounding excuses a difference that starts here.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def is_empty(self):
        return any(array.size == 0 for array in self.arrays)

    def holds(self, test):
        return all(np.all(test(array)) for array in self.arrays)

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, type_code(self.dtype), shape)


class Sequence(Value):
    """An output that is a sequence of tensors. `arrays` are those of what it was made from."""

    def info(self, shape=None):
        return helper.make_tensor_sequence_value_info(self.name, type_code(self.dtype), None)


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def fixed(size):
    """A size that must be the same on both sets of inputs, as a number."""
    require(size[0] == size[1])
    return size[0]


def as_pairs(shape):
    return [(size, size) if isinstance(size, int) else size for size in shape]


def unoptimized(model_bytes):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model_bytes, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


_cached_session = functools.lru_cache(maxsize=1024)(unoptimized)


class Sketch:
    """All choices come from `chance`, a `random.Random`. The first of each list is the simplest."""

    def __init__(self, chance):
        self.chance = chance
        self.opset = self.choose(*OPSETS)
        self._numbers = np.random.default_rng(chance.randrange(1000))
        self._names = itertools.count()
        self._has_oddities, self._has_zeros = self.one_in(5), self.one_in(4)
        self._unnamed = self.choose(0, 0, 1, 4)  # In quarters of the free axes.
        self._free = [self._new_free_size() for _ in range(3)]
        self.nodes, self.weights, self.inputs = [], [], []
        self.values = []  # Those that a step may read here.
        self.known = {}  # Every value, by name.

    def choose(self, *options):
        return options[self.chance.randrange(len(options))]

    def one_in(self, count):
        return self.chance.randrange(count) == count - 1

    def order(self, count):
        left = list(range(count))
        return [left.pop(self.chance.randrange(len(left))) for _ in range(count)]

    def axis(self, x):
        require(x.rank)
        axis = self.chance.randrange(x.rank)
        return axis - x.rank if self.opset >= 11 and self.one_in(3) else axis

    def _new_free_size(self):
        sizes = SIZES[:16] + [0] * 5 * self._has_zeros + [33, 70]
        return self.choose(*sizes), self.choose(*sizes)

    def number(self):
        return self.choose(*SIZES)

    def size(self):
        if self.one_in(2):
            return self.choose(*self._free)
        if self.one_in(30):  # More than one unit of work, so that threads share it.
            return self.choose((2049, 2049), (4100, 300), (257, 257))
        return (0, 0) if self._has_zeros and self.one_in(16) else (self.number(),) * 2

    def sizes(self, rank):
        """Sizes of which the later ones are small if the earlier ones are not."""
        shape = []
        for _ in range(rank):
            roomy = math.prod(map(max, shape)) < 200
            shape.append(self.size() if roomy else (self.choose(1, 2, 3),) * 2)
        return [shape[axis] for axis in self.order(rank)]

    def numbers(self, shape, dtype=FLOAT):
        """Small multiples of a quarter, so that ties occur and sums are exact."""
        require(math.prod(shape) <= MOST_ELEMENTS)
        kind = np.dtype(dtype).kind
        low, high = {"b": (0, 2), "u": (0, 17)}.get(kind, (-8, 9))
        whole = self._numbers.integers(low, high, shape)
        return np.asarray(whole / 4 if kind == "f" else whole, dtype)

    def between(self, low, high, shape, dtype=INT64):
        return np.asarray(self._numbers.integers(low, high, shape), dtype)

    def new_name(self, prefix):
        return f"{prefix}{next(self._names)}"

    def placeholder(self, prefix, arrays):
        value = Value(self.new_name(prefix), tuple(map(np.asarray, arrays)))
        self.known[value.name] = value
        return value

    def input(self, shape, dtype=FLOAT):
        shape = as_pairs(shape)
        arrays = [self.numbers([size[run] for size in shape], dtype) for run in range(2)]
        for array in arrays:
            oddities = _ODDITIES.get(array.dtype.name)
            if self._has_oddities and oddities and array.size and self.one_in(2):
                array.flat[self._numbers.integers(array.size)] = self.choose(*oddities)
        return self.given(arrays)

    def given(self, arrays):
        """An input with these contents."""
        value = self.placeholder("x", arrays)
        axes = [
            (None if self.chance.randrange(4) < self._unnamed else "n{}_{}".format(*size))
            if size[0] != size[1] or (size in self._free and self.one_in(2))
            else size[0]
            for size in value.shape
        ]
        self.inputs.append(value.info(axes))
        self.values.append(value)
        return value

    def constant(self, content, dtype=None):
        array = np.asarray(content, dtype)
        if dtype is None and array.dtype == np.float64 and not hasattr(content, "dtype"):
            array = array.astype(FLOAT)
        value = self.placeholder("c", [array, array])
        tensor = numpy_helper.from_array(array, value.name)
        if self.opset >= 9 and self.one_in(8):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            self.weights.append(tensor)
        return value

    def weight(self, shape, dtype=FLOAT):
        """A constant, unless its shape is free or, now and then, to make a pattern miss."""
        shape = as_pairs(shape)
        if any(first != second for first, second in shape) or self.one_in(10):
            return self.input(shape, dtype)
        return self.constant(self.numbers([size[0] for size in shape], dtype))

    def pick(self, test=lambda x: True):
        """A value that passes the test, most often the latest, or None."""
        found = [value for value in self.values if test(value)]
        if not found:
            return None
        return self.choose(*reversed(found)) if self.one_in(3) else found[-1]

    def tensor(self, kinds="fiub", ranks=range(6)):
        """A value of one of these kinds and ranks: a new input only if there is none."""
        if x := self.pick(lambda x: x.dtype.kind in kinds and x.rank in ranks):
            return x
        types = [FLOAT] * 12 + [INT64] * 3 + [BOOL, "i4", "i4", "u1", "i1", "f8"]
        dtype = self.choose(*[each for each in types if np.dtype(each).kind in kinds])
        rank = self.choose(*[rank for rank in (2, 1, 3, 3, 2, 4, 3, 4, 5, 0) if rank in ranks])
        return self.input(self.sizes(rank), dtype)

    def floats(self, ranks=range(1, 6)):
        found = self.pick(lambda x: x.dtype == FLOAT and x.rank in ranks)
        return found or self.input(self.sizes(self.choose(*list(ranks)[:4])))

    def shaped(self, shape, dtype=FLOAT):
        """A value, a weight or an input of this shape."""
        shape = as_pairs(shape)
        found = self.pick(lambda x: x.shape == shape and x.dtype == dtype)
        if found and not self.one_in(3):
            return found
        return self.input(shape, dtype) if self.one_in(3) else self.weight(shape, dtype)

    def shrunken(self, shape):
        """A shape that broadcasts to this one, perhaps on one set of inputs only."""
        if self.one_in(3):
            return shape
        kept = shape[self.chance.randrange(len(shape) + 1) :] if self.one_in(2) else shape
        return [self.choose(n, n, n, n, ONE, ONE, ONE, (1, n[1]), (n[0], 1)) for n in kept]

    def partner(self, x, dtype=None):
        """Something that broadcasts against `x`."""
        dtype = x.dtype if dtype is None else dtype
        if self.one_in(2) and (y := self.pick(lambda y: y.dtype == dtype and _broadcast(x, y))):
            return y
        shape = self.shrunken(x.shape)
        if self.one_in(6):
            shape = [self.size() if size == ONE else size for size in [ONE, *x.shape]]
        return self.shaped(shape, dtype)

    def op(self, op_type, *inputs, outputs=None, may_be_huge=False, **attributes):
        """Add a node. Numbers become constants, and attributes inputs where the opset says so."""
        require(_exists(op_type, self.opset))
        attributes = {name: given for name, given in attributes.items() if given is not None}
        since, moved = _MOVED.get(op_type, (18, ["axes"] if "Reduce" in op_type else []))
        if self.opset >= since:
            inputs = [*inputs, *(attributes.pop(name, None) for name in moved)]
        else:
            require(not any(isinstance(given, Value) for given in attributes.values()))
            attributes = {n: a.item() if np.isscalar(a) and hasattr(a, "item") else a
                          for n, a in attributes.items()}  # fmt: skip
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = self._run(op_type, inputs, outputs or 1, attributes)
        require(may_be_huge or all(_is_moderate(array) for pair in results for array in pair))
        made = [self.placeholder("t", arrays) for arrays in results]
        names = [[x.name if x else "" for x in values] for values in (inputs, made)]
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        self.values += made
        return made if outputs else made[0]

    def _run(self, op_type, inputs, count, attributes):
        names = [f"in{place}" if x else "" for place, x in enumerate(inputs)]
        given = {name: x for name, x in zip(names, inputs, strict=True) if x}
        wanted = [f"out{place}" for place in range(count)]
        try:
            node = helper.make_node(op_type, names, wanted, **attributes)
            given |= {name: self.known[name] for name in captured(node)}
            declared = [Value(name, x.arrays).info() for name, x in given.items()]
            results = list(map(helper.make_empty_tensor_value_info, wanted))
            graph = helper.make_graph([node], "step", declared, results)
            session = _cached_session(self.as_model(graph).SerializeToString())
            runs = [
                session.run(None, {name: x.arrays[run] for name, x in given.items()})
                for run in range(2)
            ]
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise Invalid from error
        for first, second in zip(*runs, strict=True):
            require(
                first.ndim == second.ndim <= 6 and max(first.size, second.size) <= MOST_ELEMENTS
            )
        return list(zip(*runs, strict=True))

    def declare_exact(self, x):
        self.known[x.name] = replace(x, is_exact=True)

    def sequence_of(self, x):
        """The name of a sequence of `x` and its like, or of its slices. No step may read it."""
        name = self.new_name("s")
        if (
            x.rank
            and not x.is_empty
            and max(x.shape[0]) < 20
            and x.dtype == FLOAT
            and self.one_in(2)
        ):
            node = helper.make_node("SplitToSequence", [x.name], [name], keepdims=self.choose(1, 0))
        else:
            other = self.pick(lambda y: y.dtype == x.dtype)
            node = helper.make_node("SequenceConstruct", [x.name, other.name], [name])
        self.nodes.append(node)
        self.known[name] = Sequence(name, x.arrays, is_exact=True)
        return name

    def as_model(self, graph):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def attempt(self, step):
        """Take a step, and say whether it was valid. If not, it leaves no trace."""
        lists = self.nodes, self.weights, self.inputs, self.values
        lengths = list(map(len, lists))
        try:
            step(self)
        except Invalid:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
        return len(self.nodes) > lengths[0]

    @contextlib.contextmanager
    def subgraph(self):
        """Gives the list that collects the nodes of a branch or a body."""
        outer = self.nodes, self.values
        self.nodes, self.values = [], list(self.values)
        try:
            yield self.nodes
        finally:
            self.nodes, self.values = outer


def captured(node):
    """The names that the subgraphs of a node read from around it."""
    names = {}
    for graph in (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH):
        own = {x.name for x in graph.input} | {name for n in graph.node for name in n.output}
        read = (name for inner in graph.node for name in (*inner.input, *captured(inner)))
        names |= dict.fromkeys(name for name in read if name and name not in own)
    return list(names)


@functools.cache
def _exists(op_type, opset):
    """ONNX Runtime also has some operators at opsets where the standard does not."""
    return onnx.defs.has(op_type, opset) and not onnx.defs.get_schema(op_type, opset).deprecated


def _broadcast(x, y):
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return all(a == b or 1 in (a, b) for sizes in pairs for a, b in zip(*sizes, strict=True))


def _is_moderate(array):
    """Near overflow, the order of a sum decides the answer."""
    if array.dtype.kind == "b":
        return True
    magnitudes = np.abs(array.astype(np.float64))
    return not np.any((magnitudes > 1e13) & (magnitudes < np.inf))
