"""Files that the standard forbids, but that ONNX Runtime runs and whose meaning is plain."""

import pytest
from onnx import helper, numpy_helper

from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import write_model
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import agrees

CONSTANTS = {"w": normal(2, 3), "zero": 0, "three": [3], "yes": [True], "n": 3, "true": True}
FILES = {}


def model(body, **options):
    return build(f"(float[2,3] x) => (float[] y) {{ {body} }}", CONSTANTS, **options)


def loop(counter="int64", condition="bool", step="next = Add(sum, w)", more=""):
    inputs = f"{counter} i, {condition} go, float[2,3] sum{more}"
    body = f"step ({inputs}) => ({condition} on, float[2,3] next) {{ on = Identity(go) {step} }}"
    limit, going = "three" if "[" in counter else "n", "yes" if "[" in condition else "true"
    return model(f"y = Loop({limit}, {going}, x) <body = {body}>")


def file(function):
    FILES[function.__name__] = function
    return function


@file
def domain_not_imported():
    return model("y = com.microsoft.Gelu(x)")


@file
def domain_of_a_subgraph_not_imported():
    return loop(step="next = com.microsoft.Gelu(sum)")


@file
def default_domain_not_imported():
    built = model("y = Softmax <axis = 0> (x)", domains={"com.microsoft": 1})
    del built.opset_import[0]
    return built


@file
def domain_imported_twice():
    built = model("y = Softmax <axis = 0> (x)")
    built.opset_import.append(helper.make_opsetid("", 11))
    return built


@file
def function_of_another_opset():
    built = model("y = local.Twice(x)", domains={"local": 1})
    add = helper.make_node("Add", ["a", "a"], ["b"])
    imports = [helper.make_opsetid("", 13)]
    built.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], [add], imports))
    return built


@file
def initializer_listed_twice():
    built = model("y = Add(x, w)")
    built.graph.initializer.append(numpy_helper.from_array(normal(2, 3, seed=1), "w"))
    return built


@file
def large_initializer_listed_twice():
    built = model("m = MatMul(x, big) y = ReduceMax <axes = [1]> (m)")
    for seed in (1, 2):
        built.graph.initializer.insert(
            0, numpy_helper.from_array(normal(3, 9999, seed=seed), "big")
        )
    return built


@file
def initializer_listed_twice_among_the_inputs_too():
    built = model("y = Add(x, w)")
    built.graph.initializer.append(built.graph.initializer[0])
    built.graph.input.extend([helper.make_tensor_value_info("w", 1, [2, 3])] * 2)
    return built


@file
def domain_of_classical_models_not_imported():
    return model("y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x)")


@file
def constant_node_listed_twice():
    return model(
        "c = Constant <value_float = 2.0> () c = Constant <value_float = 3.0> () y = Add(x, c)"
    )


@file
def input_without_a_type_that_has_a_default():
    built = model("y = Add(x, w)")
    built.graph.input.add(name="w")
    return built


@file
def initializer_without_a_name():
    built = model("y = Relu(x)")
    built.graph.initializer.append(numpy_helper.from_array(normal(2)))
    return built


@file
def weight_listed_as_an_input_of_a_subgraph():
    built = loop(step="next = Add(sum, own)", more=", float[2,3] own")
    built.graph.node[0].attribute[0].g.initializer.append(
        numpy_helper.from_array(normal(2, 3), "own")
    )
    return built


@file
def loop_counter_of_rank_one():
    return loop("int64[1]", step="c = Cast <to = 1> (i) f = Gather(c, zero) next = Add(sum, f)")


@file
def loop_counter_of_free_size():
    return loop("int64[K]", step="c = Cast <to = 1> (i) f = Gather(c, zero) next = Add(sum, f)")


@file
def loop_condition_of_rank_one():
    step = "c = Cast <to = 1> (go) f = Gather(c, zero) next = Add(sum, f)"
    return loop(condition="bool[1]", step=step)


@file
def private_attribute():
    built = model("y = Relu(x)")
    built.graph.node[0].attribute.append(helper.make_attribute("__origin", "layer 1"))
    return built


@file
def node_in_the_long_name_of_the_default_domain():
    built = model("y = Relu(x)")
    built.graph.node[0].domain = "ai.onnx"
    return built


@file
def axis_squeezed_twice():
    return model("a = Constant <value_ints = [0, 0]> () u = Unsqueeze(x, zero) y = Squeeze(u, a)")


@file
def subgraph_without_types():
    built = loop()
    body = built.graph.node[0].attribute[0].g
    for info in (body.input[2], *body.output):
        info.ClearField("type")
    return built


@file
def empty_auto_pad():
    return model('u = Unsqueeze(x, zero) y = MaxPool <kernel_shape = [2], auto_pad = ""> (u)')


@file
def weight_listed_as_an_input_of_a_branch():
    then = "then_branch = a (float[2,3] own) => (float[2,3] t) { t = Add(x, own) }"
    otherwise = "else_branch = b () => (float[2,3] e) { e = Neg(x) }"
    built = model(f"m = ReduceMax(x) c = Cast <to = 9> (m) y = If(c) <{then}, {otherwise}>")
    own = numpy_helper.from_array(normal(2, 3), "own")
    built.graph.node[2].attribute[0].g.initializer.append(own)
    return built


@pytest.mark.parametrize("name", FILES)
def test_it_runs_as_on_onnx_runtime(name, tmp_path):
    source, inputs = FILES[name](), {"x": normal(2, 3)}
    agrees(source, inputs)
    write_model(read_model(source), tmp_path / "written.onnx")
    assert_close(ort_answer(tmp_path / "written.onnx", inputs), ort_answer(source, inputs))
