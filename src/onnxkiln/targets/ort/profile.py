"""Reads the profile that ONNX Runtime writes."""

import json
import math
from pathlib import Path
from typing import Any

from onnxkiln.base.report import StepTime
from onnxkiln.targets.ort.outline import Outline

_SUFFIX = "_kernel_time"
_CONTROL_FLOW = ("If", "Loop", "Scan")  # Their time is that of the nodes inside, which are listed.


def read_last_run(path: Path, outline: Outline) -> list[StepTime]:
    events = json.loads(path.read_bytes(), strict=False)
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    steps = []
    for event in events:
        if event["ts"] < start or not event["name"].endswith(_SUFFIX):
            continue
        name, operator = event["name"].removesuffix(_SUFFIX), event["args"]["op_name"]
        if operator in _CONTROL_FLOW:
            continue
        node = outline.nodes.get(name)
        steps.append(
            StepTime(
                kernel=name,
                operator=operator,
                nodes=tuple(node.sources) if node else (name,),
                start=(event["ts"] - start) / 1e6,
                seconds=event["dur"] / 1e6,
                flops=_flops(operator, event["args"], node.weight if node else None),
            )
        )
    return sorted(steps, key=lambda step: step.start)


def _flops(operator: str, event: dict[str, Any], weight: list[int] | None) -> int:
    """Twice the multiply-adds of a product or a convolution. Packed weights are not in `event`."""
    inputs, outputs = (
        [shape for typed in event.get(side, ()) for shape in typed.values()]
        for side in ("input_type_shape", "output_type_shape")
    )
    if not (inputs and inputs[0] and outputs and outputs[0]):
        return 0
    weight = weight or (inputs[1] if len(inputs) > 1 else None)
    if "Gemm" in operator:
        return 2 * math.prod(inputs[0]) * int(outputs[0][-1])
    if "MatMul" in operator:
        return 2 * math.prod(outputs[0]) * int(inputs[0][-1])
    if "Conv" in operator and weight:
        positions = inputs[0] if operator == "ConvTranspose" else outputs[0]
        return 2 * math.prod(positions) * math.prod(weight[1:])
    return 0
