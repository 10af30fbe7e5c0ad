"""Headless browsers and Node, and a server on the loopback address for them to read from.

`.ci/web-setup` installs the browsers and the packages.
"""

import json
import mimetypes
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tests.support.wine import TOOLS

PACKAGES = TOOLS / "web" / "node_modules"
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Firefox reaches the loopback address directly. All else goes to our server, which refuses it.
_FIREFOX_SETTINGS = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "app.normandy.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
}
_TYPES = {".mjs": "text/javascript", ".js": "text/javascript", ".wasm": "application/wasm"}


class Site(ThreadingHTTPServer):
    """Serves `files` by their paths, then the folders, and the packages at /node_modules/."""

    def __init__(self, folders: Mapping[str, Path], isolated: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.folders, self.isolated = {"/node_modules/": PACKAGES, **folders}, isolated
        self.files: dict[str, bytes | None] = {"/blank.html": b"<!doctype html>"}  # None is a 404.
        self.requested: list[str] = []
        self.posted = queue.SimpleQueue[Any]()

    def content(self, path: str) -> bytes | None:
        if path in self.files:
            return self.files[path]
        for prefix, folder in self.folders.items():
            if path.startswith(prefix) and (file := folder / path.removeprefix(prefix)).is_file():
                return file.read_bytes()
        return None


class _Handler(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        self.server.requested.append(path)
        if not self.path.startswith("/") or (content := self.server.content(path)) is None:
            self.send_error(404)
            return
        self.send_response(200)
        kind = _TYPES.get(Path(path).suffix) or mimetypes.guess_type(path)[0]
        self.send_header("Content-Type", kind or "application/octet-stream")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Access-Control-Allow-Origin", "*")
        if self.server.isolated:
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.end_headers()
        with suppress(ConnectionError):  # A download may be cancelled.
            self.wfile.write(content)

    def do_POST(self) -> None:
        if self.path != "/result":
            self.send_error(404)
            return
        self.server.posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folders: Mapping[str, Path], *, isolated: bool = False) -> Iterator[Site]:
    """`folders` are by the prefix of their paths, such as "/"."""
    with Site(folders, isolated) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


def _program(name: str) -> str:
    found = shutil.which(name)
    assert found and PACKAGES.exists(), "run .ci/web-setup first"
    return found


@contextmanager
def chromium(*flags: str) -> Iterator[Any]:
    """Yield Playwright's browser."""
    from playwright.sync_api import sync_playwright

    # The browser brings its own software GPU.
    environment = {name: value for name, value in os.environ.items() if name != "VK_ICD_FILENAMES"}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=_program("chromium"), args=[*CHROMIUM_FLAGS, *flags], env=environment
        )
        yield browser
        browser.close()


def in_firefox(site: Site, path: str) -> Any:
    """Open a page, and give the JSON that it posts to /result."""
    ports = {f"network.proxy.{kind}_port": site.server_port for kind in ("http", "ssl")}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        settings = (_FIREFOX_SETTINGS | ports).items()
        lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in settings]
        Path(profile, "user.js").write_text("".join(lines))
        command = [_program("firefox-esr"), "--headless", "--no-remote", "--profile", profile]
        with subprocess.Popen(
            [*command, site.address + path],
            env=os.environ | {"HOME": profile, "MOZ_CRASHREPORTER_DISABLE": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as firefox:
            try:
                return site.posted.get(timeout=500)
            finally:
                os.killpg(firefox.pid, signal.SIGKILL)


def node(*arguments: object, cwd: Path) -> str:
    """What Node prints. It must end by itself, and well."""
    command = [_program("node"), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, check=False, timeout=500
    )
    assert done.returncode == 0 and "lost a thread" not in done.stderr, done.stdout + done.stderr
    return done.stdout
