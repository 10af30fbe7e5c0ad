"""Exports a model as a shared library with a C interface, which runs without Python."""
