"""Software GPUs for tests: lavapipe under ORT's plugin, and SwiftShader under headless Chromium.

`.ci/webgpu-setup` installs both. Neither says anything about speed.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxkiln.base.specs import Array
from tests.support.browsers import Site, chromium, serving

BUILDS = ("native", "jsep")


def software_gpu() -> None:
    """Point ORT's WebGPU plugin at lavapipe, in this process and its children."""
    tools = os.environ.get("ONNXKILN_TEST_TOOLS", Path.home() / ".cache" / "onnxkiln-test-tools")
    drivers = list(Path(tools).glob("lavapipe/share/vulkan/icd.d/lvp_icd*.json"))
    assert drivers, "lavapipe is missing: run .ci/webgpu-setup"
    os.environ["VK_ICD_FILENAMES"] = str(drivers[0])
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"


@functools.cache
def plugin_device() -> Any:
    import onnxruntime_ep_webgpu as plugin

    def devices() -> list[Any]:
        return [d for d in onnxruntime.get_ep_devices() if d.ep_name == plugin.get_ep_name()]

    software_gpu()
    if not devices():
        onnxruntime.register_execution_provider_library("tests", plugin.get_library_path())
    return devices()[0]


@dataclass(frozen=True)
class Outcome:
    """What a runtime really did. `on_cpu` holds names, or is None if placement itself failed."""

    on_cpu: list[str] | None
    errors: list[str]
    outputs: dict[str, Array]


def run_on_plugin(model: onnx.ModelProto, inputs: Mapping[str, Array] | None = None) -> Outcome:
    """Place the model with ORT's plugin and, given inputs, run it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([plugin_device()], {})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.disable_fallback()
    on_cpu = [
        node.name
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == "CPUExecutionProvider"
        for node in part.get_nodes()
    ]
    if inputs is None:
        return Outcome(on_cpu, [], {})
    names = [output.name for output in session.get_outputs()]
    return Outcome(on_cpu, [], dict(zip(names, session.run(names, dict(inputs)), strict=True)))


class WebRuntime:
    """One build of onnxruntime-web, driven through webgpu_runner.js."""

    def __init__(self, page: Any, site: Site, build: str) -> None:
        self._page, self._site = page, site
        page.goto(f"{site.address}/blank.html")
        page.evaluate(
            "async b => { window.run = await (await import('/webgpu_runner.js')).openRuntime(b) }",
            build,
        )

    def run(self, model: onnx.ModelProto, inputs: Mapping[str, Array] | None = None) -> Outcome:
        """Place the model and, given inputs, run it."""
        tensors = inputs and {
            name: {"type": array.dtype.name, "dims": array.shape, "data": array.ravel().tolist()}
            for name, array in inputs.items()
        }
        self._site.files["/model.onnx"] = model.SerializeToString()
        result = self._page.evaluate("inputs => run('/model.onnx', inputs)", tensors)
        outputs = {
            name: np.array(tensor["data"]).astype(tensor["type"]).reshape(tensor["dims"])
            for name, tensor in result["outputs"].items()
        }
        on_cpu = None if result["onCpu"] is None else [node["name"] for node in result["onCpu"]]
        return Outcome(on_cpu, result["errors"], outputs)


@contextmanager
def web_runtime(build: str) -> Iterator[WebRuntime]:
    with (
        serving({"/": Path(__file__).parent}) as site,
        chromium("--enable-unsafe-webgpu") as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(500_000)
        yield WebRuntime(page, site, build)
