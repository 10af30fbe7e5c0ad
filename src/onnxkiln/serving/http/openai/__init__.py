"""OpenAI's API under /v1. These routes only translate to the classes of `onnxkiln.tasks`."""
