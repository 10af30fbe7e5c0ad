"""The graph or subgraph whose tensors are being built, and what it has taken for granted."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxkiln.sizes.guards import Guard, Guards

if TYPE_CHECKING:
    from onnxkiln.compiler.tensor.operations import Operation

# Tensors and scopes are numbered as they are made, which is an order in which they can be computed.
serials = itertools.count()


class Origin(NamedTuple):
    """The ONNX node that a tensor or a guard comes from."""

    name: str
    operator: str
    # For error messages: the name and the shape of each input.
    inputs: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    sources: tuple[str, ...] = ()  # For profiles: the nodes that rewrites have fused into it.


class Scope:
    def __init__(self, outer: Scope | None) -> None:
        self.serial = next(serials)
        self.guards: Guards = Guards(outer.guards if outer else None)
        self.origin: Origin = outer.origin if outer else Origin("", "")
        self.checks: list[tuple[Guard, Origin]] = []
        # Operations that define sizes. They run even if no tensor of theirs is read.
        self.definitions: list[Operation] = []
        # Work that need not be built twice. A subgraph sees the entries of the scopes around it.
        self.memo: dict[Any, Any] = dict(outer.memo) if outer else {}

    def move_to(self, origin: Origin) -> None:
        """Credit the guards so far to the present node, and go on to another."""
        self.checks += [(guard, self.origin) for guard in self.guards.recorded]
        self.guards.recorded.clear()
        self.origin = origin


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current() -> Scope:
    scope = _current.get()
    assert scope is not None, "tensors can only be built inside a scope"
    return scope


def guards() -> Guards:
    return current().guards


@contextlib.contextmanager
def new_scope() -> Iterator[Scope]:
    scope = Scope(_current.get())
    token = _current.set(scope)
    try:
        yield scope
        scope.move_to(scope.origin)
    finally:
        _current.reset(token)
