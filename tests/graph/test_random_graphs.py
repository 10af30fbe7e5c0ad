"""Seeded graphs that move indices and compute shapes, on sizes from 0 up.

Wherever the source runs, every inferred fact must be true of it, the cleaned-up model must give
its answers, and rows that are called independent must be.
"""

import contextlib
import itertools
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxkiln import InputError, ModelError
from onnxkiln.check.reference import Reference
from onnxkiln.graph.dims import as_atom, substitution
from onnxkiln.graph.inference.facts import infer_model
from onnxkiln.graph.nodes import attribute, constant
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.read import read_model
from onnxkiln.graph.rows import rows_dependent
from tests.support.models import assert_close, normal

SIZES = [(2, 3), (3, 3), (1, 1), (0, 2), (2, 0), (4, 6)]
BOUNDS = [0, 0, 1, 2, 3, -1, -2, 7, 2**63 - 1, -(2**63)]


def feed(n, m):
    return {"x": normal(n, m, 4), "v": normal(n, 1, 4, seed=1)}


class Grower:
    """Adds random steps to a graph, and keeps those that run on the first of the sizes."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.opset = self.chance.choice([13, 18])
        self.nodes, self.weights, self.numbers = [], [], itertools.count()
        self.shapes = {name: array.shape for name, array in feed(*SIZES[0]).items()}

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in (("x", ["N", "M", 4]), ("v", ["N", 1, 4]))
        ]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def grow(self):
        before = len(self.nodes)
        made = self.step(self.pick())
        try:
            shape = all_values(read_model(self.model([made])), SIZES[:1])[SIZES[0]][made].shape
        except (ModelError, KeyError):
            shape = None
        if shape is None or len(shape) > 5 or np.prod(shape) > 500:
            del self.nodes[before:]
        else:
            self.shapes[made] = shape

    def pick(self):
        names = list(self.shapes)
        return names[-1] if self.chance.random() < 0.6 else self.chance.choice(names)

    def op(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(
            helper.make_node(op_type, names, [f"t{next(self.numbers)}"], **attributes)
        )
        return self.nodes[-1].output[0]

    def constant(self, content):
        self.weights.append(numpy_helper.from_array(np.asarray(content), f"c{next(self.numbers)}"))
        return self.weights[-1].name

    def size(self, x, axis):
        size = self.op("Gather", self.op("Shape", x), axis)
        if self.chance.random() < 0.15:
            operator = self.chance.choice(["Add", "Sub", "Mul", "Div", "Max", "Min"])
            size = self.op(operator, size, self.chance.choice([1, 2, 3]))
        return self.op("Unsqueeze", size, [0])

    def target(self, x):
        """The sizes of x, shuffled, some multiplied together, and some spelled as numbers."""
        chance, shape = self.chance, self.shapes[x]
        axes = list(range(len(shape)))
        if chance.random() < 0.4:
            chance.shuffle(axes)
        parts = []
        for axis in axes:
            spellings = [self.size(x, axis)] * 4 + [[0], [-1], [shape[axis]]]
            part = chance.choice(spellings)
            if parts and chance.random() < 0.25:
                part = self.op("Mul", parts.pop(), part)
            parts += [part, [1]] if chance.random() < 0.1 else [part]
        return self.op("Concat", *parts or [[1]], axis=0)

    def step(self, x):
        chance, op, other = self.chance, self.op, self.chance.choice(list(self.shapes))
        rank = len(self.shapes[x])
        axis, unit = chance.randrange(-rank, rank) if rank else 0, np.float32(chance.randrange(3))

        def bound():
            return self.size(other, 0) if chance.random() < 0.25 else [chance.choice(BOUNDS)]

        def reshape():
            literal = {"allowzero": 1} if self.opset > 13 and chance.random() < 0.3 else {}
            return op("Reshape", x, self.target(x), **literal)

        def cut():
            return op("Slice", x, bound(), bound(), [axis], [chance.choice([1, 1, 2, -1, -2])])

        def count():
            return op("Range", 0, op("Squeeze", self.size(x, axis)), chance.choice([1, 2]))

        def transpose():
            return op("Transpose", x, perm=chance.sample(range(rank), rank) or None)

        steps = [
            *[reshape, cut, transpose] * 3,
            lambda: op("Expand", x, self.target(other)),
            lambda: op("Add", x, op("ConstantOfShape", self.target(other))),
            lambda: op(chance.choice(["Add", "Mul", "Sub", "Max"]), x, other),
            lambda: op(
                chance.choice(["Add", "Mul", "Sub"]), x, unit.reshape([1] * chance.randrange(5))
            ),
            lambda: op(chance.choice(["Relu", "Neg", "Identity"]), x),
            lambda: op("Unsqueeze", x, [axis]),
            lambda: op("Squeeze", x, [axis]),
            lambda: op("Flatten", x, axis=axis),
            lambda: op("Concat", x, chance.choice([x, other]), axis=axis),
            lambda: op("Gather", x, chance.choice([0, [0], [0, 1], [-1]]), axis=axis),
            lambda: op("Gather", x, count(), axis=axis),
            lambda: op("ReduceSum", x, [axis % max(rank, 1)], keepdims=chance.randrange(2)),
            lambda: op("Softmax", x, axis=axis),
            lambda: op("Tile", x, chance.choices([1, 1, 2], k=rank)),
            lambda: op("Pad", x, chance.choices([0, 0, 0, 1], k=2 * rank)),
            lambda: op("MatMul", x, chance.choice([other, normal(4, 4)])),
            lambda: op("Mul", x, op("Cast", self.size(other, -1), to=TensorProto.FLOAT)),
        ]
        return chance.choice(steps)()


def all_values(model, all_sizes):
    """Every value of the model, for each of the sizes on which it is valid."""
    reference = Reference(model, expose=[node.outputs[0].name for node in model.graph])
    found = {}
    for sizes in all_sizes:
        with contextlib.suppress(InputError):
            values = feed(*sizes) | reference.run(feed(*sizes))
            if all(is_standard(node, values) for node in model.graph):
                found[sizes] = values
    return found


def is_standard(node, values):
    """ONNX Runtime accepts two things on empty tensors that the standard forbids."""
    arrays = [values.get(value.name, constant(value)) for value in node.inputs]
    if node.op_type == "Concat":
        return len({tuple(np.delete(a.shape, attribute(node, "axis"))) for a in arrays}) == 1
    return not (attribute(node, "allowzero") and 0 in arrays[1] and -1 in arrays[1])


def assert_true_facts(model, facts, inputs, values):
    x = facts[model.graph.inputs[0]].dims
    evaluate = substitution(dict(zip(map(as_atom, x[:2]), inputs["x"].shape, strict=False)))
    for node in model.graph:
        fact, actual = facts[node.outputs[0]], values[node.outputs[0].name]
        pairs = list(zip(fact.shape, actual.shape, strict=True)) if fact.shape is not None else []
        if fact.elements is not None:
            pairs += zip(fact.elements.flat, actual.flat, strict=True)
        for formula, number in pairs:
            assert not isinstance(evaluate(formula), int) or evaluate(formula) == number, node


def check_seed(seed):
    """Returns how many sizes could be compared."""
    grower = Grower(seed)
    for _ in range(8):
        grower.grow()
    made = list(grower.shapes)[2:]
    if not made:
        return 0
    outputs = list(dict.fromkeys([made[-1], grower.chance.choice(made[-2:])]))
    source = read_model(grower.model(outputs))
    result, facts = source.clone(), infer_model(source)
    assert not [each for each in clean_up(result) if "malformed" in (each.reason or "")]
    onnx.shape_inference.infer_shapes(ir.to_proto(result), check_type=True, strict_mode=True)
    candidate, runs = Reference(result), all_values(source, SIZES)
    for sizes, values in runs.items():
        inputs = feed(*sizes)
        assert_true_facts(source, facts, inputs, values)
        answer = candidate.run(inputs)
        assert_close(answer, {name: values[name] for name in outputs})
        if min(sizes) and rows_dependent(result) is None:
            alone = candidate.run({name: array[-1:] for name, array in inputs.items()})
            assert_close(alone, {name: array[-1:] for name, array in answer.items()})
    return len(runs)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_facts_rewrites_and_proofs_hold(seeds):
    assert sum(map(check_seed, seeds)) > 3 * len(seeds)
