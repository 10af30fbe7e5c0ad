"""Tells the user what happened: warnings, and lines for the `onnxkiln` logger."""

import functools
import sys
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

_warned: set[Hashable] = set()


def warn(message: str, *, once_for: Hashable = None) -> None:
    """Issue a RuntimeWarning at the user's own line, and log it.

    With `once_for`, this process gives the message only once for that subject.
    """
    if once_for is not None:
        if (once_for, message) in _warned:
            return
        _warned.add((once_for, message))
    _logger().warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=calling_line()[2])


def inform(message: str) -> None:
    # A program that never imported logging has no handler, and need not pay for the import.
    if "logging" in sys.modules:
        _logger().info(message)


def calling_line() -> tuple[str, int, int]:
    """Give the file, line and stack level of the nearest caller outside this package."""
    package = str(Path(__file__).parents[1] / "_")[:-1]  # With its closing separator.
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return frame.f_code.co_filename, frame.f_lineno, level


@functools.cache
def _logger() -> "logging.Logger":
    import logging

    logger = logging.getLogger("onnxkiln")
    logger.addHandler(logging.NullHandler())  # Or a warning would be printed twice.
    return logger
