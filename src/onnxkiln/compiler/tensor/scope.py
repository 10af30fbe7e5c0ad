"""The graph or subgraph whose tensors are being built: its settings, guards and shared work."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple, cast

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.formats import Format, FormatPlan
from onnxkiln.base.report import Rewrite
from onnxkiln.compiler.tensor.expr import Expr, Origin
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import Guard, Guards

if TYPE_CHECKING:
    from onnxkiln.compiler.tensor.core import Input
    from onnxkiln.compiler.tensor.operations import Embedding, Operation
    from onnxkiln.engine.header import Tokens

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# Tensors and scopes are numbered as they are made, which is an order in which they can be computed.
serials = itertools.count()


@dataclass(frozen=True)
class Settings:
    """What a model is compiled for."""

    cpu: Cpu
    formats: FormatPlan = field(default_factory=FormatPlan)  # Read only by `select/formats.py`.
    skip: frozenset[str] = frozenset()
    language_model: bool = False
    delegates: bool = False  # Nodes that have no lowering become calls to ONNX Runtime.


class Scope:
    def __init__(self, settings: Settings, outer: Scope | None = None) -> None:
        self.serial, self.settings = next(serials), settings
        self.guards: Guards = Guards(outer.guards if outer else None)
        self.origin: Origin = outer.origin if outer else Origin("", "")
        self.checks: list[tuple[Guard, Origin]] = []
        # Operations that define sizes. They run even if no tensor of theirs is read.
        self.definitions: list[Operation] = []
        # For the report, and common to all scopes of a model: the rewrites made or declined,
        self.rewrites: list[Rewrite] = outer.rewrites if outer else []
        # the nodes that ONNX Runtime runs,
        self.delegated: list[Rewrite] = outer.delegated if outer else []
        # and the format that each layer was lowered in.
        self.formats: dict[str, Format] = outer.formats if outer else {}
        # The lookups of the whole model in tables that a product may turn out to share.
        self.embeddings: list[Embedding] = outer.embeddings if outer else []
        # The number of each string that the model names. Empty if it has no tensor of strings.
        self.strings: dict[str, int] = outer.strings if outer else {}
        # The inputs of the plan that hold the tokens of one of the model's inputs.
        self.token_inputs: dict[Input, Tokens] = outer.token_inputs if outer else {}
        # The integer elements that have been worked out as formulas of the sizes.
        self.formulas: dict[Expr, Dim] = dict(outer.formulas) if outer else {}
        self._cache: collections.ChainMap[Hashable, object] = (
            outer._cache.new_child() if outer else collections.ChainMap()
        )

    def move_to(self, origin: Origin) -> None:
        """Credit the guards so far to the present node, and go on to another."""
        self.checks += [(guard, self.origin) for guard in self.guards.recorded]
        self.guards.recorded.clear()
        self.origin = origin

    def report(self, rewrite: str, declined: str | None = None) -> None:
        self.rewrites.append(Rewrite(rewrite, (self.origin.name,), declined))

    @contextlib.contextmanager
    def entered(self) -> Iterator[Scope]:
        token = _current.set(self)
        try:
            yield self
            self.move_to(self.origin)
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope")


def current() -> Scope:
    return _current.get()


def guards() -> Guards:
    return current().guards


def nested() -> contextlib.AbstractContextManager[Scope]:
    """The scope of a subgraph of the present graph."""
    return Scope(current().settings, current()).entered()


def cached(function: Callable[[*_Arguments], _Result]) -> Callable[[*_Arguments], _Result]:
    """Like `functools.cache`, but a result is seen only in its scope and those inside it."""

    @functools.wraps(function)
    def lookup(*arguments: *_Arguments) -> _Result:
        cache, key = current()._cache, (function, arguments)
        if key not in cache:
            cache[key] = function(*arguments)
        return cast("_Result", cache[key])

    return lookup
