"""If, Loop and Scan."""

from collections.abc import Sequence

from onnxkiln.compiler.lowering.driver import Subgraph
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.control import branch, repeat
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.maths import scalar
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.graph import dims
from onnxkiln.graph.dims import Dim


@lowers("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return branch(size(condition), then_branch, else_branch)


@lowers("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    def turn(number: Dim, carried: Sequence[Tensor]) -> tuple[Dim, list[Tensor], list[Tensor]]:
        again, *results = body(scalar(number), constant(True), *carried)
        return size(again), results[: len(carried)], results[len(carried) :]

    turns = LARGEST_SIZE if limit is None else dims.clamp(size(limit), 0, LARGEST_SIZE)
    return repeat(turns, 1 if condition is None else size(condition), initial, turn)
