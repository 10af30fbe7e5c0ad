"""Models of `ai.onnx.ml` operators, and comparing answers that hold strings and maps."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.models import assert_close, ort_answer
from tests.support.native import Native

DOMAIN = "ai.onnx.ml"


def one_node(op_type, inputs, outputs=("y",), *, version=3, domain=DOMAIN, **attributes):
    """`inputs` are examples. Their first axis is free, and the outputs' types are left out."""
    node = helper.make_node(op_type, list(inputs), list(outputs), domain=domain, **attributes)
    declared = [helper.make_value_info(name, _type_of(x)) for name, x in inputs.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    opsets = {"": 17, DOMAIN: version, "com.microsoft": 1}
    return helper.make_model(
        helper.make_graph([node], op_type, declared, results),
        ir_version=9,
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )


def _type_of(example):
    if isinstance(example, dict):
        kinds = {str: TensorProto.STRING, int: TensorProto.INT64, float: TensorProto.FLOAT}
        key, item = (kinds[type(each)] for each in next(iter(example.items())))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    shape = [None, *example.shape[1:]][: example.ndim]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(example.dtype), shape)


def texts(*items):
    return np.array(items, object)


def as_tensors(answer):
    """Each list of maps as the keys of its rows, and as a matrix."""
    tensors = {}
    for name, output in answer.items():
        if isinstance(output, list):
            tensors[f"{name} keys"] = np.array([list(row) for row in output], object)
            output = np.array([list(row.values()) for row in output])
        tensors[name] = output
    return tensors


def same_as_ort(model, *feeds, cpu=None, tolerance=1e-5):
    native = Native(model, cpu)
    for inputs in feeds:
        assert_close(
            as_tensors(native.run(inputs)), as_tensors(ort_answer(model, inputs)), tolerance
        )
    return native


def node_agrees(op_type, inputs, outputs=("y",), tolerance=1e-5, **attributes):
    return same_as_ort(
        one_node(op_type, inputs, outputs, **attributes), inputs, tolerance=tolerance
    )
