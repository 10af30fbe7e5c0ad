"""Sizes and indices as exact integer formulas.

A `Dim` is an int, or a polynomial over atoms: symbols, and the few operations that a polynomial
cannot express. Formulas are kept in one form, so `==` means "equal for every input". `!=` only
means "not known to be equal". Every symbol may be 0 unless its bounds say otherwise.

There is no remainder atom: `a % b` is `a - b * (a // b)`, so splitting an index and joining it
again cancels by plain arithmetic.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias, assert_never

from onnxkiln.base.specs import LONGEST_AXIS

# The bound of a value about which nothing is known.
WIDEST = 2**63

_serials = itertools.count()


class Atom:
    """A factor of a polynomial. Atoms are compared by identity."""

    def __init__(self, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.low, self.high, self.symbols = low, high, symbols
        self.serial = next(_serials)

    @functools.cached_property
    def dim(self) -> Formula:
        return Formula({(self,): 1})

    def ceilings(self) -> Shape:
        """Formulas that this atom never exceeds."""
        return ()

    def floors(self) -> Shape:
        """Formulas that this atom never falls below."""
        return ()

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        """This atom with `change` applied to the formulas inside it."""
        return self.dim


class Symbol(Atom):
    """A free size, or a loop index if it has an `extent` to stay below."""

    def __init__(
        self, name: str, low: int = 0, high: int = LONGEST_AXIS, extent: Dim | None = None
    ) -> None:
        if extent is not None:
            high = max(bounds(extent)[1] - 1, 0)
        super().__init__(low, high, frozenset([self]))
        self.name, self.extent = name, extent

    def ceilings(self) -> Shape:
        return () if self.extent is None else (self.extent - 1,)

    def __repr__(self) -> str:
        return self.name


class SizeOp(enum.StrEnum):
    """The operations on sizes that a polynomial cannot express."""

    FLOOR = "floor"  # `a // b`
    MIN = "min"
    MAX = "max"
    CHOOSE = "if"  # `a if test > 0 else b`
    BROADCAST = "stretch"  # Whichever operand is not 1.


class Derived(Atom):
    """The result of an operation, where it could not be simplified away."""

    def __init__(self, operation: SizeOp, operands: Shape, low: int, high: int) -> None:
        super().__init__(low, high, symbols(*operands))
        self.operation, self.operands = operation, operands

    def ceilings(self) -> Shape:
        return self.operands if self.operation is SizeOp.MIN else ()

    def floors(self) -> Shape:
        return self.operands if self.operation is SizeOp.MAX else ()

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        return apply(self.operation, *map(change, self.operands))

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(str, self.operands))})"


class Formula:
    """A polynomial that is not a plain number. Make one with `symbol` and arithmetic."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms()))

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, coefficient in self.terms.items():
            least = most = coefficient
            for atom in monomial:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def atoms(self) -> Iterator[Atom]:
        return iter(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known until the model runs")

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=_serial)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        parts = []
        for monomial in sorted(self.terms, key=_rank, reverse=True):
            coefficient = self.terms[monomial]
            number = [] if monomial and abs(coefficient) == 1 else [abs(coefficient)]
            sign = "-" if coefficient < 0 else "+"
            parts.append(f"{sign} {'*'.join(map(str, [*number, *monomial]))}")
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Formula
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]


def _serial(atom: Atom) -> int:
    return atom.serial


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in reversed(monomial)]


def symbol(name: str, low: int = 0, high: int = LONGEST_AXIS) -> Formula:
    """A new unknown, distinct from every other whatever its name."""
    return Symbol(name, low, high).dim


def terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Formula) else {(): int(dim)} if dim else {}


def from_terms(total: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Formula(kept) if any(kept) else kept.get((), 0)


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    match list(terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Formula)))


def bounds(dim: Dim) -> tuple[int, int]:
    return dim.bounds if isinstance(dim, Formula) else (dim, dim)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def dot(left: Iterable[Dim], right: Iterable[Dim]) -> Dim:
    total: Dim = 0
    for a, b in zip(left, right, strict=True):
        total = total + a * b
    return total


def substitution(values: Mapping[Symbol, Dim]) -> Callable[[Dim], Dim]:
    """A function that replaces symbols. Given a number for every symbol, it evaluates."""
    known: dict[Atom, Dim] = dict(values.items())

    def change_atom(atom: Atom) -> Dim:
        if atom not in known:
            known[atom] = atom.dim if atom.symbols.isdisjoint(values) else atom.rebuilt(change)
        return known[atom]

    def change(dim: Dim) -> Dim:
        if not isinstance(dim, Formula) or dim.symbols.isdisjoint(values):
            return dim
        return dot(dim.terms.values(), (product(map(change_atom, term)) for term in dim.terms))

    return change


def linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """`(slope, rest)` with `dim == slope * atom + rest`, if neither of them involves the atom."""
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms(dim).items():
        others = tuple(factor for factor in monomial if factor is not atom)
        if len(monomial) - len(others) > 1 or any(atom in other.symbols for other in others):
            return None
        (rest if len(others) == len(monomial) else slope)[others] = coefficient
    return from_terms(slope), from_terms(rest)


@functools.lru_cache(maxsize=4096)
def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved."""
    return _never_negative(b - a, effort=4)


def _never_negative(dim: Dim, effort: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not effort or not isinstance(dim, Formula):
        return low >= 0
    # Move the newest atom that has a symbolic limit to the end at which the formula is least.
    for atom in sorted(dim.atoms(), key=_serial, reverse=True):
        if (atom.ceilings() or atom.floors()) and (line := linear(dim, atom)):
            slope, rest = line
            falls, rises = bounds(slope)[1] <= 0, bounds(slope)[0] >= 0
            limits = atom.ceilings() if falls else atom.floors() if rises else ()
            if limits:
                return any(_never_negative(slope * limit + rest, effort - 1) for limit in limits)
    return False


_derived: weakref.WeakValueDictionary[tuple[SizeOp, object], Derived] = (
    weakref.WeakValueDictionary()
)


def _derive(operation: SizeOp, operands: Shape, low: int, high: int) -> Dim:
    if low == high:
        return low
    ordered = operation in (SizeOp.FLOOR, SizeOp.CHOOSE)
    key = (operation, operands if ordered else frozenset(operands))
    return _derived.setdefault(key, Derived(operation, operands, low, high)).dim


def long_divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`(quotient, rest)` with `a == quotient * b + rest`, taking whole terms only."""
    lead = max(terms(b), key=_rank)
    lead_coefficient = terms(b)[lead]
    quotient: Dim = 0
    rest: Dim = 0
    while terms(a):
        monomial = max(terms(a), key=_rank)
        coefficient = terms(a)[monomial]
        others = list(monomial)
        for atom in lead:
            if atom in others:
                others.remove(atom)
        if len(others) + len(lead) == len(monomial) and coefficient % lead_coefficient == 0:
            part = from_terms({tuple(others): coefficient // lead_coefficient})
            quotient, a = quotient + part, a - part * b
        else:
            part = from_terms({monomial: coefficient})
            rest, a = rest + part, a - part
    return quotient, rest


@functools.lru_cache(maxsize=4096)
def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b` for a divisor that is not negative. The result means nothing where that is 0."""
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    whole, rest = long_divide(a, b)
    if isinstance(b, int):
        carried = terms(rest).get((), 0) // b
        whole, rest = whole + carried, rest - carried * b
    return whole + _divide_rest(rest, b)


def _divide_rest(a: Dim, b: Dim) -> Dim:
    if a == 0 or (at_most(0, a) and at_most(a + 1, b)):
        return 0
    # (g * x + y) // (g * d) is x // d when 0 <= y < g.
    content = math.gcd(*terms(b).values())
    for factor in sorted({math.gcd(content, c) for c in terms(a).values()} - {1}, reverse=True):
        coarse, fine = long_divide(a, factor)
        carried = terms(fine).get((), 0) // factor
        if at_most(carried * factor, fine) and at_most(fine, carried * factor + factor - 1):
            return floor_divide(coarse + carried, long_divide(b, factor)[0])
    # (x // c + y) // d is (x + c * y) // (c * d).
    for monomial, coefficient in terms(a).items():
        match monomial:
            case (Derived(operation=SizeOp.FLOOR, operands=(x, c)) as inner,) if coefficient == 1:
                if isinstance(c, int) or a == inner.dim:
                    return floor_divide(x + c * (a - inner.dim), c * b)
    (low, high), (least, most) = bounds(a), bounds(b)
    corners = [n // max(d, 1) for n in (low, high) for d in (least, most)]
    return _derive(SizeOp.FLOOR, (a, b), min(corners), max(corners))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return floor_divide(a + b - 1, b)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    low, high = map(min, bounds(a), bounds(b))
    return _derive(SizeOp.MIN, (a, b), low, high)


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    low, high = map(max, bounds(a), bounds(b))
    return _derive(SizeOp.MAX, (a, b), low, high)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def choose(test: Dim, positive: Dim, otherwise: Dim) -> Dim:
    """`positive if test > 0 else otherwise`."""
    if positive == otherwise or at_most(1, test):
        return positive
    if at_most(test, 0):
        return otherwise
    if (positive, otherwise) == (1, 0) and at_most(0, test) and at_most(test, 1):
        return test
    limits = (*bounds(positive), *bounds(otherwise))
    return _derive(SizeOp.CHOOSE, (test, positive, otherwise), min(limits), max(limits))


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, and 0 elsewhere."""
    return choose(b - a, 1, 0)


@functools.lru_cache(maxsize=1024, typed=True)
def is_equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, and 0 elsewhere."""
    if at_most(a + 1, b) or at_most(b + 1, a):
        return 0
    return choose(a - b, 0, choose(b - a, 0, 1))


def stretched(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to, given that they do: whichever is not 1."""
    members: dict[Dim, None] = {}
    for dim in dims:
        match as_atom(dim):
            case Derived(operation=SizeOp.BROADCAST, operands=nested):
                members |= dict.fromkeys(nested)
            case _:
                members[dim] = None
    members.pop(1, None)
    never_one = [dim for dim in members if is_equal(dim, 1) == 0]
    if never_one or len(members) < 2:
        return next(iter(never_one or members), 1)
    lows, highs = zip(*map(bounds, members), strict=True)
    return _derive(SizeOp.BROADCAST, tuple(members), min(lows), max(highs))


def apply(operation: SizeOp, *operands: Dim) -> Dim:
    match operation:
        case SizeOp.FLOOR:
            return floor_divide(*operands)
        case SizeOp.MIN:
            return minimum(*operands)
        case SizeOp.MAX:
            return maximum(*operands)
        case SizeOp.CHOOSE:
            return choose(*operands)
        case SizeOp.BROADCAST:
            return stretched(*operands)
        case _:
            assert_never(operation)
