"""Recognises a kernel that differs from an earlier one only in which tensors it reads and writes.

The layers of a transformer repeat, and writing their kernels anew would be most of compiling it. So
everything that a kernel is written from is turned into a *pattern*, in which tensors, loop indices
and ONNX nodes are numbered as they first appear. Equal patterns give the same code.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from onnxkiln.compiler.kernels.kernel import Address, Kernel
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Tensor, View
from onnxkiln.compiler.tensor.expr import Expr, Lookup, Origin
from onnxkiln.sizes.dims import Derived, Formula, Symbol

# What a tensor holds for lowering and scheduling, and no kernel reads.
_BOOKKEEPING = frozenset(
    {"serial", "origin", "origins", "anchor", "known_as", "fixed_bytes", "size", "distinct"}
    | {"kept", "on_array", "name", "default", "load", "identify", "define"}
)
_PLAIN = (type(None), bool, int, str, bytes, enum.Enum, np.dtype, type, range)


class _Unfamiliar(Exception):
    """A pattern cannot hold this object, so the kernel is always written anew."""


class Repeats:
    def __init__(self) -> None:
        self._written: dict[Hashable, tuple[Kernel, dict[Any, int]]] = {}

    def kernel(self, template: Tensor | None, rest: object, write: Callable[[], Kernel]) -> Kernel:
        """What `write` would give, which must depend on nothing but the other two arguments."""
        pattern = _Pattern(template)
        try:
            key = pattern.of((template, rest))
        except (_Unfamiliar, RecursionError):
            return write()
        if (earlier := self._written.get(key)) is not None:
            return _renamed(*earlier, list(pattern.numbers))
        kernel = write()
        named = [each.tensor for each in kernel.arguments if isinstance(each, Address)]
        if all(each in pattern.numbers for each in (*named, *(node for _, node in kernel.faults))):
            self._written[key] = kernel, pattern.numbers
        return kernel


def _renamed(kernel: Kernel, numbers: dict[Any, int], ours: list[Any]) -> Kernel:
    arguments = tuple(
        each._replace(tensor=ours[numbers[each.tensor]]) if isinstance(each, Address) else each
        for each in kernel.arguments
    )
    faults = tuple((text, ours[numbers[node]]) for text, node in kernel.faults)
    return dataclasses.replace(kernel, arguments=arguments, faults=faults)


class _Pattern:
    def __init__(self, template: Tensor | None) -> None:
        self._template = template
        self.numbers: dict[Any, int] = {}

    def of(self, x: Any) -> Any:
        if isinstance(x, _PLAIN):
            return type(x), x
        if isinstance(x, Formula):
            if all(symbol.extent is None for symbol in x.symbols):
                return x  # All layers share the model's free sizes.
            return tuple((count, self._all(atoms)) for atoms, count in x.terms.items())
        if isinstance(x, Tensor | Expr | Symbol | Derived | Lookup | Origin):
            if x in self.numbers:
                return self.numbers[x]
            self.numbers[x] = len(self.numbers)
            return type(x), self._contents(x)
        if isinstance(x, tuple | list):
            return type(x), self._all(x)
        if isinstance(x, float):
            return repr(x)
        if isinstance(x, types.FunctionType):
            captured = (cell.cell_contents for cell in x.__closure__ or ())
            return id(x.__code__), self._all(captured), self.of(x.__defaults__)
        if isinstance(x, functools.partial):
            return self._all((x.func, x.args, *x.keywords.items()))
        if dataclasses.is_dataclass(x):
            return type(x), self._all(getattr(x, field.name) for field in dataclasses.fields(x))
        raise _Unfamiliar

    def _all(self, items: Iterable[Any]) -> Hashable:
        return tuple(map(self.of, items))

    def _contents(self, x: Tensor | Expr | Symbol | Derived | Lookup | Origin) -> Any:
        match x:
            case Origin():
                return None
            case Symbol():
                is_loop = x.extent is not None and x not in (expr.DATA, expr.RESULT)
                return self.of(x.extent) if is_loop else x
            case Derived():
                return x.operation, x.low, x.high, self._all(x.operands)
            case Lookup():
                return self.of(x.expr)
            case Tensor() if x is not self._template and not isinstance(x, View):
                return self._of_stored(x)
        skipped = _BOOKKEEPING if isinstance(x, Tensor) else ("symbols", "lookup")
        return tuple(
            (name, self.of(field)) for name, field in vars(x).items() if name not in skipped
        )

    def _of_stored(self, x: Tensor) -> Hashable:
        """A kernel sees such a tensor's layout and settings, but not what it is made from."""
        settings = (
            (name, self.of(field))
            for name, field in vars(x).items()
            if name not in _BOOKKEEPING and _is_setting(field)
        )
        return tuple(settings)


def _is_setting(x: object) -> bool:
    if isinstance(x, tuple | list):
        return all(map(_is_setting, x))
    return isinstance(x, (*_PLAIN, float, Formula))
