"""Software GPUs for tests: lavapipe under ORT's plugin, and SwiftShader under headless Chromium.

`.ci/webgpu-setup` installs both. Neither says anything about speed.
"""

import functools
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxkiln.base.specs import Array

EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
BUILDS = ("native", "jsep")
CHROMIUM_FLAGS = [
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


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


class _Handler(SimpleHTTPRequestHandler):
    """Serves the example's folder, and at /model.onnx the model under test."""

    model = b""

    def do_GET(self) -> None:
        if self.path != "/model.onnx":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.model)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(self.model)
        return None

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def chromium_page() -> Iterator[tuple[Any, str]]:
    """Yield a Playwright page, and the address at which the example's folder is served."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "chromium is missing: run .ci/webgpu-setup"
    # The browser brings its own software adapter.
    environment = {name: value for name, value in os.environ.items() if name != "VK_ICD_FILENAMES"}
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=EXAMPLE))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=executable, args=CHROMIUM_FLAGS, env=environment
            )
            page = browser.new_page()
            page.set_default_timeout(500_000)
            yield page, f"http://127.0.0.1:{server.server_port}"
            browser.close()
    finally:
        server.shutdown()
        server.server_close()


class WebRuntime:
    """One build of onnxruntime-web, driven through the example's own runner.js."""

    def __init__(self, page: Any, address: str, build: str) -> None:
        self._page = page
        page.goto(f"{address}/package.json")
        page.evaluate(
            "async b => { window.run = await (await import('/runner.js')).openRuntime(b) }", build
        )

    def run(self, model: onnx.ModelProto, inputs: Mapping[str, Array] | None = None) -> Outcome:
        """Place the model and, given inputs, run it."""
        tensors = inputs and {
            name: {"type": array.dtype.name, "dims": array.shape, "data": array.ravel().tolist()}
            for name, array in inputs.items()
        }
        _Handler.model = model.SerializeToString()
        result = self._page.evaluate("inputs => run('/model.onnx', inputs)", tensors)
        outputs = {
            name: np.array(tensor["data"]).astype(tensor["type"]).reshape(tensor["dims"])
            for name, tensor in result["outputs"].items()
        }
        on_cpu = None if result["onCpu"] is None else [node["name"] for node in result["onCpu"]]
        return Outcome(on_cpu, result["errors"], outputs)


@contextmanager
def web_runtime(build: str) -> Iterator[WebRuntime]:
    with chromium_page() as (page, address):
        yield WebRuntime(page, address, build)
