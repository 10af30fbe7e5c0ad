"""Every route gives ONNX Runtime's answers on random graphs. `scripts/fuzz.py` runs many more."""

import collections

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from onnxkiln import UnsupportedError
from tests.differential.cases import cases, seeded_case
from tests.differential.oracle import Oracle
from tests.differential.shrink import shrink
from tests.differential.trial import ROUTES, try_case

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)


def assert_no_fault(case):
    verdict = try_case(case)
    assert verdict.outcome != "failed", f"{verdict.route}: {verdict.detail}\n{case}"
    return verdict.outcome


def assert_most_agreed(outcomes, count):
    """A graph that was refused, invalid or excused proves little, so few may be."""
    tally = collections.Counter(outcomes)
    assert tally["agreed"] > 0.9 * count, tally


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_graphs_that_hypothesis_draws(count):
    outcomes = []

    @settings(SEEDED, max_examples=count)
    @given(cases())
    def holds(case):
        outcomes.append(assert_no_fault(case))

    holds()
    assert_most_agreed(outcomes, count)


@pytest.mark.parametrize("seeds", [range(70), pytest.param(range(70, 800), marks=pytest.mark.slow)])
def test_graphs_from_seeds(seeds):
    assert_most_agreed([assert_no_fault(seeded_case(seed)) for seed in seeds], len(seeds))


def test_an_engine_that_refuses_every_graph_does_not_pass(monkeypatch):
    def refusing(case):
        raise UnsupportedError("not today")

    monkeypatch.setitem(ROUTES, "native", refusing)
    with pytest.raises(AssertionError, match="refused"):
        assert_most_agreed([assert_no_fault(seeded_case(seed)) for seed in range(3)], 3)


def test_one_wrong_element_is_a_fault():
    caught = []
    for case in map(seeded_case, range(20)):
        oracle = Oracle(case)
        answers = [{name: y.copy() for name, y in each.items()} for each in oracle.expected]
        y = next(iter(answers[1].values()))
        if y.size and y.dtype.kind == "f" and np.isfinite(y).all():
            y.flat[-1] += 0.01 * max(np.abs(y).max(), 1)
            caught.append(oracle.complaint(answers) is not None)
    assert len(caught) > 5 and all(caught)


def test_a_fault_is_shrunk_to_its_operator(monkeypatch):
    def has_product(case):
        return any(node.op_type == "MatMul" for node in case.model.graph.node)

    def faulty(case):
        assert not has_product(case)
        yield from ()

    monkeypatch.setitem(ROUTES, "native", faulty)
    case = next(
        c for c in map(seeded_case, range(99)) if has_product(c) and len(c.model.graph.node) > 9
    )
    small, verdict = shrink(case)
    assert verdict.outcome == "failed"
    assert [n.op_type for n in small.model.graph.node if n.op_type != "Constant"] == ["MatMul"]
