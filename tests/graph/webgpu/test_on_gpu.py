"""The audit's predictions and the rewrites' results, held against what three runtimes really do.

They are ORT's plugin on lavapipe, and both builds of onnxruntime-web in headless Chromium.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln.base.specs import Array
from scripts import webgpu_kernels
from tests.support import webgpu
from tests.support.fitting import fitted
from tests.support.models import assert_close, build, minilm_path, normal, ort_answer
from tests.support.webgpu_graphs import deformable_block, wide_split

pytestmark = pytest.mark.system

Run = Callable[..., webgpu.Outcome]
Runtime = tuple[str, Run]


@pytest.fixture(scope="class", params=["plugin", *webgpu.BUILDS])
def runtime(request: pytest.FixtureRequest) -> Iterator[Runtime]:
    """The build whose predictions apply, and a way to run on it."""
    if request.param == "plugin":
        yield "native", webgpu.run_on_plugin
    else:
        with webgpu.web_runtime(request.param) as web:
            yield request.param, web.run


def small(body: str, result: str = "float[?,?]", opset: int = 17) -> onnx.ModelProto:
    """A model of `x` and of `i`, which is x truncated, whose nodes all have names."""
    constants = {
        "zero": [0],
        "one": [1],
        "two": [2],
        "low": -2,
        "high": 3,
        "top": 1,
        "floor": -0.5,
        "three": 3,
        "zero32": np.int32(0),
        "three32": np.int32(3),
        "w": normal(2, 1, 3, 3),
        "image": [1, 1, 4, 6],
        "volume": [1, 1, 4, 3, 2],
        "rank5": [2, 1, 2, 3, 2],
        "flat": [2, 1, 12, 1],
    }
    used = {name: value for name, value in constants.items() if name in body}
    model = build(f"(float[4,6] x) => ({result} y) {{ {body} }}", used, opset=opset, ir_version=10)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    return model


CASES = {
    "floats": small("a = Tanh(x) b = Transpose(a) y = MatMul(x, b)"),
    "sum": small("a = Abs(x) b = Sum(x, a, x) y = Mean(b, a)"),
    "max": small("a = Tanh(x) b = Max(x, a) c = Softplus(b) d = Min(c, x) y = Max(d, floor)"),
    "int64": small("i = Cast<to=7>(x) a = Add(i, one) c = Clip(a, low, high) y = Cast<to=1>(c)"),
    "int32 slice": small("i = Cast<to=6>(x) s = Slice(i, zero, two, one) y = Cast<to=1>(s)"),
    "int32 clip": small("i = Cast<to=6>(x) c = Clip(i, zero32, three32) y = Cast<to=1>(c)"),
    "division": small(
        "i = Cast<to=7>(x) c = Clip(i, low, high) n = Neg(c) d = Div(n, two) m = Mod(d, three)"
        " s = ReduceSum(m, one) y = Cast<to=1>(s)"
    ),
    "logic": small(
        "a = Tanh(x) p = Less(x, a) q = Greater(a, x) r = Or(p, q) s = And(r, p) y = Where(s, x, a)"
    ),
    "gather_nd": small(
        "d = Reshape(x, rank5) f = Reshape(x, flat) i = Cast<to=7>(f) c = Clip(i, low, top)"
        " y = GatherND<batch_dims=2>(d, c)",
        "float[2,1,12,3,2]",
    ),
    "nan": small("l = Sqrt(x) n = IsNaN(l) y = Where(n, x, l)"),
    "bare conv": small("a = Reshape(x, image) y = Conv(a, w)", "float[1,2,2,4]"),
    "opset 22": small(
        "a = Reshape(x, image) c = Conv<kernel_shape=[3,3]>(a, w) y = Relu(c)", "float[1,2,2,4]", 22
    ),
    "split": wide_split(),
}
X = {"x": 3 * normal(4, 6)}


def inputs_for(model: onnx.ModelProto, batch: int = 3) -> dict[str, Array]:
    axes = model.graph.input[0].type.tensor_type.shape.dim
    return {"x": 3 * normal(*(axis.dim_value or batch for axis in axes))}


def goes_wrong(outcome: webgpu.Outcome, expected: Mapping[str, Array]) -> bool:
    return bool(outcome.errors) or not np.allclose(outcome.outputs["y"], expected["y"], atol=1e-3)


def assert_wholly_on_gpu(run: Run, source: onnx.ModelProto) -> None:
    result, inputs = fitted(source)[0], inputs_for(source)
    outcome = run(result, inputs)
    assert (outcome.on_cpu, outcome.errors) == ([], [])
    assert_close(outcome.outputs, ort_answer(source, inputs))
    assert onnxkiln.audit(result).passed


class TestEachRuntime:
    @pytest.mark.parametrize("name", CASES)
    def test_the_audit_predicts_placement_and_faults(self, runtime: Runtime, name: str) -> None:
        (build_name, run), model = runtime, CASES[name]
        audit, inputs = onnxkiln.audit(model), inputs_for(model)
        placed, predicted = run(model).on_cpu, audit.on_cpu(build_name)
        # When every node is on the CPU, the browser's log names none of them.
        assert sorted(placed) in (sorted(predicted), [""] * len(predicted))

        faults = [f for f in audit.findings if f.kind != "cpu" and build_name in f.builds]
        if run is not webgpu.run_on_plugin:  # The plugin takes all 16 buffers of lavapipe.
            assert goes_wrong(run(model, inputs), ort_answer(model, inputs)) == bool(faults)

    @pytest.mark.parametrize("name", CASES)
    def test_a_fitted_model_runs_wholly_on_the_gpu(self, runtime: Runtime, name: str) -> None:
        assert_wholly_on_gpu(runtime[1], CASES[name])

    @pytest.mark.parametrize(("batch", "reach"), [(2, 1e10), ("N", 2.0)])
    def test_the_deformable_block_does_too(
        self, runtime: Runtime, batch: int | str, reach: float
    ) -> None:
        source = deformable_block(batch, size=6, reach=reach)
        assert runtime[1](source).on_cpu
        assert_wholly_on_gpu(runtime[1], source)

    def test_minilm_goes_from_seven_nodes_on_the_cpu_to_none(self, runtime: Runtime) -> None:
        (build_name, run), source = runtime, onnx.load(minilm_path())
        assert len(run(source).on_cpu) == len(onnxkiln.audit(source).on_cpu(build_name)) == 7
        shapes = {value.name: (1, 16) for value in source.graph.input}
        assert run(fitted(source, shapes, narrow_inputs=True)[0]).on_cpu == []


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[2,2], ceil_mode=1>(a)",
        "AveragePool<kernel_shape=[2,2], ceil_mode=1>(a)",
        "MaxPool<kernel_shape=[1,2,2]>(b)",
        "ConvTranspose<kernel_shape=[4,3,2]>(b, b)",
    ],
)
def test_what_the_audit_says_jsep_refuses_is_refused(node: str) -> None:
    shape = "float[?,?,?,?]" if "(a)" in node else "float[?,?,?,?,?]"
    model = small(f"a = Reshape(x, image) b = Reshape(x, volume) y = {node}", shape)
    (finding,) = onnxkiln.audit(model).findings
    assert (finding.kind, finding.builds) == ("fails", ("jsep",))
    with webgpu.web_runtime("jsep") as web:
        assert web.run(model, X).errors


@pytest.mark.parametrize(
    "node",
    ["g = GatherND(x, at) y = Concat<axis=0>(g, f)", "s = ScatterND(x, at, u) y = Reshape(s, all)"],
)
def test_jsep_fails_on_an_empty_selection_as_the_audit_says(node: str) -> None:
    selection = "p = Greater(x, big) n = NonZero(p) at = Transpose(n) f = Reshape(x, all)"
    text = f"(float[4,6] x, float[K] u) => (float[?] y) {{ {selection} {node} }}"
    model = build(text, {"big": 99.0, "all": [-1]})
    assert ("fails", ("jsep",)) in {(f.kind, f.builds) for f in onnxkiln.audit(model).findings}
    with webgpu.web_runtime("jsep") as web:
        assert web.run(model, {**X, "u": normal(0)}).errors


def test_the_table_is_what_the_runtimes_report() -> None:
    with webgpu.web_runtime("jsep") as web:
        rows = [*webgpu_kernels.native_rows(), *webgpu_kernels.jsep_rows(web)]
    assert webgpu_kernels.TABLE.read_text().splitlines()[1:] == rows
