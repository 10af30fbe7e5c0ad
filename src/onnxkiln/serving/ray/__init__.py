"""Runs a model over a Ray Dataset. `onnxkiln map` is built on the same two names."""

from onnxkiln.base.extras import require

require("ray")

from onnxkiln.serving.ray.actor import ModelActor  # noqa: E402
from onnxkiln.serving.ray.cluster import local_ray  # noqa: E402

__all__ = ["ModelActor", "local_ray"]
