"""Records the calls that a program makes on ONNX Runtime's SessionOptions and RunOptions.

Those objects do not reveal what their methods were given, such as an initializer that replaces a
weight. Recording starts when both packages are imported, in either order, and changes nothing that
the methods do. The contents of an object that was made earlier are unknown.
"""

from __future__ import annotations

import functools
import weakref

TYPE_CHECKING = False  # Every import of onnxkiln runs this module, so it does without typing.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # A method's name and its arguments.

_calls: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()


def recorded_calls(options: Any) -> list[Call] | None:
    """None for an object that was made before recording began."""
    return _calls.get(options)


def record_calls(onnxruntime: ModuleType) -> None:
    for name in ("SessionOptions", "RunOptions"):
        kind = getattr(onnxruntime, name, None)  # A broken installation lacks them.
        if isinstance(kind, type):
            _record_class(kind)


def _record_class(kind: Any) -> None:
    initialize = kind.__init__

    @functools.wraps(initialize)
    def start_recording(options: Any) -> None:
        initialize(options)
        _calls[options] = []

    kind.__init__ = start_recording
    for name in dir(kind):
        if name.startswith(("add_", "register_", "set_")):
            setattr(kind, name, _recorded(name, getattr(kind, name)))


def _recorded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def record(options: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(options, *arguments, **keywords)
        if options in _calls:
            _calls[options].append((name, arguments, keywords))
        return result

    return record
