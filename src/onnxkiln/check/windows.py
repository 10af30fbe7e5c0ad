"""The rows of a sliding-window KV cache that hold no position, and so are not compared.

ONNX Runtime leaves in them whatever was in memory.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.specs import Array
from onnxkiln.graph.analysis.appends import find_windows
from onnxkiln.graph.analysis.decoder import describe_decoder


class UnusedRows:
    def __init__(self, model: ir.Model) -> None:
        self._windows = find_windows(model)
        decoder = describe_decoder(model) if self._windows else None
        roles = decoder.roles if decoder else {}
        self._mask = next((name for name, role in roles.items() if role is InputRole.MASK), "")

    def zeroed(self, inputs: Mapping[str, Array], outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Without a mask to count the positions by, only the first row is sure to hold one."""
        outputs = dict(outputs)
        for name in self._windows.keys() & outputs.keys():
            cache, window = outputs[name], self._windows[name]
            total = (
                np.count_nonzero(inputs[self._mask], -1)
                if self._mask in inputs
                else np.ones(1, int)
            )
            if cache.ndim == 4 and cache.shape[2] >= window and len(total) in (1, len(cache)):
                capacity = cache.shape[2]
                used = np.minimum(total, window + (total - window) % (capacity - window + 1))
                is_used = np.arange(capacity)[:, None] < used.reshape(-1, 1, 1, 1)
                outputs[name] = np.where(is_used, cache, cache.dtype.type(0))
        return outputs
