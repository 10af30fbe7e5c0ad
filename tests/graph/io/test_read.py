"""Reading files as users have them, and naming the cause when one is no sound model."""

import random
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxkiln import InputError, KilnError, ModelError
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.signature import input_specs, pin_shapes
from onnxkiln.runtime.lookup.origin import source_of
from tests.support.models import assert_close, build, normal, ort_answer, save
from tests.support.traps import NAMES, trap

WEIGHT = normal(64, 64)
EDGES = "(float[N,64] x) => (float[N,64] y)"


def dense(**options):
    return build(f"{EDGES} {{ y = MatMul(x, w) }}", {"w": WEIGHT}, **options)


def save_external(folder):
    onnx.save(dense(), folder / "model.onnx", save_as_external_data=True, location="w.bin")
    return folder / "model.onnx"


def weight_of(model):
    return model.graph.initializers["w"].const_value.numpy()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04 and so on", "archive"),
        (b"GGUF\x03\0\0\0 and so on", "a GGUF file"),
        (b'\x18\0\0\0\0\0\0\0{"__metadata__":{}}     ', "a safetensors file"),
        (b"hello, world", "not an ONNX model"),
        (dense().SerializeToString()[:5000], "cut off"),
        (dense().SerializeToString()[:2], "cut off"),
        (dense().SerializeToString()[:-6], "cut off"),
    ],
    ids=range(10),
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / "model.onnx")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        read_model(tmp_path / "none.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Relu(y)  y = Relu(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", '"ghost", which is undefined'),
        ("z = Relu(x)", 'output "y" is undefined'),
        ("y = Relu(x)  y = Tanh(x)", '"y" is defined twice'),
        ("y = Add(x)", "has 1 inputs"),
        ("y = Concat(x, x)", 'lacks its attribute "axis"'),
        ("y = Softmax <axis = 1.5> (x)", "wrong type"),
        ("y = other.Op(x)", "not imported"),
    ],
)
def test_a_broken_graph_is_refused(body, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(build(f"{EDGES} {{ {body} }}"))


@pytest.mark.parametrize("options", [{"opset": 999}, {"ir_version": 999}])
def test_a_version_from_the_future_is_named(options):
    with pytest.raises(ModelError, match="999 is too new"):
        read_model(dense(**options))


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ([64, 65], "shorter than its shape"),
        ([64, 63], "longer than its shape"),
        ([64, -64], "negative size"),
        ([2**40, 2**40], "too large"),
        ([1] * 40, "40 axes"),
    ],
)
def test_a_weight_must_fit_its_shape(dims, cause):
    model = dense()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=cause):
        read_model(model)


def test_a_weight_without_data_is_not_zeros():
    model = dense()
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(ModelError, match="shorter"):
        read_model(model)


def test_an_input_beyond_memory_is_refused():
    with pytest.raises(ModelError, match="too large"):
        read_model(build("(float[2000000000,2000000000] x) => (float[] y) { y = Relu(x) }"))


def functions(count, body):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    texts = [f"{header} F{i} (a) => (b) {{ {body.format(i + 1)} }}" for i in range(count)]
    last = f"{header} F{count} (a) => (b) {{ b = Relu(a) }}"
    return build(f"{EDGES} {{ y = local.F0(x) }} {' '.join(texts)} {last}")


@pytest.mark.parametrize(
    ("count", "body", "cause"),
    [
        (1, "b = local.F0(a)", "recursive"),
        (25, "t = local.F{0}(a)  b = local.F{0}(t)", "the limit is 500,000"),
        (200, "b = local.F{0}(a)", "nested deeper"),
    ],
)
def test_functions_cannot_expand_without_bound(count, body, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(functions(count, body))


def test_a_function_that_returns_its_argument_leaves_the_input_its_name():
    text = (
        f'{EDGES} {{ y = local.F(x) }} <domain: "local", opset_import: ["": 16]> F (a) => (a) {{}}'
    )
    model = read_model(build(text))
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == ["x", "y"]


def nested(depth):
    model = build("(float[N,64] x, bool c) => (float[N,64] y) { y = Relu(x) }")
    graph = model.graph
    for _ in range(depth):
        node, name = graph.node[0], graph.node[0].output[0]
        node.op_type, node.input[0] = "If", "c"
        for branch in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Relu", input=["x"], output=[f"{name}_"])
            graph.output.add(name=f"{name}_")
    return model


def test_nesting_is_bounded():
    model = read_model(nested(30))
    clean_up(model)
    assert len(list(model.graph.subgraphs())) == 60
    for depth in (31, 60):
        with pytest.raises(ModelError, match="nested deeper"):
            read_model(nested(depth))


def test_links_odd_names_and_read_only_folders_are_read(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "mon modèle 模型"
    blobs.mkdir()
    snapshot.mkdir()
    save_external(blobs)
    for name in ("model.onnx", "w.bin"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"{name}.blob"))
    snapshot.chmod(0o555)
    np.testing.assert_array_equal(weight_of(read_model(snapshot / "model.onnx")), WEIGHT)


@pytest.mark.parametrize("read", [read_model, source_of])
@pytest.mark.parametrize("linked", ["data", "data/w.bin"])
def test_external_data_may_not_follow_a_link_out_of_the_folder(tmp_path, linked, read):
    for folder in ("model", "private"):
        (tmp_path / folder / "data").mkdir(parents=True)
    model = onnx.load(save_external(tmp_path / "private/data"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "data/w.bin"
    (path := tmp_path / "model/model.onnx").write_bytes(model.SerializeToString())
    if linked == "data":
        (tmp_path / "model/data").rmdir()
    (tmp_path / "model" / linked).symlink_to(tmp_path / "private" / linked)
    with pytest.raises(ModelError, match="link leads from it out of the model's folder"):
        read(path)


@pytest.mark.parametrize("blobs", [("models--a--b/blobs",) * 2, ("blobs/0a", "blobs/1b")])
def test_hugging_faces_cache_is_read_also_through_links_to_it(tmp_path, blobs):
    hub, snapshot = tmp_path / "hub", tmp_path / "hub/models--a--b/snapshots/c0ffee/onnx"
    for folder in (snapshot, tmp_path / "files", *(hub / each for each in (*blobs, "blobs"))):
        folder.mkdir(parents=True, exist_ok=True)
    (hub / "blobs/.huggingface-shared-blobs").touch()
    save_external(tmp_path)
    for name, folder in zip(("model.onnx", "w.bin"), blobs, strict=True):
        (snapshot / name).symlink_to((tmp_path / name).rename(hub / folder / f"{name}.blob"))
        (tmp_path / "files" / name).symlink_to(snapshot / name)
    (tmp_path / "folder").symlink_to(snapshot)
    for folder in (snapshot, tmp_path / "folder", tmp_path / "files"):
        np.testing.assert_array_equal(weight_of(read_model(folder / "model.onnx")), WEIGHT)


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "{}/w.bin", "C:w"])
def test_external_data_may_not_leave_the_folder(tmp_path, location):
    model = onnx.load(save_external(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="refused"):
        read_model(tmp_path / "inner/model.onnx")


def test_faults_of_external_data_are_named(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(ModelError, match="Pass the model's path"):
        read_model(path.read_bytes())
    for content, cause in [(b"1234", "cut off"), (b"version https://git-lfs.g", "LFS pointer")]:
        (tmp_path / "w.bin").write_bytes(content)
        with pytest.raises(ModelError, match=cause):
            read_model(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(ModelError, match=r"w\.bin is missing"):
        read_model(path)


def test_large_weights_are_not_copied(tmp_path):
    path = save(build(f"{EDGES} {{ y = MatMul(x, w) }}", {"w": normal(64, 2**16)}), tmp_path)
    tracemalloc.start()
    model = read_model(path)
    clean_up(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight_of(model).nbytes / 8


def test_the_callers_proto_is_left_alone():
    proto = trap("shared_conv_weight").model
    before = proto.SerializeToString()
    clean_up(read_model(proto))
    assert proto.SerializeToString() == before


def test_an_unused_foreign_opset_is_dropped():
    assert read_model(dense(domains={"ai.onnx.ml": 99})).opset_imports == {"": 17}


def test_old_files_list_weights_as_inputs_but_mean_constants():
    text = "(float[N,64] x, float[64,64] w) => (float[N,64] y) { y = MatMul(x, w) }"
    old, new = (read_model(build(text, {"w": WEIGHT}, opset=7, ir_version=v)) for v in (3, 4))
    assert [spec.name for spec in input_specs(old)] == ["x"]
    assert [spec.optional for spec in input_specs(new)] == [False, True]


def test_a_sparse_weight_becomes_dense():
    model = build(f"{EDGES} {{ y = MatMul(x, w) }}")
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    indices = numpy_helper.from_array(np.int64([1, 66]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [64, 64]))
    inputs = {"x": normal(2, 64)}
    assert_close(ort_answer(ir.to_proto(read_model(model)), inputs), ort_answer(model, inputs))


@pytest.mark.parametrize("dtype", ["FLOAT16", "BFLOAT16", "INT4", "UINT8", "BOOL", "DOUBLE"])
def test_weights_in_typed_fields_keep_their_values(dtype):
    model = dense()
    tensor = helper.make_tensor("w", getattr(TensorProto, dtype), [3], [1, 0, 1])
    model.graph.initializer[0].CopyFrom(tensor)
    assert weight_of(read_model(model)).astype(np.float32).tolist() == [1, 0, 1]


def test_names_that_mean_unknown_are_no_names():
    model = build("(float[-1,a,b,c,N,3] x) => (float[] y) { y = Relu(x) }")
    for axis, name in zip(
        model.graph.input[0].type.tensor_type.shape.dim[1:], ["?", "None", ""], strict=False
    ):
        axis.dim_param = name
    assert input_specs(read_model(model))[0].shape == (None, None, None, None, "N", 3)


def test_pinning_a_named_size_pins_it_everywhere():
    model = read_model(build("(float[N,M] a, float[N,3] b) => (float[] y) { y = Add(a, b) }"))
    pin_shapes(model, {"a": (2, None)})
    assert [spec.shape for spec in input_specs(model)] == [(2, "M"), (2, 3)]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"c": (1,)}, "the inputs are"),
        ({"a": (1,)}, "has 1 axes"),
        ({"b": (1, 4)}, "fixes axis 1 at 3"),
        ({"a": (1, 1), "b": (2, 3)}, "makes N 2"),
        ({"a": (-5, 1)}, "sizes from 0"),
    ],
)
def test_pins_that_do_not_fit_are_refused(shapes, cause):
    model = read_model(build("(float[N,M] a, float[N,3] b) => (float[] y) { y = Add(a, b) }"))
    with pytest.raises(InputError, match=cause):
        pin_shapes(model, shapes)


def outcomes_of_damage(count, seed=0):
    chance = random.Random(seed)
    files = [trap(name).model.SerializeToString() for name in NAMES]
    for _ in range(count):
        data = bytearray(chance.choice(files))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at] = chance.choice([chance.randrange(256), chance.randrange(8), data[at] ^ 1])
        try:
            model = read_model(bytes(data))
            clean_up(model)
            rows_dependent(model)
            input_specs(model)
            yield "read"
        except KilnError:
            yield "refused"


def test_damaged_bytes_raise_nothing_but_kiln_errors():
    assert set(outcomes_of_damage(600)) == {"read", "refused"}
