"""The table of operators.

An operator is a function. Its positional parameters are the node's inputs, None where one is left
out, and its keywords are the node's attributes. Anything that it does not name is refused. It may
also ask for the keywords `opset`, and `outputs`, the number of outputs that the node has.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnxkiln.compiler.tensor.core import Tensor

Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
_Function = TypeVar("_Function", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    signature: inspect.Signature
    since: int


# By domain and name, newest version first.
OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def lowers(
    *names: str, since: int = 1, domain: str = "", attributes_of: Lowering | None = None
) -> Callable[[_Function], _Function]:
    """Register a function for these operators, from opset `since` until a newer one takes over.

    A function that hands its `**attributes` on to another names that one as `attributes_of`.
    """

    def register(function: _Function) -> _Function:
        signature = inspect.signature(function)
        if attributes_of is not None:
            *own, _ = signature.parameters.values()
            theirs = inspect.signature(attributes_of).parameters.values()
            handed_on = [
                parameter for parameter in theirs if parameter.kind == parameter.KEYWORD_ONLY
            ]
            signature = signature.replace(parameters=[*own, *handed_on])
        for name in names:
            versions = OPERATORS.setdefault((domain, name), [])
            assert all(version.since != since for version in versions), f"{name} is lowered twice"
            versions.append(Operator(function, signature, since))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((op for op in OPERATORS.get((domain, name), []) if op.since <= opset), None)
