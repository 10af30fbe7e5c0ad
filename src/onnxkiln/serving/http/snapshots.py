"""Private copies of .kiln files.

A .kiln file is mapped where it lies, so copying another over it would crash the server. The server
therefore loads a copy of its own, which its workers share and the last of them removes.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from onnxkiln.base.errors import ModelError
from onnxkiln.base.system import hold, unless_held
from onnxkiln.serving.http.layout import ModelFile, is_local_kiln


@contextmanager
def stable_source(file: ModelFile, folder: Path) -> Iterator[str]:
    """Give what to load, which stays as it is for the block."""
    if not is_local_kiln(file):
        yield file.source
        return
    copy = folder / f"{xxhash.xxh3_128_hexdigest(ascii(file).encode())}.kiln"
    lock = FileLock(copy.with_suffix(".lock"))
    with lock:
        if not copy.exists():
            draft = copy.with_suffix(".draft")
            try:
                shutil.copyfile(file.source, draft)
                draft.replace(copy)
            finally:
                draft.unlink(missing_ok=True)
        descriptor = hold(copy)
    try:
        yield str(copy)
    except ModelError as error:
        raise ModelError(str(error).replace(str(copy), file.source)) from None
    finally:
        os.close(descriptor)
        with suppress(OSError), lock, unless_held(copy):
            copy.unlink()
