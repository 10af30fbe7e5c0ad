"""`onnxruntime.IOBinding` and OrtValues for a stand-in session.

Python cannot read what is bound to ONNX Runtime's own binding. So a stand-in's binding gets the
methods below, which keep NumPy arrays. If the program binds anything else, such as a GPU's memory,
the binding turns into a plain IOBinding of ONNX Runtime's own session.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.ort import runtime
from onnxkiln.base.specs import Array
from onnxkiln.compat.errors import OnlyOnnxRuntimeCan, WrongArgument
from onnxkiln.runtime.session import executor_of

# By ONNX's number for the element type.
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}

# Takes the outputs' names, the inputs, and buffers for outputs.
Run = Callable[[list[str], dict[str, Any], dict[str, Array]], list[Any]]


class _Bound(NamedTuple):
    array: Any  # None for an output that a run allocates.
    method: str  # The call that bound it. Its arguments also keep the memory alive.
    arguments: tuple[Any, ...]


class _Binding:
    """The methods that take the place of IOBinding's own."""

    _stand_in: Any

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, _Bound] = {}
        self._outputs: dict[str, _Bound] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind(lambda: _numeric(arr_on_cpu), "bind_cpu_input", name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        place = device_type, device_id, element_type, shape, buffer_ptr
        self._bind(lambda: _view(*place), "bind_input", name, *place)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind(lambda: as_array(ortvalue), "bind_ortvalue_input", name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: Any = None,
    ) -> None:
        place = device_type, device_id, element_type, shape, buffer_ptr
        is_free = buffer_ptr is None and device_type == "cpu"
        self._bind(lambda: None if is_free else _view(*place), "bind_output", name, *place)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind(lambda: as_array(ortvalue), "bind_ortvalue_output", name, ortvalue)

    def get_outputs(self) -> list[Any]:
        return [
            bound.arguments[1] if bound.method == "bind_ortvalue_output" else self._ort_value(name)
            for name, bound in self._outputs.items()
        ]

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = runtime().capi._pybind_state.OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._ortvalue)
        return vector

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(self._result(name)) for name in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def __getattr__(self, name: str) -> Any:
        if name != "_iobinding":
            raise AttributeError(f"'IOBinding' object has no attribute {name!r}")
        return handed_over(self)._iobinding

    def _bind(self, array: Callable[[], Any], method: str, name: str, *arguments: Any) -> None:
        is_input = method.endswith("input")
        try:
            if is_input and name not in executor_of(self._stand_in._session).signature.inputs:
                raise OnlyOnnxRuntimeCan  # It raises its own error now, and not at the run.
            bound = _Bound(array(), method, (name, *arguments))
        except OnlyOnnxRuntimeCan:
            getattr(handed_over(self), method)(name, *arguments)
            return
        (self._inputs if is_input else self._outputs)[name] = bound
        self._results.pop(name, None)

    def _result(self, name: str) -> Any:
        result = self._results.get(name, self._outputs[name].array)
        if result is None:
            raise InputError(f'output "{name}" has no value before the first run')
        return result

    def _ort_value(self, name: str) -> Any:
        if (buffer := self._outputs[name].array) is not None:
            return runtime().OrtValue.ortvalue_from_numpy(buffer)
        return as_ort_value(self._result(name))


@functools.cache
def accept_stand_ins(stand_in_of: Callable[[object], object | None]) -> None:
    """Let `onnxruntime.IOBinding(session)` take our sessions. For others it stays as it was."""
    plain = runtime().IOBinding
    ours = type("IOBinding", (_Binding, plain), {})

    def new(kind: type, session: object = None, *_: object, **__: object) -> Any:
        stand_in = stand_in_of(session) if kind is plain else None
        if stand_in is None:
            return object.__new__(kind)
        binding: Any = object.__new__(ours)
        binding._stand_in = stand_in
        return binding

    plain.__new__ = staticmethod(new)


def run_bound(binding: Any, stand_in: object, run: Run) -> None:
    """Run on what is bound. The binding keeps the outputs that have no buffer."""
    if not isinstance(binding, _Binding):
        raise OnlyOnnxRuntimeCan
    if binding._stand_in is not stand_in:
        raise WrongArgument("an IOBinding must be used with the session that created it")
    names = list(binding._outputs)
    if not names:
        raise WrongArgument("no output is bound. Call bind_output first")
    feed = {name: bound.array for name, bound in binding._inputs.items()}
    buffers = {
        name: each.array for name, each in binding._outputs.items() if each.array is not None
    }
    # A program may bind a state's output over its input. Our kernels need them apart.
    direct = {name: buffer for name, buffer in buffers.items() if not _overlaps(buffer, feed)}
    results = dict(zip(names, map(_numeric, run(names, feed, direct)), strict=True))
    for name in buffers.keys() - direct.keys():
        buffer, result = buffers[name], results[name]
        if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
            raise InputError(
                f'the buffer for output "{name}" is {buffer.dtype} {buffer.shape}, '
                f"but these inputs make it {result.dtype} {result.shape}"
            )
        buffer[...] = result
    binding._results = results | buffers


def handed_over(binding: Any) -> Any:
    """Turn a binding into a plain one of ONNX Runtime's own session, with the same things bound."""
    if isinstance(binding, _Binding):
        session = binding._stand_in._engines.original()
        calls = [*binding._inputs.values(), *binding._outputs.values()]
        binding.__class__ = runtime().IOBinding
        type(binding).__init__(binding, session)
        for bound in calls:
            getattr(binding, bound.method)(*bound.arguments)
    return binding


def as_array(value: Any) -> Array:
    """The memory of an OrtValue as an array, which is valid while the value lives."""
    if not (value.has_value() and value.is_tensor()):
        raise OnlyOnnxRuntimeCan
    return _view(value.device_name(), 0, value.element_type(), value.shape(), value.data_ptr())


def as_ort_value(array: Any) -> Any:
    """A copy that owns its memory. An OrtValue that only wraps an array may outlive it."""
    shape, dtype = _numeric(array).shape, array.dtype
    value = runtime().OrtValue.ortvalue_from_shape_and_type(shape, dtype.type)
    as_array(value)[...] = array
    return value


def _numeric(array: Any) -> Array:
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "biuf"):
        raise OnlyOnnxRuntimeCan
    return array


def _view(device: str, _: int, element_type: Any, shape: Any, address: int | None) -> Array:
    kind = _DTYPES.get(element_type) if isinstance(element_type, int) else element_type
    if device != "cpu" or kind is None or shape is None or min(shape, default=0) < 0:
        raise OnlyOnnxRuntimeCan
    empty = _numeric(np.empty(0, kind))
    size = math.prod(shape) * empty.itemsize
    if size == 0:
        return empty.reshape(shape)
    if not address:
        raise OnlyOnnxRuntimeCan
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, empty.dtype).reshape(shape)


def _overlaps(buffer: Array, inputs: Mapping[str, Array]) -> bool:
    return any(np.may_share_memory(buffer, array) for array in inputs.values())
