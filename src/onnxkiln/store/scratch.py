"""A temporary folder that goes when its owner is collected, or at exit."""

import os
import weakref
from pathlib import Path


class Scratch:
    """Unlike TemporaryDirectory, a forked child that exits leaves its parent's folder alone."""

    def __init__(self) -> None:
        import shutil
        import tempfile

        path, owner = tempfile.mkdtemp(prefix="onnxkiln-"), os.getpid()

        def remove() -> None:
            if os.getpid() == owner:
                shutil.rmtree(path, ignore_errors=True)

        self.path = Path(path)
        weakref.finalize(self, remove)
