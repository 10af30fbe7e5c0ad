"""Real servers on loopback, and Ray inside a network that has nothing else."""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

T = TypeVar("T")

ONNXKILN = [sys.executable, "-c", "from onnxkiln.cli.app import main; main()"]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def ask(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        """GET, or POST if there is a body. Returns the status, and the JSON or else the bytes."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("GET" if body is None else "POST", path, data, dict(headers or {}))
            response = connection.getresponse()
            content = response.read()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(content) if is_json else content


@contextmanager
def serving(source: object, *flags: object) -> Iterator[Server]:
    """Run `onnxkiln serve` on a free port."""
    with listening([*ONNXKILN, "serve", source, "--port", 0, *flags]) as server:
        yield server


@contextmanager
def listening(command: Sequence[object], **options: Any) -> Iterator[Server]:
    """Run a server that says on standard error where it listens."""
    with TemporaryDirectory() as folder, Path(folder, "log").open("wb") as file:
        log = Path(file.name)
        process = subprocess.Popen(list(map(str, command)), stderr=file, **options)

        def port() -> int | None:
            assert process.poll() is None, log.read_text()
            found = re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())
            return int(found[1]) if found else None

        try:
            yield Server(process, eventually(port), log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log.read_text(), file=sys.stderr)


def eventually(look: Callable[[], T | None], seconds: float = 240) -> T:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def offline(command: Sequence[object]) -> list[str]:
    """The command, in a network namespace of its own that has only loopback."""
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    return [*isolate, 'ip link set lo up && exec "$@"', "sh", *map(str, command)]
