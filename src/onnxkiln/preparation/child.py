"""The child process that prepares a model for one target, and checks the result."""

import gc
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.base import errors
from onnxkiln.base.child.protocol import send_progress, serve
from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.options import decode_options
from onnxkiln.base.system import become_expendable, keep_heap_small
from onnxkiln.preparation.supervisor import Fault
from onnxkiln.store.release import code_digest
from onnxkiln.targets.manifest import encode_manifest


def _prepare(
    code: str, target: str, source: str, folder: str, options: tuple[Mapping[str, Any], bytes]
) -> dict[str, Any]:
    """Return the manifest. `code` is the digest of the parent's copy of this package."""
    if code != code_digest():  # The parent's engine would run another release's kernels.
        raise KilnError("onnxkiln was upgraded while this process ran: restart it")
    try:
        from onnxkiln.preparation.build import prepare_and_check
        from onnxkiln.targets.job import Job

        # Compiling makes millions of small objects. By default, collecting takes 25% of its time.
        gc.freeze()
        gc.set_threshold(20_000)
        job = Job(Path(source), decode_options(*options), send_progress)
        return encode_manifest(prepare_and_check(target, job, Path(folder)))
    except Exception as error:
        raise _for_parent(error, target, source) from None


def _for_parent(error: Exception, target: str, source: str) -> Exception:
    """The error, in a class that the parent can unpickle without importing the compiler."""
    if isinstance(error, KilnError):
        homes = errors.__name__, Fault.__module__
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ in homes)
        return kind(str(error))  # type: ignore[no-any-return]
    if isinstance(error, MemoryError):
        return ModelError(f"{source} does not fit in memory")
    if isinstance(error, OSError) and error.errno:
        return error
    where = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
    return Fault(
        f"an internal error stopped the {target} target from preparing {source}: "
        f"{type(error).__name__}: {error}\n{where}"
    )


if __name__ == "__main__":
    become_expendable()
    keep_heap_small()
    serve(_prepare)
