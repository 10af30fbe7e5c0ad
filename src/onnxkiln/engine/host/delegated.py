"""Runs the nodes that the compiler handed to ONNX Runtime."""

from typing import Any

from onnxkiln.base.ort import new_session, plain_message, run_options, session_options
from onnxkiln.base.specs import Array


def run(model: Array, *inputs: Array, state: dict[str, Any]) -> list[Array]:
    """On the calling thread alone: a second pool would fight ours, and not survive a fork.

    `state` starts empty, and belongs to one step of one opened model.
    """
    if "opened" not in state:
        session = new_session(model.tobytes(), session_options(1, optimize=True))
        state["opened"] = session, [each.name for each in session.get_inputs()], run_options()
    session, names, options = state["opened"]
    try:
        return list(session.run(None, dict(zip(names, inputs, strict=True)), options))
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise ValueError(plain_message(error)) from error
