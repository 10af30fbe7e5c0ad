"""Errors that are both ours and ONNX Runtime's, so that an `except` for either catches them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onnxkiln.base.errors import Cancelled, DeviceError, InputError, KilnError
from onnxkiln.base.ort import runtime

Kinds = tuple[Any, ...]  # Classes of exceptions.


class MissingInput(InputError):
    """ONNX Runtime raises ValueError for this, and its own classes for other faults."""


class WrongArgument(InputError):
    """An input or output does not fit the model's signature, so no run has started."""


class OnlyOnnxRuntimeCan(Exception):
    """Sends a call to ONNX Runtime's own session. It never reaches the caller."""


def is_from_onnx_runtime(error: Exception) -> bool:
    """ONNX Runtime's errors have no common base, and it also raises three built-in classes."""
    kind = type(error)
    return kind.__module__.startswith("onnxruntime") or kind in (
        ValueError,
        RuntimeError,
        TypeError,
    )


def joined(first: Exception, second: Exception) -> Exception:
    """An error of both classes. It has the message of the first, and the other as a note."""
    error = _new((type(first), type(second)), first.args)
    if str(second) != str(first):
        error.add_note(str(second))
    return error


@contextmanager
def joining(ours: KilnError | type[KilnError]) -> Iterator[None]:
    """Give what ONNX Runtime raises in the block one of our classes too. Its message stays."""
    try:
        yield
    except Exception as error:
        if not is_from_onnx_runtime(error):
            raise
        raise joined(error, ours(*error.args) if isinstance(ours, type) else ours) from None


def with_likely_classes(error: KilnError) -> Exception:
    """The error of a run, with the classes that ONNX Runtime raises for faults of that kind."""
    with suppress(DeviceError):  # A program that has no ONNX Runtime cannot name its classes.
        known = runtime().capi.onnxruntime_pybind11_state
        match error:
            case MissingInput():
                kinds: Kinds = (ValueError,)
            case WrongArgument():
                kinds = (known.InvalidArgument,)
            case Cancelled():
                kinds = (known.Fail,)
                error.args = (f"{error}. Exiting due to terminate flag being set to true.",)
            case _:  # The class depends on which of its kernels finds the fault.
                kinds = (known.InvalidArgument, known.Fail, known.RuntimeException)
        return _new((type(error), *kinds), error.args)
    return error


def _new(kinds: Kinds, args: tuple[Any, ...]) -> Exception:
    return _class_of(kinds)(*args)


@functools.cache
def _class_of(kinds: Kinds) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:  # Workers send their errors by pickle.
        return _new, (kinds, error.args), vars(error)

    fields = {"__module__": kinds[0].__module__, "__reduce__": reduce}
    return type(kinds[0].__name__, kinds, fields)
