"""Decides whether an answer is wrong.

Unoptimized ONNX Runtime gives the expected answer. An element that differs from it is wrong,
unless onnx.reference differs there too, or errors as small as roundings can move it as far.
"""

import contextlib
import functools
import warnings

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

from tests.differential.sketch import ORT_ERRORS, unoptimized

_TOLERANCE = 1e-4
_ROUNDING = 2e-6
_SHAKES = 40
# What these give is never rounded.
_EXACT = set(
    """Constant Identity Reshape Transpose Concat Split Slice Gather Squeeze Unsqueeze Flatten
    Expand Tile Pad Where Neg Abs Relu Max Min Clip Floor Ceil Round Sign Cast""".split()  # noqa: SIM905
)


def run_on_ort(model, feeds):
    session = unoptimized(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return [flattened(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def flattened(outputs):
    """Pairs of a name and an output, as a dict in which each item of a sequence has a name."""
    flat = {}
    for name, output in outputs:
        is_sequence = isinstance(output, list)
        items = {f"{name}[{n}]": x for n, x in enumerate(output)} if is_sequence else {name: output}
        flat |= {key: np.asarray(x) for key, x in items.items()}
    return flat


def _differs(actual, expected, share=1):
    """For each element. Infinities and NaN must match."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.ones(expected.shape or (), bool)
    if expected.dtype.kind != "f":
        return actual != expected
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = max(float(np.median(sizes)) if sizes.size else 0, 1)
    tolerance = _TOLERANCE * share
    return ~np.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)


class Oracle:
    def __init__(self, case):
        self._case = case
        self.expected = run_on_ort(case.model, case.feeds)
        self.excused = False  # Whether some difference was put down to the standard or rounding.

    @functools.cached_property
    def _second_opinions(self):
        """What onnx.reference says, or None where it fails, which it does with any exception."""
        opinions = [None, None]
        for run, feed in enumerate(self._case.feeds):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(self._case.model)
                results = evaluator.run(None, feed)
                opinions[run] = flattened(zip(evaluator.output_names, results, strict=True))
        return opinions

    @functools.cached_property
    def _shaken(self):
        """Answers of the model with noise added wherever it rounds."""
        model = onnx.ModelProto()
        model.CopyFrom(self._case.model)
        # ONNX Runtime has no random operators from opset 22 on.
        model.opset_import[0].version = min(model.opset_import[0].version, 21)
        _add_noise(model.graph, self._case.known)
        session, answers = unoptimized(model.SerializeToString()), [[], []]
        names = [output.name for output in model.graph.output]
        for run, feed in [*enumerate(self._case.feeds)] * _SHAKES:
            with contextlib.suppress(*ORT_ERRORS):  # Noise can make an index or a size invalid.
                results = session.run(None, feed)
                answers[run].append(flattened(zip(names, results, strict=True)))
        return answers

    def is_valid(self):
        """ONNX Runtime runs some graphs that the standard forbids, above all on empty tensors."""
        return None not in self._second_opinions

    def complaint(self, answers):
        """What is wrong with the answers to the two sets of inputs, if anything."""
        for run, (answer, expected) in enumerate(zip(answers, self.expected, strict=True)):
            if list(answer) != list(expected):
                return f"the outputs are {list(answer)}, not {list(expected)}"
            for name in expected:
                if problem := self._problem(answer[name], run, name):
                    return f"on inputs {run}, {name} {problem}"
        return None

    def _problem(self, actual, run, name):
        expected = self.expected[run][name]
        alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        wrong = _differs(actual, expected)
        if alike and not wrong.any():
            return None
        second = (self._second_opinions[run] or {}).get(name)
        if not alike:
            if second is None or (actual.shape, actual.dtype) != (second.shape, expected.dtype):
                return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
            wrong = np.zeros((), bool)
        elif second is not None and second.shape == expected.shape:
            second = second.astype(expected.dtype)
            # Where the two give different numbers, either will do. Over NaN, anything will.
            open_ended = _differs(second, expected) & ~(np.isfinite(second) & np.isfinite(expected))
            wrong = wrong & _differs(actual, second) & ~open_ended
        for shaken in self._shaken[run] if wrong.any() else ():
            wrong = wrong & ~_differs(shaken[name], expected, share=0.5)
        if not wrong.any():
            self.excused = True
            return None
        place = tuple(map(int, np.argwhere(wrong)[0]))
        count = f"{wrong.sum()} of {wrong.size} are wrong"
        return f"has {actual[place]} at {place}, not {expected[place]} ({count})"


def _add_noise(graph, known):
    nodes = []
    for node in graph.node:
        if node.op_type.startswith("QLinear"):  # These round inside, by the scale of the result.
            scale, node.input[6] = node.input[6], f"{node.input[6]}_moved"
            nodes += _noise(scale, node.input[6], known[scale])
        nodes.append(node)
        if node.op_type == "RMSNormalization":  # Its name in ONNX Runtime before opset 23.
            node.op_type = "SimplifiedLayerNormalization"
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _add_noise(attribute.g, known)
        for place, name in enumerate(node.output if node.op_type not in _EXACT else ()):
            if known[name].dtype == np.float32 and not known[name].is_exact:
                node.output[place] = f"{name}_plain"
                nodes += _noise(node.output[place], name, known[name])
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def _noise(source, target, value):
    """Nodes that move each element by a few roundings, of itself and of a usual neighbour.

    What lies within that distance of 0 may land on it.
    """
    sizes = np.abs(np.concatenate([array[np.isfinite(array)] for array in value.arrays]))
    reach = _ROUNDING * max(float(np.median(sizes)) if sizes.size else 0, 1)
    seed = int(value.name[1:])

    def draw(middle, spread, seed):
        limits = f"low = {middle - spread:.9f}, high = {middle + spread:.9f}"
        return f"RandomUniformLike <{limits}, seed = {seed:.1f}> ({source})"

    text = f"""noise () => () {{
        @factor = {draw(1, _ROUNDING, seed)}
        @shift = {draw(0, reach, 10_000 + seed)}
        @least = Constant <value = float {{ {reach / 2:.9f} }}> ()
        @scaled = Mul ({source}, @factor)
        @moved = Add (@scaled, @shift)
        @size = Abs (@moved)
        @stays = Greater (@size, @least)
        @kept = Cast <to = 1> (@stays)
        {target} = Mul (@moved, @kept)
    }}"""
    return onnx.parser.parse_graph(text.replace("@", f"{target}_")).node
