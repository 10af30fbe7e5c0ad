"""Operators that run as NumPy calls between kernels: the rare, and those that define sizes."""
