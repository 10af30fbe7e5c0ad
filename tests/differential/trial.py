"""Puts a case through the native engine, the portable clean-up and the WebGPU rewrites."""

import contextlib
import os
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln import InputError, KilnError, UnsupportedError
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.webgpu.pipeline import fit_webgpu
from onnxkiln.sizes.dims import as_atom, substitution
from tests.differential.oracle import Oracle, flattened, run_on_ort
from tests.differential.sketch import ORT_ERRORS
from tests.differential.spoiling import spoiled_feeds
from tests.support.native import Native, request


class Verdict(NamedTuple):
    """`outcome` is one of:

    agreed     every route gave ONNX Runtime's answers
    excused    they did but for elements on which the standard or rounding leaves room
    refused    the native engine said that it does not support the graph; the others agreed
    invalid    the graph is no valid model after all
    failed     `route` was wrong, or raised
    """

    outcome: str
    route: str = ""
    detail: str = ""


def native(case):
    with mock.patch.dict(os.environ, ONNXKILN_DEBUG=str(int(case.guarded))):
        program = Native(case.model, case.cpu).program
    requests = list(map(request, case.feeds))
    # Runs take turns at which end of a buffer touches its guard page, so each set gets both.
    for order in (1, -1):
        if case.together:
            answers = program.run_many(requests[::order], case.threads)
        else:
            answers = [program.run(each, case.threads) for each in requests[::order]]
        for answer in answers:
            if isinstance(answer, KilnError):
                raise answer
        yield [flattened(answer.items()) for answer in answers[::order]]
    for feed in spoiled_feeds(case.model, case.feeds[0], count=6):
        with contextlib.suppress(InputError):
            program.run(request(feed, memory_limit=1 << 24), case.threads)


def rewritten(case):
    """The answers of the model after the clean-up, and then after the WebGPU rewrites."""
    model = read_model(case.model)
    _assert_true_facts(model, case)
    rewrites = clean_up(model)
    yield _run_as_standard(model, case)
    if rows_dependent(model) is None:
        yield _row_by_row(case)
    rewrites += fit_webgpu(model)
    assert not [each for each in rewrites if "malformed" in (each.reason or "")], rewrites
    yield _run_as_standard(model, case)


def _run_as_standard(model, case):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    return run_on_ort(proto, case.feeds)


def _row_by_row(case):
    """The source's answers, from running the first row of each batch apart from the others."""
    firsts = {x.name: x.type.tensor_type.shape.dim[:1] for x in case.model.graph.input}
    batched = [name for name, axes in firsts.items() if axes and not axes[0].HasField("dim_value")]
    answers = run_on_ort(case.model, case.feeds)
    for run, feed in enumerate(case.feeds):
        counts = {len(feed[name]) for name in batched}
        if len(counts) == 1 and min(counts) > 1:
            cuts = slice(1), slice(1, None)
            feeds = [feed | {name: feed[name][cut] for name in batched} for cut in cuts]
            try:
                parts = run_on_ort(case.model, feeds)
            except ORT_ERRORS:
                # Only an input that holds sizes or indices can stop fitting the smaller batch.
                if not any(x.dtype.kind == "i" for x in feed.values()):
                    raise
            else:
                answers[run] = {n: np.concatenate([part[n] for part in parts]) for n in parts[0]}
    return answers


def _assert_true_facts(model, case):
    """Whatever inference says about a size or an element holds on both sets of inputs."""
    facts = infer_model(model)
    for run, feed in enumerate(case.feeds):
        sizes = {
            as_atom(dim): size
            for x in model.graph.inputs
            for dim, size in zip(facts[x].dims, feed[x.name].shape, strict=True)
            if not isinstance(dim, int)
        }
        evaluate = substitution(sizes)
        for value in (value for node in model.graph for value in node.outputs):
            fact, actual = facts[value], case.known[value.name].arrays[run]
            pairs = [] if fact.shape is None else [*zip(fact.shape, actual.shape, strict=True)]
            if fact.elements is not None:
                pairs += zip(fact.elements.flat, actual.flat, strict=True)
            for formula, number in pairs:
                said = evaluate(formula)
                assert not isinstance(said, int) or said == number, f"{value.name}: {fact}"


ROUTES = {"rewritten": rewritten, "native": native}


def try_case(case, routes=tuple(ROUTES)):
    try:
        oracle = Oracle(case)
    except ORT_ERRORS as error:
        return Verdict("invalid", "", str(error))
    for route in routes:
        try:
            for number, answers in enumerate(ROUTES[route](case)):
                if complaint := oracle.complaint(answers):
                    return Verdict("failed", route, f"answer {number}: {complaint}")
        except UnsupportedError as error:
            return Verdict("refused" if route == "native" else "failed", route, str(error))
        except KilnError as error:
            outcome = "failed" if oracle.is_valid() else "invalid"
            if "a computed target size is 0" in str(error):  # A limit that the manual states.
                outcome = "refused"
            return Verdict(outcome, route, f"{type(error).__name__}: {error}")
        except Exception:  # Reported as a failure, so that a long run can go on to the next seed.
            return Verdict("failed", route, traceback.format_exc(limit=-4))
    return Verdict("excused" if oracle.excused else "agreed")
