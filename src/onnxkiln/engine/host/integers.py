"""Integer arithmetic that needs more than 64 bits on the way."""

import numpy as np

from onnxkiln.base.specs import Array


def gemm(a: Array, b: Array, c: Array, *, alpha: float, beta: float) -> Array:
    """`alpha * a @ b + beta * c`, rounded once, toward zero. A result that does not fit wraps."""
    fits = _largest(a) * _largest(b) * len(b) < 2**63
    products = np.matmul(*(x.astype(np.int64 if fits else object) for x in (a, b))).astype(object)
    (p, q), (r, s) = alpha.as_integer_ratio(), beta.as_integer_ratio()
    total = products * (p * s) + c.astype(object) * (r * q)
    whole = np.sign(total) * (abs(total) // (q * s))
    return np.asarray(whole % 2**64, np.uint64).astype(a.dtype)


def _largest(x: Array) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))
