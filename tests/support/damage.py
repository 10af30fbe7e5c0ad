"""Seeded damage to ONNX's operator test cases."""

import functools
import random
import warnings

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

INTEGERS = [0, 1, -1, 2, -2, 3, 7, -9, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0, -1, 1e-40, 3e38, -3e38, np.inf, np.nan]
TYPES = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.UINT8, 8, 11, 0, 99]


@functools.cache
def _cases_by_operator():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        arrays = case.data_sets[0][0]
        small = all(isinstance(x, np.ndarray | np.generic) and x.size < 5000 for x in arrays)
        if small and len(case.model.graph.node) == 1:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return [found[operator] for operator in sorted(found)]


def _change_list(rng, values, choices):
    match rng.randrange(5) if values else 0:
        case 0:
            values.append(rng.choice(choices))
        case 1:
            values.pop()
        case 2:
            values[:] = [rng.choice(choices)] * len(values)
        case _:
            values[rng.randrange(len(values))] = rng.choice(choices)


def _change_attribute(rng, model, arrays):
    node = model.graph.node[0]
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    known = onnx.defs.get_schema(node.op_type, node.domain).attributes
    present = {attribute.name: attribute for attribute in node.attribute}
    if not known:
        return False
    name = rng.choice(sorted(known) + sorted(present.keys() & known.keys()))
    attribute = present.get(name) or node.attribute.add(name=name, type=int(known[name].type))
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = rng.choice(INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(FLOATS)
        case AttributeProto.INTS:
            _change_list(rng, attribute.ints, INTEGERS)
        case AttributeProto.FLOATS:
            _change_list(rng, attribute.floats, FLOATS)
        case AttributeProto.STRING:
            attribute.s = rng.choice([b"", b"\xff", b"NONSENSE", attribute.s[:-1]])
        case _:
            attribute.CopyFrom(AttributeProto(name=name, type=attribute.type))
    return True


def _change_numbers(rng, model, arrays):
    names = [name for name, x in arrays.items() if x.dtype.kind in "if" and 0 < x.size <= 8]
    if not names:
        return False
    name = rng.choice(names)
    old, numbers = arrays[name], arrays[name].ravel().tolist()
    _change_list(rng, numbers, INTEGERS if old.dtype.kind == "i" else FLOATS)
    new = np.array(numbers).astype(old.dtype)
    arrays[name] = new.reshape(old.shape) if new.size == old.size else new
    return True


def _change_shape(rng, model, arrays):
    names = [name for name, x in arrays.items() if x.size]
    if not names:
        return False
    name = rng.choice(names)
    shape = list(arrays[name].shape)
    _change_list(rng, shape, [0, 1, 2, 5])
    arrays[name] = np.resize(arrays[name], shape)
    return True


def _change_type(rng, model, arrays):
    names = [name for name, x in arrays.items() if x.dtype.kind in "biuf"]
    if names:
        name = rng.choice(names)
        arrays[name] = arrays[name].astype(rng.choice(["f4", "i8", "?", "u1", "f8"]))
    return bool(names)


def _change_wiring(rng, model, arrays):
    node = model.graph.node[0]
    match rng.randrange(4):
        case 0:
            _change_list(rng, node.input, [*node.input, ""])
        case 1:
            node.output.append("extra")
            model.graph.output.add(name="extra")
        case 2:
            model.opset_import[0].version = rng.choice([1, 6, 9, 11, 13, 18])
        case 3:
            model.graph.output[0].type.tensor_type.elem_type = rng.choice(TYPES)
    return True


_CHANGES = [_change_attribute, _change_numbers] * 4 + [_change_shape] * 2
_CHANGES += [_change_type, _change_wiring]


def damaged(seed):
    """The bytes of a damaged model, and inputs for it."""
    rng = random.Random(seed)
    case = rng.choice(rng.choice(_cases_by_operator()))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    arrays = dict(
        zip((x.name for x in graph.input), map(np.array, case.data_sets[0][0]), strict=True)
    )
    with np.errstate(all="ignore"):
        while not rng.choice(_CHANGES)(rng, model, arrays):
            pass
    # Operands become weights, which are folded and packed, or inputs with fixed or free sizes.
    del graph.input[:]
    fixed_from, free = rng.choice([0, 1, 1, 99]), rng.random() < 0.3
    for number, (name, array) in enumerate(list(arrays.items())):
        tensor = numpy_helper.from_array(array, name)
        if number >= fixed_from:
            graph.initializer.append(tensor)
            del arrays[name]
        else:
            shape = [None] * array.ndim if free else array.shape
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, shape))
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.1:
        data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
    return bytes(data), arrays
