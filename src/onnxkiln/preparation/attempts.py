"""Try targets in turn until one takes the model and does not fail the check."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from onnxkiln.base.errors import CheckError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.notices import inform
from onnxkiln.base.options import Options
from onnxkiln.base.runner import Watch
from onnxkiln.preparation.supervisor import Fault, Unreadable, prepare_in_child
from onnxkiln.targets.manifest import Manifest
from onnxkiln.targets.target import facts_here


def prepare_on_first_able(
    targets: Sequence[str], source: Path, label: str, options: Options, folder: Path, watch: Watch
) -> Manifest:
    """Fill `folder`, which does not exist yet. Errors call the source by `label`."""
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
        return prepare_in_child(name, source, label, options, folder, first)._replace(facts=facts)
    except (UnsupportedError, CheckError, ModelError, Fault) as error:
        if not others or isinstance(error, Unreadable):
            raise
        refusal: KilnError = error
    inform(f"{name} cannot take {label}: {refusal}")
    shutil.rmtree(folder)
    try:
        manifest = prepare_on_first_able(others, source, label, options, folder, rest)
    except (UnsupportedError, CheckError, ModelError, Fault) as error:
        if str(error) == str(refusal):
            raise
        raise type(error)(
            f"{error}\nThe {name} target could not take it either: {refusal}"
        ) from None
    warnings = manifest.report.warnings
    if not isinstance(refusal, UnsupportedError):  # That one is ordinary; the others are faults.
        warnings = (f"falling back to the {manifest.report.target} target: {refusal}", *warnings)
    report = dataclasses.replace(manifest.report, fallback=str(refusal), warnings=warnings)
    return manifest._replace(report=report)
