import numpy as np
import pytest

from onnxkiln import InputError, UnsupportedError
from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_a_chain_of_elementwise_and_moving_operators_is_one_kernel(cpu):
    model = build(
        """(float[B,N,6] x, float[N] scale) => (float[B,?] y) {
            turned = Transpose <perm = [0, 2, 1]> (x)
            scaled = Mul(turned, scale)
            active = Tanh(scaled)
            flat = Reshape(active, rows)
            cut = Slice(flat, one, end, one, two)
            y = Sigmoid(cut)
        }""",
        {"rows": ints(0, -1), "one": ints(1), "two": ints(2), "end": ints(2**63 - 1)},
    )
    feeds = [{"x": normal(b, n, 6), "scale": normal(n)} for b, n in [(2, 5), (1, 1), (3, 33)]]
    assert agrees(model, *feeds, cpu=cpu).kernels(feeds[0]) == ["map"]


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_become_pixels_at_any_width(cpu, channels):
    model = build(
        f"""(uint8[N,{channels},H,W] x) => (float[N,H,?,{channels}] y) {{
            real = Cast <to = 1> (x)
            padded = Pad(real, pads)
            y = Transpose <perm = [0, 2, 3, 1]> (padded)
        }}""",
        {"pads": ints(0, 0, 0, 3, 0, 0, 0, 1)},
    )
    images = [abs(normal(2, channels, 3, width) * 50).astype(np.uint8) for width in (1, 12, 41)]
    agrees(model, *({"x": image} for image in images), cpu=cpu)


def test_a_normalization_spelled_in_any_way_is_one_kernel():
    model = build(
        """(float[N,C] x) => (float[N,C] y) {
            squares = Mul(x, x)
            total = ReduceSum(squares, last)
            length = Sqrt(total)
            y = Div(x, length)
        }""",
        {"last": ints(-1)},
    )
    feeds = [{"x": normal(*shape)} for shape in [(3, 70), (1, 1), (200, 16)]]
    assert agrees(model, *feeds).kernels(feeds[0]) == ["reduce"]


def test_shape_arithmetic_leaves_nothing_to_run():
    model = build(
        """(float[B,N,8] x) => (float[?,8] y) {
            shape = Shape(x)
            batch = Gather(shape, zero)
            length = Gather(shape, one)
            rows = Mul(batch, length)
            target = Concat <axis = 0> (rows, eight)
            flat = Reshape(x, target)
            y = Relu(flat)
        }""",
        {"zero": ints(0), "one": ints(1), "eight": ints(8)},
    )
    feed = {"x": normal(2, 3, 8)}
    assert agrees(model, feed).kernels(feed) == ["map"]


def test_free_sizes_with_different_names_broadcast_as_they_turn_out():
    model = build("(float[A,B] x, float[C,D] z) => (float[?,?] y) { y = Add(x, z) }")
    pairs = [((3, 20), (3, 20)), ((1, 20), (4, 1)), ((5, 1), (1, 1)), ((0, 3), (1, 3))]
    native = agrees(model, *({"x": normal(*a), "z": normal(*b)} for a, b in pairs))
    with pytest.raises(InputError, match=r'2 and 3 cannot be broadcast.*\(Add\) on "x" \(2, 4\)'):
        native.run({"x": normal(2, 4), "z": normal(3, 4)})


def test_a_very_long_chain_compiles():
    steps = " ".join(f"t{n} = Transpose(x{n}) x{n + 1} = Tanh(t{n})" for n in range(400))
    model = build(f"(float[N,N] x0) => (float[N,N] x400) {{ {steps} }}")
    agrees(model, {"x0": normal(5, 5)}, tolerance=400 * 4e-7)


def test_no_output_shares_memory_with_an_input_a_weight_or_another_output():
    model = build(
        """(float[N] x) => (float[N] same, float[N] a, float[N] b, float[3] fixed) {
            same = Identity(x) a = Relu(x) b = Identity(a) fixed = Identity(w)
        }""",
        {"w": normal(3)},
    )
    feed = {"x": normal(4)}
    arrays = [feed["x"], *agrees(model, feed).run(feed).values()]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_every_refusal_is_listed_in_one_error():
    model = build(
        """(float[N] x) => (float[N] y, float[N] z) {
            a = other.First(x)
            y = other.Second(a)
            narrow = Cast <to = 14> (x)
            z = Cast <to = 1> (narrow)
        }""",
        domains={"other": 1},
    )
    with pytest.raises(UnsupportedError, match=r"(?s)(?=.*First)(?=.*Second)(?=.*Cast.*complex64)"):
        Native(model)
