"""Acts on a module once the program imports it, without importing it ourselves."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every import of onnxkiln runs this module, so it does without typing.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back with a module: at once if it is imported, and otherwise as soon as it is."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                # A frozen program may have one loader for all its modules.
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback(module)

            loader.exec_module = execute_and_call_back
        return spec
