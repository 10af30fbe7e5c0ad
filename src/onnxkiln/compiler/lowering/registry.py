"""The table of lowerings.

A lowering is a function. Its positional parameters are the node's inputs, None where one is left
out, and its keywords are the node's attributes. Anything that it does not name is refused. It may
also ask for the keywords `opset`, `node`, `outputs` (their number) and `types`: those that the
model gives its inputs, which arrive in wider ones if those are storage types.
An attribute that a later opset made an input arrives as that input, as its record says.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnxkiln.compiler.tensor.core import Tensor

Function = Callable[..., Tensor | Sequence[Tensor | None]]
_Function = TypeVar("_Function", bound=Function)


@dataclass(frozen=True)
class Lowering:
    lower: Function
    signature: inspect.Signature
    since: int


# By domain and name, newest version first.
LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}


def lowers(
    *names: str,
    since: int = 1,
    domain: str = "",
    attributes_of: Callable[..., object] | None = None,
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
            versions = LOWERINGS.setdefault((domain, name), [])
            assert all(version.since != since for version in versions), f"{name} is lowered twice"
            versions.append(Lowering(function, signature, since))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Lowering | None:
    return next((op for op in LOWERINGS.get((domain, name), []) if op.since <= opset), None)
