"""Writes one LLVM function: its control flow, its variables and its calls.

Every parameter is an int64, and so is every address.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.values import Number, Value, literal, type_name
from onnxkiln.compiler.tensor.expr import INT64

if TYPE_CHECKING:
    from onnxkiln.compiler.llvm.isa import Isa


@dataclass(frozen=True)
class Function:
    """A finished function. Equal ones are the same machine code, whatever they get named."""

    parameters: str
    body: str
    declarations: frozenset[str]
    result: str = "void"


def module_text(functions: Iterable[tuple[str, Function]]) -> str:
    named = dict(functions)
    declared = {line for function in named.values() for line in function.declarations}
    lines = sorted(line for line in declared if line.split("@")[1].split("(")[0] not in named)
    for name, function in named.items():
        head = f"define dso_local {function.result} @{name}({function.parameters})"
        lines.append(f"{head} #0 {{\n{function.body}\n}}")
    lines.append('attributes #0 = { nounwind "min-legal-vector-width"="512" }')
    return "\n".join(lines)


class Variable:
    """A value that can be assigned again. LLVM keeps it in a register."""

    def __init__(self, code: Code, dtype: DType, lanes: int) -> None:
        self._code, self._dtype, self._lanes = code, dtype, lanes
        with code.at_entry():
            self._slot = code.emit(f"alloca {type_name(dtype, lanes)}", INT64).name

    def get(self) -> Value:
        text = f"load {type_name(self._dtype, self._lanes)}, ptr {self._slot}"
        return self._code.emit(text, self._dtype, self._lanes)

    def set(self, value: Number) -> None:
        value = self._code.value(value, self._dtype)
        assert value.dtype == self._dtype
        self._code.line(f"store {value.spread(self._lanes)}, ptr {self._slot}")


class Code:
    def __init__(self, isa: Isa, parameters: int) -> None:
        self.isa = isa
        self.parameters = [Value(self, f"%p{number}", INT64) for number in range(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._numbers = itertools.count()
        self._shared: dict[str, Value] = {}

    def finish(self, result: Number | None = None) -> Function:
        """A function gives an int64 on all its ways out, or on none."""
        body = "\n".join(["entry:", *self._entry, *self._lines, f"  {self._return(result)}"])
        parameters, declarations = ", ".join(map(str, self.parameters)), self._declarations
        return Function(
            parameters, body, frozenset(declarations), "void" if result is None else "i64"
        )

    def _return(self, result: Number | None) -> str:
        return "ret void" if result is None else f"ret {self.value(result)}"

    def line(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.line(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def declare(self, signature: str) -> None:
        self._declarations.add(f"declare {signature}")

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write in the entry block, so that the result is in scope everywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def once(self, key: str, compute: Callable[[], Value]) -> Value:
        """A value that is computed in the entry block, for all who ask with this key."""
        if key not in self._shared:
            with self.at_entry():
                self._shared[key] = compute()
        return self._shared[key]

    def constant(self, number: float, dtype: DType = INT64) -> Value:
        return Value(self, literal(number, dtype), dtype)

    def value(self, number: Number, dtype: DType = INT64) -> Value:
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def numbers(self, numbers: Sequence[int], dtype: DType = INT64) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(str(self.constant(number, dtype)) for number in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Value:
        return self.numbers(range(lanes), dtype)

    def variable(self, initial: Number, lanes: int | None = None) -> Variable:
        initial = self.value(initial)
        variable = Variable(self, initial.dtype, lanes or initial.lanes)
        variable.set(initial)
        return variable

    def call(self, name: str, *operands: Value, returns: DType, lanes: int = 1) -> Value:
        result = type_name(returns, lanes)
        self.declare(f"{result} @{name}({', '.join(operand.type for operand in operands)})")
        return self.emit(f"call {result} @{name}({', '.join(map(str, operands))})", returns, lanes)

    def invoke(self, function: str | Value, *arguments: Number) -> None:
        """Call a function that returns nothing, by name or by address."""
        self.line(self._call_text("void", function, arguments))

    def result_of(self, function: str | Value, *arguments: Number) -> Value:
        """Call a function that gives an int64."""
        return self.emit(self._call_text("i64", function, arguments), INT64)

    def _call_text(self, result: str, function: str | Value, arguments: Sequence[Number]) -> str:
        values = [self.value(argument) for argument in arguments]
        if isinstance(function, str):
            self.declare(f"{result} @{function}({', '.join(value.type for value in values)})")
            target = f"@{function}"
        else:
            target = self.emit(f"inttoptr {function} to ptr", INT64).name
        return f"call {result} {target}({', '.join(map(str, values))})"

    def address_of(self, function: str, parameters: int) -> Value:
        """The address of a function that gives nothing. In ELF, it must be of the same module."""
        self.declare(f"void @{function}({', '.join(['i64'] * parameters)})")
        return self.emit(f"ptrtoint ptr @{function} to i64", INT64)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str, after: str) -> None:
        self.line(after)
        self._lines.append(f"{label}:")

    def leave(self, result: Number | None = None) -> None:
        """Return from the function."""
        self._enter(self._label(), after=self._return(result))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, done = self._label(), self._label()
        self._enter(inside, after=f"br {condition}, label %{inside}, label %{done}")
        yield
        self._enter(done, after=f"br label %{done}")

    def cases(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """Yields each option in turn, to write what happens when `selector` equals it."""
        labels, done = {option: self._label() for option in options}, self._label()
        table = " ".join(f"{selector.type} {int(n)}, label %{at}" for n, at in labels.items())
        ending = f"switch {selector}, label %{done} [{table}]"
        for option, label in labels.items():
            self._enter(label, after=ending)
            yield option
            ending = f"br label %{done}"
        self._enter(done, after=ending)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Gives a function that leaves it if a condition holds."""
        top, done = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            onward = self._label()
            self._enter(onward, after=f"br {condition}, label %{done}, label %{onward}")

        self._enter(top, after=f"br label %{top}")
        yield leave_if
        self._enter(done, after=f"br label %{top}")

    @contextlib.contextmanager
    def loop(self, stop: Number, start: Number = 0, step: Number = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.get()
            leave_if(index >= stop)
            yield index
            counter.set(self.emit(f"add nsw {index}, {self.value(step).name}", INT64))

    def turns(self, stop: int, step: int) -> Iterator[Value]:
        """Yields the index of a loop. A loop of one iteration is left out, and its index is 0."""
        with (
            contextlib.nullcontext(self.constant(0))
            if stop <= step
            else self.loop(stop, 0, step) as index
        ):
            yield index

    def pause(self) -> None:
        """A short delay, for a spin loop."""
        self.isa.pause(self)
