"""Prepares a model in a child process, within limits of time and memory.

If a target refuses the model or fails, the next target gets a new child.
"""

import dataclasses
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from onnxkiln.base import system
from onnxkiln.base.child.parent import Child, Died
from onnxkiln.base.errors import (
    CheckError,
    DeviceError,
    InputError,
    KilnError,
    ModelError,
    UnsupportedError,
)
from onnxkiln.base.notices import inform
from onnxkiln.base.options import Options, encode_options, size_from_environment
from onnxkiln.base.runner import Watch
from onnxkiln.store.release import code_digest
from onnxkiln.targets.manifest import Manifest, decode_manifest
from onnxkiln.targets.target import facts_here

LONGEST_STALL = 60.0  # Seconds without using the CPU, after which the child counts as hung.
DEFAULT_TIMEOUT = 3600.0  # TensorRT can take most of an hour.


class Fault(KilnError):
    """The target crashed, or raised an unexpected exception. Another target may do better."""


class Unreadable(ModelError):
    """The source itself is at fault, so no other target will do better."""


class Unchecked(CheckError):
    """The check had no inputs to compare on, and ONNX Runtime seems able to run the model."""


def prepare_with_fallback(
    targets: Sequence[str], source: Path, label: str, options: Options, folder: Path, watch: Watch
) -> Manifest:
    """Fill the new `folder` for the first target that takes the model and passes the check.

    `label` is the name of the source in error messages.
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
    elif not isinstance(refusal, UnsupportedError):  # A missing operator needs no warning.
        warnings = (f"falling back to the {manifest.report.target} target: {refusal}", *warnings)
    report = dataclasses.replace(
        manifest.report, check=check, fallback=str(refusal), warnings=warnings
    )
    return manifest._replace(report=report)


def _prepare_in_child(
    target: str, source: Path, label: str, options: Options, folder: Path, watch: Watch
) -> Manifest:
    """Raises what the child raised. If `watch` raises, the child is killed."""
    limits, path = _Limits(label), system.utf8_path(source)
    arguments = code_digest(), target, path, system.utf8_path(folder), encode_options(options)
    watch(0.0)
    # The log is outside the cache entry, which Windows would not rename while a file is open.
    with Child("onnxkiln.preparation.child", log_in=folder.parent.parent, utf8=True) as child:

        def supervise(share: float) -> None:
            watch(share)
            limits.enforce(child.pid)

        try:
            manifest = child.call(*arguments, watch=supervise)
        except Died as end:
            kind = Fault if end.is_crash else KilnError
            raise kind(f"the process that prepared {label} for the {target} target {end}") from None
        except KilnError as error:
            # ONNX Runtime only logs why a provider fails.
            logged = child.last_output() if isinstance(error, DeviceError) else ""
            error.args = (f"{error}{logged}".replace(path, label),)
            raise
        if logged := child.last_output():
            inform(f"while preparing {label}, a library wrote:{logged}")
    return decode_manifest(manifest)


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
