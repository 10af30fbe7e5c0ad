"""An image with its code linked: what all the frames of one model share."""

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.engine import plan
from onnxkiln.engine.code import Executable
from onnxkiln.engine.image import Image


class Loaded:
    def __init__(self, image: Image, park_at_places: bool) -> None:
        header = self.header = image.header
        self.image, self.errands, self.outputs = image, header["errands"], header["outputs"]
        self.inputs = [spec["name"] for spec in header["inputs"]]
        self.defaults: dict[str, Array] = {
            spec["name"]: np.ndarray(default[1], spec["dtype"], image.weights, default[0])
            for spec in header["inputs"]
            if (default := spec["default"])
        }
        self.table = image.table.cast("i")
        self._walked = np.array(self.table)
        if park_at_places:
            ops = self._walked[: header["instructions"] * plan.WORDS : plan.WORDS]
            ops[ops == plan.Op.PLACE] = plan.Op.ASK
        self.table_address = self._walked.ctypes.data
        self.registers = memoryview(bytearray(image.registers)).cast("q")
        self.registers[plan.WEIGHTS] = image.weights.ctypes.data
        self._code = Executable(image.kernels)
        for name, register in header["kernels"].items():
            self.registers[register] = self._code.addresses[name]
