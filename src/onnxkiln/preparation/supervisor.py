"""Run one preparation in a child process, and account for every way that it can end.

The child is a fresh interpreter that imports only this package. So it works from any thread or
daemon and needs no `__main__` guard, and what it imports, allocates or corrupts ends with it.
The request goes to its standard input, and it answers with lines of JSON.
"""

import dataclasses
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from onnxkiln.base import errors, system
from onnxkiln.base.errors import CheckError, InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.notices import inform
from onnxkiln.base.options import Options, encode_options, size_from_environment
from onnxkiln.base.runner import Watch
from onnxkiln.preparation.interpreter import start_module
from onnxkiln.store.release import code_digest
from onnxkiln.targets.manifest import Manifest, decode_manifest
from onnxkiln.targets.target import facts_here

TICK = 0.05  # Seconds between two polls of the child.
LONGEST_STALL = 60.0  # Seconds without using the CPU, after which the child counts as hung.
DEFAULT_TIMEOUT = 3600.0  # TensorRT can take most of an hour.

_QUOTED_LINES = 8
_CRASHES = {"SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP"}


class Fault(KilnError):
    """The target crashed, or raised what it should not. Another target may do better."""


class Unreadable(ModelError):
    """The source itself is at fault, so no other target will do better."""


class Unchecked(CheckError):
    """The target's code was compared on nothing, and ONNX Runtime seems able to run the model."""


def prepare_with_fallback(
    targets: Sequence[str], source: Path, label: str, options: Options, folder: Path, watch: Watch
) -> Manifest:
    """Fill the new `folder` for the first target that takes the model and passes the check.

    Errors call the source by `label`.
    """
    name, *others = targets
    reached = 0.0

    def first(share: float) -> None:
        nonlocal reached
        reached = share
        watch(share)

    def rest(share: float) -> None:
        watch(reached + (1 - reached) * share)

    folder.mkdir()
    try:
        facts = facts_here(name, options)  # First, since a missing device shows here at no cost.
        return _prepare_in_child(name, source, label, options, folder, first)._replace(facts=facts)
    except (UnsupportedError, CheckError, ModelError, Fault) as error:
        if not others or isinstance(error, Unreadable):
            raise
        refusal: KilnError = error
    inform(f"{name} cannot take {label}: {refusal}")
    shutil.rmtree(folder)
    try:
        manifest = prepare_with_fallback(others, source, label, options, folder, rest)
    except (UnsupportedError, CheckError, ModelError, Fault) as error:
        if isinstance(refusal, Unchecked):  # Nothing else runs the model after all.
            shutil.rmtree(folder)
            named = dataclasses.replace(options, target=name)
            return prepare_with_fallback([name], source, label, named, folder, lambda _: rest(1.0))
        if str(error) == str(refusal):
            raise
        raise type(error)(
            f"{error}\nThe {name} target could not take it either: {refusal}"
        ) from None
    warnings, check = manifest.report.warnings, manifest.report.check
    if isinstance(refusal, Unchecked) and check.status == "not checked":
        check = dataclasses.replace(check, reason=str(refusal))  # That status has its own warning.
    elif not isinstance(refusal, UnsupportedError):  # Lacking an operator is no cause for one.
        warnings = (f"falling back to the {manifest.report.target} target: {refusal}", *warnings)
    report = dataclasses.replace(
        manifest.report, check=check, fallback=str(refusal), warnings=warnings
    )
    return manifest._replace(report=report)


def _prepare_in_child(
    target: str, source: Path, label: str, options: Options, folder: Path, watch: Watch
) -> Manifest:
    """Raises what the child raised. Whatever `watch` raises ends the child."""
    fields, sample_values = encode_options(options)
    request = {
        "code": code_digest(),
        "target": target,
        "source": system.utf8_path(source),
        "folder": system.utf8_path(folder),
        "options": fields,
        "sample_bytes": len(sample_values),
    }
    limits, done = _Limits(label), 0.0
    watch(done)
    with (
        # Outside the cache's entry, which Windows would not rename while the log is open.
        tempfile.TemporaryFile(dir=folder.parent.parent) as log,
        _child(json.dumps(request).encode() + b"\n" + sample_values, log) as (child, messages),
    ):
        while True:
            try:
                message = messages.get(timeout=TICK)
            except queue.Empty:
                message = {}
            match message:
                case {"progress": share}:
                    done = max(done, share)
                case {"manifest": manifest}:
                    if said := _quoted(_lines_of(log)[-_QUOTED_LINES:]):
                        inform(f"while preparing {label}, a library wrote:{said}")
                    return decode_manifest(manifest)
                case {"error": kind, "message": text}:
                    if kind == "DeviceError":  # ONNX Runtime only logs why a provider fails.
                        text += _quoted(_lines_of(log)[-_QUOTED_LINES:])
                    raise _error_class(kind)(text.replace(system.utf8_path(source), label))
                case {"errno": number, "message": text}:
                    raise OSError(number, text)
                case {"ended": status}:
                    raise _exit_error(status, target, label, log)
            watch(done)
            limits.enforce(child.pid)


@contextmanager
def _child(
    request: bytes, log: IO[bytes]
) -> Iterator[tuple["subprocess.Popen[bytes]", "queue.SimpleQueue[Any]"]]:
    pipe = subprocess.PIPE
    child = start_module("onnxkiln.preparation.child", stdin=pipe, stdout=pipe, stderr=log)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    reader = threading.Thread(target=_exchange, args=(child, request, messages), daemon=True)
    try:
        reader.start()
        yield child, messages
    finally:
        child.kill()
        child.wait()
        if reader.is_alive():
            reader.join(timeout=5)  # A process that the child started may still hold the pipe.


def _exchange(
    child: "subprocess.Popen[bytes]", request: bytes, messages: "queue.SimpleQueue[Any]"
) -> None:
    """Send the request and queue the replies. The child exits when its input is closed."""
    assert child.stdin is not None and child.stdout is not None
    with suppress(OSError), child.stdout, child.stdin:
        child.stdin.write(request)
        child.stdin.flush()
        for line in child.stdout:
            with suppress(ValueError):  # Something printed before the child took the channel.
                messages.put(json.loads(line))
        child.wait()
    messages.put({"ended": child.wait()})


class _Limits:
    """Notices a child that hangs, or that takes too much time or memory."""

    def __init__(self, label: str) -> None:
        self._label = label
        text = os.environ.get("ONNXKILN_PREPARE_TIMEOUT")
        try:
            self._timeout = float(text or DEFAULT_TIMEOUT)
        except ValueError:
            raise InputError(f'ONNXKILN_PREPARE_TIMEOUT must be seconds, not "{text}"') from None
        total = system.total_memory()
        self._memory = size_from_environment("ONNXKILN_PREPARE_MEMORY") or (
            total and total * 9 // 10
        )
        self._looked = time.monotonic()
        self._elapsed = self._stalled = 0.0
        self._usage: system.Usage | None = None

    def enforce(self, pid: int) -> None:
        now = time.monotonic()
        # If this process was suspended too, that is not the child's fault.
        step, self._looked = min(now - self._looked, 1.0), now
        self._elapsed += step
        if usage := system.usage_of(pid):
            self._stalled = self._stalled + step if usage == self._usage else 0.0
            self._usage = usage
            if self._memory and usage.private_bytes > self._memory:
                raise Unreadable(
                    f"preparing {self._label} needs more than {self._memory >> 20} MiB of memory. "
                    "ONNXKILN_PREPARE_MEMORY sets that limit."
                )
        if self._stalled > LONGEST_STALL:
            raise KilnError(
                f"the process that prepared {self._label} hung: it did nothing for "
                f"{LONGEST_STALL:g} s, and was ended"
            )
        if self._elapsed > self._timeout:
            raise KilnError(
                f"preparing {self._label} timed out after {self._timeout:g} s, and may have hung. "
                "ONNXKILN_PREPARE_TIMEOUT sets that limit."
            )


def _error_class(name: str) -> type[KilnError]:
    own = {"Fault": Fault, "Unchecked": Unchecked, "Unreadable": Unreadable}
    return own.get(name) or getattr(errors, name, KilnError)


def _exit_error(status: int, target: str, label: str, log: IO[bytes]) -> KilnError:
    lines = _lines_of(log)
    # A dump of the stack starts with the innermost call, and anything else ends with the cause.
    fatal = next((at for at, line in enumerate(lines) if line.startswith("Fatal")), None)
    relevant = lines[-_QUOTED_LINES:] if fatal is None else lines[max(fatal - 3, 0) : fatal + 12]
    said = _quoted(relevant)
    process = f"the process that prepared {label} for the {target} target"
    try:
        cause = signal.Signals(-status).name
    except ValueError:
        return KilnError(f"{process} crashed, with exit status {status}{said}")
    if cause in _CRASHES:
        return Fault(f"{process} crashed with signal {cause}{said}")
    hint = ", perhaps because memory ran out" if cause == "SIGKILL" else ""
    return KilnError(f"{process} was killed by signal {cause}{hint}{said}")


def _lines_of(log: IO[bytes]) -> list[str]:
    """ONNX Runtime colours its lines, and on Windows writes them in UTF-16."""
    log.seek(0)
    text = re.sub(r"\x1b\[[\d;]*m", "", log.read().replace(b"\0", b"").decode(errors="replace"))
    return [line for line in text.splitlines() if line.strip()]


def _quoted(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line[:1000]}" for line in lines)
