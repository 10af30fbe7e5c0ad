"""Starts a runtime in a fresh process, to see how long that takes and what memory it holds."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxkiln.base.child.parent import Child, Died
from onnxkiln.base.errors import KilnError
from onnxkiln.base.specs import Array
from onnxkiln.tools.bench import contenders


@dataclass(frozen=True)
class Memory:
    """In bytes. `private` is what no file backs, and `proportional` (PSS) shares out the rest."""

    private: int
    proportional: int


@dataclass(frozen=True)
class Started:
    """A live process that has given one answer. `seconds` count from the runtime's import."""

    pid: int
    seconds: float


@contextmanager
def started(
    runtime: str, model: str, options: Mapping[str, object], inputs: Mapping[str, Array]
) -> Iterator[Started]:
    with Child(contenders.__name__, log_in=tempfile.gettempdir()) as child:
        try:
            seconds = child.call(runtime, model, dict(options), dict(inputs))
        except Died as end:
            raise KilnError(f"{runtime} failed in a fresh process, which {end}") from None
        yield Started(child.pid, seconds)


def time_start(
    runtime: str, model: str, options: Mapping[str, object], inputs: Mapping[str, Array]
) -> tuple[float, Memory | None]:
    with started(runtime, model, options, inputs) as process:
        return process.seconds, memory_of(process.pid)


def memory_of(pid: int) -> Memory | None:
    """None where the system does not tell. Only Linux does."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    except OSError:
        return None
    sizes = {name: int(kibibytes) * 1024 for name, kibibytes, _ in map(str.split, lines)}
    return Memory(sizes["Anonymous:"], sizes["Pss:"])
