"""Cuts a failing case down to the few nodes that matter."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.differential.trial import ROUTES, Verdict, try_case


def shrink(case):
    """The smallest case found that still fails, and the verdict on it."""
    with _Apart() as apart:
        verdict = apart.try_case(case, tuple(ROUTES))
        smaller = _smaller_cases(case)
        while verdict.outcome == "failed" and (candidate := next(smaller, None)):
            if (found := apart.try_case(candidate, [verdict.route])).outcome == "failed":
                case, verdict, smaller = candidate, found, _smaller_cases(candidate)
    return case, verdict


class _Apart:
    """Tries cases in a child process, and starts another when that one crashes."""

    def __enter__(self):
        # The parent's garbage may wait, when it is freed, for threads that the child lacks.
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.freeze)
        return self

    def __exit__(self, *_):
        self._child.shutdown()

    def try_case(self, case, routes):
        try:
            return self._child.submit(try_case, case, routes).result()
        except BrokenProcessPool:
            self.__enter__()
            return Verdict("failed", "native", "the process crashed")


def _smaller_cases(case):
    graph = case.model.graph
    nodes, inputs, outputs = list(graph.node), list(graph.input), [y.name for y in graph.output]
    computing = [node for node in nodes if node.op_type != "Constant"]
    for name in (name for node in computing for name in node.output):
        if [name] != outputs:
            candidate = case.with_graph(nodes, inputs, [name])
            if len(outputs) > 1 or len(candidate.model.graph.node) < len(nodes):
                yield candidate
    for node in reversed(computing):
        if set(node.output).isdisjoint(outputs):
            values = [case.known[name] for name in node.output]
            fed = [x.info([a if a == b else f"n{a}_{b}" for a, b in x.shape]) for x in values]
            yield case.with_graph([n for n in nodes if n is not node], [*inputs, *fed], outputs)
