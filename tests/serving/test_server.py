"""The protocol as real clients speak it, and the answer to each kind of bad request."""

import gzip
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxkiln
from onnxkiln.cli.app import status_of
from tests.support.models import build, normal, save
from tests.support.servers import serving

pytestmark = pytest.mark.system

W = normal(3, 2)
LINEAR = build(
    "(float[N,3] x) => (float[N,2] y, float[N,2] z) { y = MatMul(x, w) z = Relu(y) }", {"w": W}
)
TYPES = {
    "BOOL": ("bool", np.array([True, False])),
    "UINT8": ("uint8", np.array([0, 255], np.uint8)),
    "INT32": ("int32", np.array([-(2**31), 7], np.int32)),
    "INT64": ("int64", np.array([2**63 - 1, -(2**53) - 1])),
    "UINT64": ("uint64", np.array([2**64 - 1, 0], np.uint64)),
    "FP16": ("float16", np.array([0.1, 65504], np.float16)),
    "FP32": ("float", np.array([0.1, 3.4028235e38, np.inf, np.nan], np.float32)),
    "FP64": ("double", np.array([0.1, 1e300])),
    "BYTES": ("string", np.array([b"", "größe".encode()], object)),
}
ECHO = build(
    "({}) => ({}) {{ {} }}".format(
        ", ".join(f"{kind}[?] in_{name}" for name, (kind, _) in TYPES.items()),
        ", ".join(f"{kind}[?] out_{name}" for name, (kind, _) in TYPES.items()),
        "\n".join(f"out_{name} = Identity(in_{name})" for name in TYPES),
    )
)
SQUARE = build("(float[N,1] x) => (float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }")
INFER = "/v2/models/linear/infer"
MAX_BODY = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("serve")
    folder = root / "models"
    for version, factor in ((1, 1.0), (2, 2.0), (10, 10.0)):
        (place := folder / "scaled" / str(version)).mkdir(parents=True)
        save(build("(float[N,3] x) => (float[N,3] y) { y = Mul(x, k) }", {"k": factor}), place)
    save(LINEAR, folder, "linear.onnx")
    save(LINEAR, root, "outside.onnx")
    save(ECHO, folder, "echo.onnx")
    save(SQUARE, folder, "square.onnx")
    onnxkiln.prepare(LINEAR, folder / "packed.kiln")
    (folder / "broken.onnx").write_bytes(b"no model")
    (folder / "notes.txt").write_text("no model either")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-body", "1MiB", "--max-memory", "64MiB") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def triton():
    import tritonclient.http

    return tritonclient.http


@pytest.fixture
def client(server, triton):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=300) as client:
        yield client


def request_for(**changes):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3], **changes}
    return {"inputs": [{key: value for key, value in entry.items() if value is not None}]}


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("linear")
    assert not client.is_model_ready("broken")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_repository"]
    assert client.get_model_metadata("linear") == {
        "name": "linear",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1, 2]} for name in "yz"],
    }


@pytest.mark.parametrize("model", ["linear", "packed"])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_the_triton_client_infers(client, triton, model, binary, compression):
    x = normal(4, 3)
    result = client.infer(
        model,
        [triton.InferInput("x", [4, 3], "FP32").set_data_from_numpy(x, binary)],
        outputs=[triton.InferRequestedOutput("z", not binary), triton.InferRequestedOutput("y")],
        request_id="r-1",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_allclose(result.as_numpy("y"), x @ W, atol=1e-5)
    np.testing.assert_allclose(result.as_numpy("z"), np.maximum(x @ W, 0), atol=1e-5)
    response = result.get_response()
    assert (response["id"], response["model_name"]) == ("r-1", model)
    assert [output["name"] for output in response["outputs"]] == ["z", "y"]


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back_unchanged(client, triton, binary):
    inputs = [
        triton.InferInput(f"in_{name}", list(array.shape), name).set_data_from_numpy(array, binary)
        for name, (_, array) in TYPES.items()
    ]
    outputs = [triton.InferRequestedOutput(f"out_{name}", binary) for name in TYPES]
    result = client.infer("echo", inputs, outputs=None if binary else outputs)
    for name, (_, array) in TYPES.items():
        if name == "BYTES" and not binary:
            array = np.array([each.decode() for each in array], object)
        np.testing.assert_array_equal(result.as_numpy(f"out_{name}"), array, strict=True)


def test_the_highest_version_answers_unless_one_is_named(client, triton):
    ones = [triton.InferInput("x", [1, 3], "FP32").set_data_from_numpy(np.ones((1, 3), "f"))]
    for asked, factor in (("2", 2), ("", 10)):
        result = client.infer("scaled", ones, asked)
        assert result.as_numpy("y").tolist() == [[factor] * 3]
        assert result.get_response()["model_version"] == str(factor)
    assert client.get_model_metadata("scaled", "2")["versions"] == ["1", "2", "10"]
    with pytest.raises(triton.InferenceServerException, match='no version "3"'):
        client.infer("scaled", ones, "3")


def test_the_repository_lists_loads_and_unloads(client, server, triton):
    def states():
        return {each["name"]: each["state"] for each in client.get_model_repository_index()}

    assert set(states()) == {"broken", "echo", "linear", "packed", "scaled", "square"}
    client.load_model("packed")
    assert states()["packed"] == "READY"
    client.unload_model("packed")
    assert states()["packed"] == "UNAVAILABLE"
    assert not client.is_model_ready("packed")
    _, ready = server.ask("/v2/repository/index", {"ready": True})
    assert "packed" not in [each["name"] for each in ready]
    assert server.ask("/v2/models/packed/infer", request_for())[0] == 200
    with pytest.raises(triton.InferenceServerException, match='"broken" version 1 cannot be'):
        client.load_model("broken")
    with pytest.raises(triton.InferenceServerException, match="only the files in its folder"):
        client.load_model("linear", config="{}", files={"file:1/model.onnx": b""})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("data", [[1, 2, 3], [[1.0, 2, 3e0]]])
def test_json_may_be_flat_or_nested_in_any_unicode(server, data, encoding):
    status, answer = server.ask(
        INFER, json.dumps(request_for(data=data, shape=[1.0, 3])).encode(encoding)
    )
    assert status == 200
    assert "id" not in answer
    np.testing.assert_allclose(answer["outputs"][0]["data"], np.array([1, 2, 3]) @ W, atol=1e-5)


def test_concurrent_clients_get_their_own_answers_and_are_counted(server):
    def ask(seed):
        x = normal(1 + seed % 3, 3, seed=seed)
        _, answer = server.ask(INFER, request_for(shape=x.shape, data=x.tolist()))
        np.testing.assert_allclose(answer["outputs"][0]["data"], (x @ W).ravel(), atol=1e-5)

    def metrics():
        lines = server.ask("/metrics")[1].decode().splitlines()
        return {
            key: float(value) for key, _, value in (x.rpartition(" ") for x in lines if x[0] != "#")
        }

    before = metrics()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(200)))
    after = metrics()
    for key in (
        'onnxkiln_requests_total{model="linear",status="200"}',
        'onnxkiln_request_latency_seconds_count{model="linear"}',
        'onnxkiln_batch_size_sum{model="linear"}',
    ):
        assert after[key] - before.get(key, 0) == 200
    assert after['onnxkiln_queue_depth{model="linear",version="1"}'] == 0


def test_a_path_that_is_not_utf8_gets_400(server):
    assert server.ask("/v2/models/%ED%A0%BD") == (400, {"error": "the path is not UTF-8"})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"inputs": [', "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "JSON object"),
        (b'{"id": "caf\xe9"}', "not valid JSON"),
        (b'{"id": "\xed\xa0\xbd"}', "U+D83D, half of a surrogate pair"),
        ({**request_for(), "id": "nice \ud83d"}, "U+D83D"),
        ({**request_for(), "parameters": {"\ude00": 1}}, "U+DE00"),
        (request_for(name="x\ud83d"), "U+D83D"),
        (request_for(datatype="BYTES", data=["a", "\ud83d", "\ude00"]), "U+D83D"),
        ({}, '"inputs" is missing'),
        ({"inputs": []}, '"x" is missing'),
        ({"inputs": [3]}, "must be an object"),
        ({"inputs": request_for()["inputs"] * 2}, "named twice"),
        ({**request_for(), "id": 3}, '"id" must be a string'),
        ({**request_for(), "outputs": [{"name": "q"}]}, 'no output "q"'),
        ({**request_for(), "parameters": {"timeout": -1}}, "microseconds"),
        (request_for(name="X"), 'Did you mean "x"'),
        (request_for(datatype="FP64"), 'takes "FP32"'),
        (request_for(datatype=None), '"datatype" is missing'),
        (request_for(shape=[2, 3]), "needs 6 values, but has 3"),
        (request_for(shape=[2**31 - 1] * 2), "but has 3"),
        (request_for(shape=[0] + [2**31 - 1] * 4, data=[]), "impossible"),
        (request_for(shape=[-1, 3]), "whole numbers"),
        (request_for(shape=[3, 1]), "the model takes"),
        (request_for(data=[[1], [2], [3]]), "not nested as"),
        (request_for(data=[1, [2], 3]), "cannot hold a list"),
        (request_for(data=[1, "2", 3]), 'cannot hold "2"'),
        (request_for(data=[1, 1e39, 3]), "out of the range"),
        (request_for(data=[1, 10**400, 3]), "out of the range"),
        (request_for(data=None), "either"),
        (request_for(data=None, parameters={"binary_data_size": 12}), "0 bytes are left"),
        (request_for(parameters={"shared_memory_region": "r"}), "does not support"),
    ],
)
def test_a_malformed_request_gets_400_and_its_cause(server, body, cause):
    status, answer = server.ask(INFER, body)
    assert (status, list(answer)) == (400, ["error"])
    assert cause in answer["error"]


@pytest.mark.parametrize(
    ("datatype", "value"),
    [("INT64", 1.5), ("INT64", 2**63), ("UINT8", -1), ("INT32", True), ("BOOL", 2), ("BYTES", 1)],
)
def test_a_value_that_its_datatype_cannot_hold_is_refused(server, datatype, value):
    body = request_for(name=f"in_{datatype}", datatype=datatype, shape=[1], data=[value])
    status, answer = server.ask("/v2/models/echo/infer", body)
    assert status == 400
    assert answer["error"].startswith(f'input "in_{datatype}": ')


@pytest.mark.parametrize(
    ("size", "sent", "length", "cause"),
    [
        (8, 8, None, "needs 12 bytes"),
        (12, 16, None, "belong to no input"),
        (-4, 12, None, "binary_data_size"),
        (12, 12, "99999", "Inference-Header-Content-Length"),
        (12, 12, "-1", "Inference-Header-Content-Length"),
    ],
)
def test_binary_data_must_be_as_long_as_it_says(server, size, sent, length, cause):
    head = json.dumps(request_for(data=None, parameters={"binary_data_size": size})).encode()
    headers = {"Inference-Header-Content-Length": length or str(len(head))}
    status, answer = server.ask(INFER, head + bytes(sent), headers)
    assert status == 400
    assert cause in answer["error"]


def test_bodies_over_the_limit_are_refused_however_they_come(server):
    large = json.dumps(request_for()).encode() + b" " * MAX_BODY
    assert server.ask(INFER, large[:MAX_BODY])[0] == 200
    for body, headers in (
        (large, {}),
        (iter([large[:1000], large[1000:]]), {}),
        (gzip.compress(large * 50), {"Content-Encoding": "gzip"}),
        (zlib.compress(large), {"Content-Encoding": "deflate"}),
    ):
        status, answer = server.ask(INFER, body, headers)
        assert status == 413
        assert str(MAX_BODY) in answer["error"]
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(
            f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**12}\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_damaged_or_unknown_compression_is_refused(server):
    packed = gzip.compress(json.dumps(request_for()).encode())
    assert server.ask(INFER, packed[:-9], {"Content-Encoding": "gzip"})[0] == 400
    assert server.ask(INFER, b"plain", {"Content-Encoding": "gzip"})[0] == 400
    assert server.ask(INFER, packed, {"Content-Encoding": "br"})[0] == 415


@pytest.mark.parametrize("target", ["native", "ort"])
def test_a_run_that_needs_too_much_memory_is_refused(folder, target):
    def square(rows):
        body = request_for(shape=[rows, 1], data=[1] * rows)
        return server.ask("/v2/models/square/infer", body)

    with serving(folder / "square.onnx", "--max-memory", "64MiB", "--target", target) as server:
        status, answer = square(10_000)
        assert status == 400
        assert "memory" in answer["error"] or "limit" in answer["error"]
        assert square(2)[1]["outputs"][0]["data"] == [1] * 4


@pytest.mark.parametrize(
    "name",
    ["absent", "notes", "linear.onnx", "..", "../outside", "..%2Foutside", "..%5Coutside", "%00"],
)
def test_only_listed_names_are_models(server, name):
    for path, body in (
        (f"/v2/models/{name}", None),
        (f"/v2/models/{name}/infer", request_for()),
        (f"/v2/models/scaled/versions/{name}/infer", request_for()),
        (f"/v2/repository/models/{name}/load", b""),
    ):
        status, answer = server.ask(path, body)
        assert (status, list(answer)) == (404, ["error"])
    assert b"outside" not in server.ask("/metrics")[1]


def test_a_token_guards_everything_but_health(folder):
    with serving(folder / "linear.onnx", "--name", "one", "--token", "sesame") as server:
        assert server.ask("/v2/health/live")[0] == server.ask("/v2/health/ready")[0] == 200
        for path, body in (
            ("/v2", None),
            ("/metrics", None),
            ("/v2/models/one", None),
            ("/v2/models/one/infer", request_for()),
            ("/v2/repository/index", b""),
        ):
            for wrong in (
                {},
                {"Authorization": "Bearer sesamé"},
                {"Authorization": "Basic sesame"},
            ):
                status, answer = server.ask(path, body, wrong)
                assert (status, list(answer)) == (401, ["error"])
            assert server.ask(path, body, {"Authorization": "Bearer sesame"})[0] == 200


def test_mistakes_at_the_start_are_named(folder, server, capsys):
    assert status_of(["serve", str(folder / "absent")]) == 1
    assert "does not exist" in capsys.readouterr().err
    assert status_of(["serve", str(folder), "--port", str(server.port)]) == 1
    assert "in use" in capsys.readouterr().err
    assert status_of(["serve", str(folder), "--token", ""]) == 2
