"""The child process: takes one request from the supervisor, and always answers it."""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxkiln.base import errors
from onnxkiln.base.options import decode_options
from onnxkiln.base.system import become_expendable, keep_heap_small
from onnxkiln.store.release import code_digest
from onnxkiln.targets.manifest import encode_manifest


def main() -> None:
    become_expendable()
    keep_heap_small()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends the child.
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the answers.

    def send(message: Mapping[str, Any]) -> None:
        print("", json.dumps(message), sep="\n", file=channel, flush=True)

    request = json.loads(sys.stdin.buffer.readline())
    sample_values = sys.stdin.buffer.read(request["sample_bytes"])
    # On Windows, a read that waits on standard input blocks the loading of libraries such as
    # NumPy's, whose start-up looks at that descriptor. So the wait is on a copy of it.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    try:
        send(_prepare(request, sample_values, lambda share: send({"progress": share})))
    except Exception as error:
        send(_describe(error, request))
    os._exit(0)


def _prepare(
    request: Mapping[str, Any], sample_values: bytes, progress: Callable[[float], None]
) -> dict[str, Any]:
    if request["code"] != code_digest():  # The parent's engine would run another release's kernels.
        raise errors.KilnError("onnxkiln was upgraded while this process ran: restart it")
    from onnxkiln.preparation.build import prepare_and_check
    from onnxkiln.targets.job import Job

    # Compiling makes millions of small objects. At Python's pace, collecting takes a quarter of it.
    gc.freeze()
    gc.set_threshold(20_000)
    job = Job(Path(request["source"]), decode_options(request["options"], sample_values), progress)
    manifest = prepare_and_check(request["target"], job, Path(request["folder"]))
    return {"manifest": encode_manifest(manifest)}


def _describe(error: Exception, request: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(error, errors.KilnError):
        known = {*vars(errors), "Unchecked", "Unreadable"}
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in known)
        return {"error": name, "message": str(error)}
    if isinstance(error, MemoryError):
        return {"error": "ModelError", "message": f"{request['source']} does not fit in memory"}
    if isinstance(error, OSError) and error.errno:
        return {"errno": error.errno, "message": error.strerror}
    where = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
    return {
        "error": "Fault",
        "message": f"an internal error stopped the {request['target']} target from preparing "
        f"{request['source']}: {type(error).__name__}: {error}\n{where}",
    }


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Nothing more is sent, so this returns when the parent has gone.
    os._exit(1)


if __name__ == "__main__":
    main()
