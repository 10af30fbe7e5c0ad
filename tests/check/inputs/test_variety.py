from types import SimpleNamespace

import numpy as np

from onnxkiln.check.inputs.variety import varied_samples
from onnxkiln.check.reference import Sample
from tests.support.models import normal


def test_each_branch_also_gets_the_longest_signal():
    samples = [
        Sample({"x": normal(1, length), "rate": np.array(rate)}, {}, frozenset([rate]))
        for length, rate in ((8, 16_000), (32, 8_000))
    ]
    search = SimpleNamespace(with_size=lambda _: ())
    varied = varied_samples(samples, search, lambda inputs, _: Sample(inputs, {}))
    tried = {(int(each.inputs["rate"]), each.inputs["x"].shape[1]) for each in varied}
    assert tried == {(16_000, 8), (16_000, 32), (8_000, 32)}
