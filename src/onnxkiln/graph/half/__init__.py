"""Narrowing a float32 graph to float16, and running the result with real rounding."""
