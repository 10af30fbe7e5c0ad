"""What a target is: a module that states its facts, prepares a model and opens the result.

`facts`, `fits` and `open_runner` are on the path of a warm start, so a target imports what only
`prepare` needs inside that function.
"""

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

if TYPE_CHECKING:
    from onnxkiln.base.options import Options
    from onnxkiln.base.runner import Runner
    from onnxkiln.store.files import Files
    from onnxkiln.targets.job import Built, Job

Json = Mapping[str, Any]


class Capabilities(NamedTuple):
    lockstep: bool  # `run_many` takes its requests together, so a batch need not be stacked.
    threads_per_run: bool  # Otherwise the number of threads is fixed when the model is opened.
    machine_code: bool  # What it builds for a named CPU runs on no lesser one.
    providers: bool  # It takes ONNX Runtime's providers.


class Target(Protocol):
    """Any of these may raise DeviceError. Loading then asks `requires_device` what to do."""

    CAPABILITIES: Capabilities

    def facts(self, options: "Options") -> Json:
        """Describe what the result is tied to besides the model and the options.

        That is the CPU's features or the provider's device, and the versions of libraries.
        """

    def fits(self, stored: Json, here: Json) -> bool:
        """Say whether what was prepared under the facts `stored` can run under those `here`."""

    def requires_device(self, options: "Options") -> bool:
        """Say whether a DeviceError is raised, rather than answered by running on the CPU."""

    def prepare(self, job: "Job", folder: Path) -> "Built":
        """Fill the empty folder. This runs in the child process, and the folder moves later."""

    def open_runner(
        self, files: "Files", details: Json, options: "Options", threads: int
    ) -> "Runner":
        """Open what `prepare` wrote, changing none of it. `details` are those that it returned."""


def target_named(name: str) -> Target:
    return cast(Target, importlib.import_module(f"onnxkiln.targets.{name}"))


def takes_providers(name: str) -> bool:
    return name == "auto" or target_named(name).CAPABILITIES.providers


def facts_here(name: str, options: "Options") -> Json:
    """Give a target's facts as they would read after being stored, with lists for tuples."""
    facts: Json = json.loads(json.dumps(target_named(name).facts(options)))
    return facts
