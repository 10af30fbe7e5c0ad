"""An image with its code linked: what all the frames of one model share."""

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.engine import plan
from onnxkiln.engine.image import Image
from onnxkiln.engine.linker import link


class Loaded:
    def __init__(self, image: Image) -> None:
        header = self.header = image.header
        self.image, self.errands, self.outputs = image, header["errands"], header["outputs"]
        self.inputs = [spec["name"] for spec in header["inputs"]]
        self.defaults: dict[str, Array] = {
            spec["name"]: np.ndarray(default[1], spec["dtype"], image.weights, default[0])
            for spec in header["inputs"]
            if (default := spec["default"])
        }
        table = np.frombuffer(image.table, np.int32)
        self.table, self.table_address = table.data, table.ctypes.data
        self.registers = memoryview(bytearray(image.registers)).cast("q")
        self.registers[plan.WEIGHTS] = image.weights.ctypes.data
        self._code = link(image.objects, header["kernels"])
        for name, register in header["kernels"].items():
            self.registers[register] = self._code[name]
