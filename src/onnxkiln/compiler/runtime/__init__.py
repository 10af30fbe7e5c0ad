"""Emitted code that is not a kernel, and that every host shares. `engine/abi.py` lists it."""
