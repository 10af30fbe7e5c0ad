"""An image whose code can run: what all the runs of one model share."""

import functools
import json
import struct
import weakref
from typing import Any

import numpy as np

from onnxkiln.base.errors import KilnError
from onnxkiln.base.specs import DType
from onnxkiln.engine.abi import ASK, RequestWord
from onnxkiln.engine.header import EntryPoint
from onnxkiln.engine.image import Image
from onnxkiln.engine.memory import Executable
from onnxkiln.engine.native import Runtime, shared_runtime
from onnxkiln.engine.objects import Codec, Objects


class Entry:
    """An entry point, in the form in which runs use it."""

    def __init__(self, point: EntryPoint) -> None:
        self.point = point
        self.inputs = [spec.name for spec in point.inputs]
        self.outputs = [(spec, np.dtype(spec.dtype)) for spec in point.outputs]
        self.all_asked = [ASK] * len(point.outputs)
        # The last run's outputs, if they were small. The next run offers arrays like them.
        self.expected: list[tuple[str, tuple[int, ...], DType]] = []
        words = len(RequestWord) + len(point.inputs) + len(point.outputs)
        self.pack_request = struct.Struct(f"{words}q").pack


class Loaded:
    def __init__(self, image: Image) -> None:
        header = self.header = image.header
        runtime = self.runtime = shared_runtime(header.runtime)
        self.objects = header.objects and Objects(header.objects, header.entry_points[0])
        # A codec that meets no new strings and no buffers has no state, so runs can share it.
        self.shared_codec = None
        if self.objects and not (self.objects.has_inputs or header.host_calls):
            self.shared_codec = Codec(self.objects, {})
        kernels = Executable(header.kernels)
        places = image.header_address, image.weights.ctypes.data, kernels.start
        self.address = runtime.open_model(runtime.host, *places)
        if not self.address:
            raise KilnError("there is no memory to open the model")
        self.close = weakref.finalize(self, _close, runtime, self.address, image, kernels)
        self.close.atexit = False  # A daemon thread may be in a run.

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return [*map(Entry, self.header.entry_points)]

    @functools.cached_property
    def call_attributes(self) -> list[dict[str, Any]]:
        """The keywords of each host call. A call may keep its state in them."""
        return [json.loads(call.attributes) for call in self.header.host_calls]


def _close(runtime: Runtime, model: int, *_kept_until_now: object) -> None:
    runtime.close_model(model)
