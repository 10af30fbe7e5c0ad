"""Models of one operator on an input `x`, to be held to ONNX Runtime at several sizes."""

import numpy as np
from onnx import helper, numpy_helper

from tests.support.models import normal
from tests.support.native import agrees


def layer(op, shape, *operands, outputs=1, opset=19, channels_last=False, **attributes):
    """`shape` is that of `x`, with names for free sizes.

    An operand is a constant, None, or the `(name, dtype, shape)` of another input. With
    `channels_last`, the model takes `x` that way round and transposes it, as a convolution would.
    """
    nodes, names, constants = [], ["x"], []
    if channels_last:
        rank, shape, names = len(shape), [shape[0], *shape[2:], shape[1]], ["first"]
        nodes = [
            helper.make_node("Transpose", ["x"], names, perm=[0, rank - 1, *range(1, rank - 1)])
        ]
    inputs = [_input("x", np.float32, shape)]
    for number, operand in enumerate(operands):
        if isinstance(operand, tuple):
            inputs.append(_input(*operand))
            names.append(operand[0])
        elif operand is None:
            names.append("")
        else:
            names.append(f"constant{number}")
            constants.append(numpy_helper.from_array(np.asarray(operand), names[-1]))
    results = [f"y{number}" for number in range(outputs)]
    nodes.append(helper.make_node(op, names, results, **attributes))
    declared = map(helper.make_empty_tensor_value_info, results)
    graph = helper.make_graph(nodes, op, inputs, list(declared), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def _input(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def agrees_at(model, *shapes, **others):
    """Compare on noise of each shape, with `others` as the remaining inputs."""
    return agrees(model, *({"x": normal(*shape), **others} for shape in shapes))


def floats(*numbers):
    return np.array(numbers, np.float32)
