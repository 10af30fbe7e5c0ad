"""A kernel that is taken from an earlier layer is the one that would have been written."""

import pytest

from onnxkiln.compiler.schedule.repeats import Repeats
from tests.support import decoders
from tests.support.models import build, normal
from tests.support.native import Native, agrees


@pytest.fixture
def reused(monkeypatch):
    """The kernels that were reused. Each is compared with one that is written anew."""
    original, found = Repeats.kernel, []

    def kernel(self, template, rest, write):
        written = []
        result = original(self, template, rest, lambda: written.append(write()) or written[0])
        if not written:
            assert result == write()
            found.append(result.template)
        return result

    monkeypatch.setattr(Repeats, "kernel", kernel)
    return found


def test_the_layers_of_a_decoder_share_their_kernels(reused):
    Native(decoders.decoder())
    assert {"matmul", "reduce"} <= set(reused)


def test_layers_that_differ_in_one_number_or_one_operand_do_not(reused):
    text = """(float[N,16] x) => (float[] a, float[] b, float[] c, float[] d) {
        p = MatMul(x, u) a = LeakyRelu<alpha = 0.1>(p)
        q = MatMul(x, v) b = LeakyRelu<alpha = 0.2>(q)
        c = Sub(a, b) d = Sub(b, b)
    }"""
    agrees(build(text, {"u": normal(16, 16), "v": normal(16, 16, seed=1)}), {"x": normal(3, 16)})
    assert not reused


def test_a_kernel_that_checks_indices_gets_its_own_node_for_the_message(reused):
    text = """(float[4,8] s, float[4,8] t, int64[N] i) => (float[] a, float[] b) {
        a = Gather(s, i) b = Gather(t, i)
    }"""
    Native(build(text))
    assert reused == ["map"]
