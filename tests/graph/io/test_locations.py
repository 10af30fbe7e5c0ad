from unittest.mock import Mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxkiln.graph.io import locations
from onnxkiln.graph.io.locations import external_locations, external_locations_in


def external(location, **entries):
    tensor = onnx.TensorProto(name="t", data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


def graph_of(*nodes, weights=()):
    return helper.make_graph(nodes, "g", [], [], weights)


def test_every_place_of_a_tensor_is_searched_and_nothing_else(tmp_path):
    branch = graph_of(weights=[external("in branch é")])
    lookalike = np.frombuffer(external("in data").SerializeToString(), np.uint8)
    stale = external("stale")
    stale.data_location = onnx.TensorProto.DEFAULT
    graph = graph_of(
        helper.make_node("If", [], [], then_branch=branch),
        weights=[external("sub/main"), numpy_helper.from_array(lookalike), stale],
    )
    graph.sparse_initializer.add().values.CopyFrom(external("sparse"))
    body = [helper.make_node("Constant", [], [], value=external("in function"))]
    model = helper.make_model(graph, functions=[helper.make_function("d", "f", [], [], body, [])])
    helper.set_model_props(model, {"location": "metadata"})
    found = external_locations(memoryview(model.SerializeToString()))
    assert found == ["in branch é", "in function", "sparse", "sub/main"]

    model.graph.initializer.insert(0, numpy_helper.from_array(np.ones(5000)))
    model.graph.initializer.append(external("z" * 5000))
    data, path = model.SerializeToString(), tmp_path / "model.onnx"
    path.write_bytes(data)
    assert external_locations_in(path) == [*found, "z" * 5000]
    path.write_bytes(data[:9000])
    assert external_locations_in(path) == []


def test_the_numbers_of_a_long_list_are_not_read_one_by_one(tmp_path, monkeypatch):
    node = helper.make_node("Forest", [], [], values=list(range(100_000)))
    path = tmp_path / "model.onnx"
    path.write_bytes(helper.make_model(helper.make_graph([node], "", [], [])).SerializeToString())
    reads = Mock(wraps=locations.read_at)
    monkeypatch.setattr(locations, "read_at", reads)
    assert external_locations_in(path) == []
    assert 0 < reads.call_count < 100
