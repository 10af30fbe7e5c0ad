"""`onnxkiln exec`: runs a program with its ONNX Runtime sessions on onnxkiln.

`launch.py` starts the program. Its Python processes are patched by `joining.py`. Programs that use
ONNX Runtime's C API get the preloaded library of `c/`, for which `worker.py` fills the cache.
"""
