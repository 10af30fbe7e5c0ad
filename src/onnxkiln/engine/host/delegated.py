"""Runs the nodes that the compiler handed to ONNX Runtime."""

from typing import Any

from onnxkiln.base.errors import InputError
from onnxkiln.base.ort import new_session, session_options
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.engine.ort import OrtRunner

_THREADS = 1  # A second pool of threads would compete with ours.


def run(model: Array, *inputs: Array, state: dict[str, Any]) -> list[Array]:
    """`state` starts empty, and belongs to one step of one opened model."""
    if "opened" not in state:
        data = model.tobytes()
        runner = OrtRunner(lambda n, _: new_session(data, session_options(n, optimize=True)))
        state["opened"] = runner, [each.name for each in runner.session(_THREADS).get_inputs()]
    runner, names = state["opened"]
    try:
        return [*runner.run(Request(dict(zip(names, inputs, strict=True))), _THREADS).values()]
    except InputError as error:  # The engine adds the node's name to a ValueError.
        raise ValueError(str(error)) from error
