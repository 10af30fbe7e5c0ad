"""Small faults in a model, of the kinds that a wrong engine or rewrite has, and their effect."""

import random

import numpy as np
import onnx_ir as ir

from onnxkiln import KilnError
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.differential.cases import seeded_case
from tests.support.native import Native


def _holders(model):
    """The initializers and Constant nodes, in an order that copies of the model share."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    made = [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    return [value for value in [*values, *made] if value.uses() and _tensor(value) is not None]


def _tensor(value):
    node = value.producer()
    return value.const_value if node is None else node.attributes.get_tensor("value")


def _store(value, array):
    tensor = ir.tensor(np.asarray(array, _tensor(value).dtype.numpy()), name=value.name)
    if value.producer() is None:
        value.const_value = tensor
    else:
        value.producer().attributes["value"] = ir.AttrTensor("value", tensor)


def _lanes(x, rng):
    """A view of the array whose first axis is one of its axes, at random."""
    return np.moveaxis(x, rng.choice([at for at, size in enumerate(x.shape) if size > 1]), 0)


def _zero_channel(x, rng):
    lanes = _lanes(x, rng)
    lanes[rng.randrange(len(lanes))] = 0
    return x


def _swap_channels(x, rng):
    lanes = _lanes(x, rng)
    pair = rng.sample(range(len(lanes)), 2)
    lanes[pair] = lanes[pair[::-1]]
    return x


def _shift_channels(x, rng):
    lanes = _lanes(x, rng)
    lanes[:] = np.roll(lanes, 1, 0)
    return x


def _is_weight(tensor):
    return tensor.size > 1 and tensor.dtype not in (ir.DataType.INT64, ir.DataType.BOOL)


def _is_bias(tensor):
    return _is_weight(tensor) and tensor.size == max(tensor.shape)


def _is_float(tensor):
    return tensor.dtype == ir.DataType.FLOAT and tensor.size > 0


def _is_epsilon(tensor):
    return _is_float(tensor) and tensor.size == 1 and 0 < tensor.numpy().item() <= 1e-3


def _is_index(tensor):
    return tensor.dtype == ir.DataType.INT64 and tensor.size > 0


# For each kind of fault, the constants that can have it, and what it does to one.
_KINDS = {
    "zeroed channel": (_is_weight, _zero_channel),
    "swapped channels": (_is_weight, _swap_channels),
    "shifted channels": (_is_weight, _shift_channels),
    "dropped bias": (_is_bias, lambda x, rng: x * 0),
    "wrong scale": (_is_float, lambda x, rng: x * (1 + 10 ** rng.uniform(-3, -1))),
    "wrong epsilon": (_is_epsilon, lambda x, rng: rng.choice([1e-2, 1e-3, 1e-5, 1e-6])),
    "shifted index": (_is_index, lambda x, rng: x + 1),
}


def _with_epsilon(model):
    return [node for node in model.graph.all_nodes() if "epsilon" in node.attributes]


def faults(model, count, seed=0):
    """`count` pairs of a description and a copy of the model with one fault. Kinds take turns."""
    rng = random.Random(seed)
    tensors = [_tensor(value) for value in _holders(model)]
    places = {
        kind: [at for at, tensor in enumerate(tensors) if suits(tensor)]
        for kind, (suits, _) in _KINDS.items()
    }
    places["wrong epsilon attribute"] = range(len(_with_epsilon(model)))
    kinds = [kind for kind in places if places[kind]]
    for turn in range(count):
        kind, copy = kinds[turn % len(kinds)], model.clone()
        at = rng.choice(places[kind])
        if kind in _KINDS:
            target = _holders(copy)[at]
            _store(target, _KINDS[kind][1](tensors[at].numpy().copy(), rng))
        else:
            target = _with_epsilon(copy)[at]
            wrong = _KINDS["wrong epsilon"][1](None, rng)
            target.attributes["epsilon"] = ir.AttrFloat32("epsilon", wrong)
        yield f"{kind} in {target.name}", copy


def with_last_bits(model, seed):
    """A copy in which about half of the float32 weights are one step larger. It is as right."""
    model, rng = model.clone(), np.random.default_rng(seed)
    for value in _holders(model):
        if _is_float(_tensor(value)):
            x = _tensor(value).numpy()
            moves = rng.integers(0, 2, x.shape, bool) & (x != np.rint(x)) & (x.size >= 16)
            _store(value, np.where(moves, np.nextafter(x, np.float32(np.inf)), x))
    return model


def _change(actual, expected):
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    return np.abs(actual.astype(float) - expected).max() / np.abs(expected).max()


def beyond_rounding(actual, expected, rounded):
    """The largest change that counts, as a share of its output's largest value, or else 0.

    `rounded` holds answers of models from `with_last_bits`.
    """
    changes = [0]
    for name, want in expected.items():
        noise = max(_change(each[name], want) for each in rounded)
        if (change := _change(actual[name], want)) > max(1e-4, 3 * noise):
            changes.append(change)
    return max(changes)


def judged(baseline, model, *, same_engine, run=None):
    """The status that `verify` gives the model on the reference, without a new baseline."""

    def rebuild(edit):
        return Reference(edit(model)).run

    run = run or Reference(model).run
    return baseline.examine(run, rebuild=rebuild, same_engine=same_engine)[0].status


def random_graph_alarms(seeds):
    """Random graphs that fail the check, on the native engine or after the clean-up."""
    for seed in seeds:
        case = seeded_case(seed)
        source, cleaned = read_model(case.model), read_model(case.model)

        def native(edit, source=source):
            return Native(ir.to_proto(edit(source))).run

        try:
            clean_up(cleaned)
            baseline, run = Baseline(source, samples=case.feeds), Native(case.model).run
        except KilnError:
            continue  # It is refused, or no valid model after all.
        if (check := baseline.judge(run, rebuild=native)).status == "failed":
            yield f"graph {seed}, native: {check.reason}"
        if judged(baseline, cleaned, same_engine=True) == "failed":
            yield f"graph {seed}, cleaned up"
