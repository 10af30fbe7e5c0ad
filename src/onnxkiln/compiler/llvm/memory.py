"""Reads and writes through an address, as an array of one element type."""

from __future__ import annotations

from dataclasses import dataclass

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.values import Number, Value, type_name, type_suffix
from onnxkiln.compiler.tensor.expr import BOOL, INT64, UINT8


@dataclass(frozen=True)
class Memory:
    """An index that is a vector gathers or scatters. Lanes outside a `mask` are not touched."""

    address: Value
    dtype: DType = INT64

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    def _pointer(self, index: Number) -> str:
        code = self.address.code
        # WebAssembly can add a constant inside a load or a store, but only if that cannot wrap.
        is_offset = isinstance(index, int) and index > 0 and code.isa.cpu.is_wasm
        index = code.value(index)
        base = code.emit(f"inttoptr {self.address} to ptr", INT64).name
        opcode = "getelementptr inbounds nuw" if is_offset else "getelementptr"
        name = code.emit(f"{opcode} {type_name(self._stored)}, ptr {base}, {index}", INT64).name
        return f"ptr {name}" if index.lanes == 1 else f"<{index.lanes} x ptr> {name}"

    def at(self, index: Number) -> Memory:
        """The same array, from element `index` on."""
        return Memory(self.address + self.address.like(index) * self.dtype.itemsize, self.dtype)

    def __getitem__(self, index: Number) -> Value:
        return self.load(index)

    def __setitem__(self, index: Number, value: Number) -> None:
        self.store(index, self.address.code.value(value, self.dtype))

    def load(self, index: Number, lanes: int = 1, mask: Value | None = None) -> Value:
        code, stored = self.address.code, self._stored
        scattered = isinstance(index, Value) and index.lanes > 1
        pointer, result = self._pointer(index), type_name(stored, lanes)
        if lanes == 1 or (mask is None and not scattered):
            return code.emit(f"load {result}, {pointer}, align 1", stored, lanes).to(self.dtype)
        mask = code.constant(True, BOOL).spread(lanes) if mask is None else mask
        name = self._masked_name("gather" if scattered else "load", lanes, scattered)
        code.declare(f"{result} @{name}({pointer.rpartition(' ')[0]}, i32, {mask.type}, {result})")
        call = f"call {result} @{name}({pointer}, i32 1, {mask}, {result} zeroinitializer)"
        return code.emit(call, stored, lanes).to(self.dtype)

    def load_again(self, index: Number, lanes: int) -> Value:
        """A load that LLVM may not replace by an earlier one, which would take up a register."""
        text = f"load volatile {type_name(self.dtype, lanes)}, {self._pointer(index)}, align 1"
        return self.address.code.emit(text, self.dtype, lanes)

    def load_every(self, index: Value, step: int, lanes: int, mask: Value | None = None) -> Value:
        """Elements that are `step` apart, with one wide load that skips those between them."""
        places, owners, wanted = self._spaced(step, lanes, mask)
        loaded = self.load(index - places[0], len(owners), wanted)
        return loaded.shuffle(loaded, places)

    def store_every(self, index: Value, step: int, value: Value, mask: Value | None = None) -> None:
        places, owners, wanted = self._spaced(step, value.lanes, mask)
        self.store(index - places[0], value.shuffle(value, owners), wanted)

    def _spaced(
        self, step: int, lanes: int, mask: Value | None
    ) -> tuple[list[int], list[int], Value]:
        """Each lane's place in a wide vector, each place's lane, and the wide vector's mask."""
        span = abs(step) * lanes
        places = [(0 if step > 0 else span - 1) + lane * step for lane in range(lanes)]
        owners = [places.index(place) if place in places else lanes for place in range(span)]
        never, always = (self.address.code.constant(on, BOOL).spread(lanes) for on in (False, True))
        return places, owners, (always if mask is None else mask).shuffle(never, owners)

    def store(self, index: Number, value: Value, mask: Value | None = None) -> None:
        assert value.dtype == self.dtype, (value, self.dtype)
        code, value = self.address.code, value.to(self._stored)
        scattered = isinstance(index, Value) and index.lanes > 1
        pointer = self._pointer(index)
        if value.lanes == 1 or (mask is None and not scattered):
            code.line(f"store {value}, {pointer}, align 1")
            return
        mask = code.constant(True, BOOL).spread(value.lanes) if mask is None else mask
        if value.dtype.kind != "f" and code.isa.widens_masked_stores:
            # LLVM merges a truncation into the store. If it can see that the mask has just one
            # lane, it then writes that lane at its full width. This test, which always holds,
            # hides the mask from it.
            mask = mask & (self.address > 0).spread(value.lanes)
        name = self._masked_name("scatter" if scattered else "store", value.lanes, scattered)
        code.declare(f"void @{name}({value.type}, {pointer.rpartition(' ')[0]}, i32, {mask.type})")
        code.line(f"call void @{name}({value}, {pointer}, i32 1, {mask})")

    def _masked_name(self, access: str, lanes: int, scattered: bool) -> str:
        """These are given the alignment as an operand, which LLVM 20 needs and 22 accepts."""
        pointer = f"v{lanes}p0" if scattered else "p0"
        return f"llvm.masked.{access}.{type_suffix(self._stored, lanes)}.{pointer}"

    def prefetch(self, index: Number = 0, level: int = 2) -> None:
        """Start to bring an element into the cache of that level. Any address will do."""
        code = self.address.code
        code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        pointer = self._pointer(index)
        code.line(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 {4 - level}, i32 1)")

    def copy_from(self, source: Memory, count: Value) -> None:
        code = self.address.code
        code.declare("void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        operands = f"{self._pointer(0)}, {source._pointer(0)}, {count * self.dtype.itemsize}"
        code.line(f"call void @llvm.memcpy.p0.p0.i64({operands}, i1 false)")

    def clear(self, count: Value) -> None:
        """Set the first `count` elements to zero."""
        code = self.address.code
        code.declare("void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        operands = f"{self._pointer(0)}, i8 0, {count * self.dtype.itemsize}"
        code.line(f"call void @llvm.memset.p0.i64({operands}, i1 false)")


class SharedMemory(Memory):
    """int64 words that several threads use. All accesses are atomic."""

    def __getitem__(self, index: Number) -> Value:
        text = f"load atomic i64, {self._pointer(index)} seq_cst, align 8"
        return self.address.code.emit(text, INT64)

    def __setitem__(self, index: Number, value: Number) -> None:
        """A store with release ordering."""
        code = self.address.code
        code.line(f"store atomic {code.value(value)}, {self._pointer(index)} release, align 8")

    def _modify(self, operation: str, index: Number, value: Number) -> Value:
        code = self.address.code
        text = f"atomicrmw {operation} {self._pointer(index)}, {code.value(value)} seq_cst"
        return code.emit(text, INT64)

    def exchange(self, index: Number, value: Number) -> Value:
        return self._modify("xchg", index, value)

    def add(self, index: Number, value: Number) -> Value:
        return self._modify("add", index, value)

    def replace(self, index: Number, old: Number, new: Number) -> Value:
        """Compare and swap: write `new` if the word holds `old`, and say whether it did."""
        code = self.address.code
        operands = f"{self._pointer(index)}, {code.value(old)}, {code.value(new)}"
        pair = code.emit(f"cmpxchg {operands} seq_cst seq_cst", INT64)
        return code.emit(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)
