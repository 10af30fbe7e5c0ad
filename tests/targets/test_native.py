"""The native target's part in keeping preparation small."""

from pathlib import Path

import pytest

from onnxkiln.base.options import Options
from onnxkiln.preparation.checker import build_into
from onnxkiln.targets import native
from onnxkiln.targets.job import Job
from tests.support.models import build, normal, save
from tests.support.preparing import dense, output_of, start_python


def test_building_lets_go_of_the_source(tmp_path):
    source = save(dense(), tmp_path)
    built = build_into(native, Job(source, Options(), lambda _: None), tmp_path)
    assert built.interface.outputs[0].shape == ("N", 48)
    assert str(source) not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
def test_preparing_peaks_within_three_times_the_weights(tmp_path):
    layers = " ".join(f"x{layer + 1} = MatMul(x{layer}, w{layer})" for layer in range(6))
    weights = {f"w{layer}": normal(4096, 4096, seed=layer) / 64 for layer in range(6)}
    text = f"(float[N,4096] x0) => (float[N,4096] x6) {{ {layers} }}"
    source = save(build(text, weights), tmp_path)
    code = """
        import resource, sys, onnxkiln
        onnxkiln.prepare(sys.argv[1], target="native", cache_dir=sys.argv[2])
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    peak = int(output_of(start_python(code, source, tmp_path))) * 1024
    assert peak < 3 * source.stat().st_size + 500e6
