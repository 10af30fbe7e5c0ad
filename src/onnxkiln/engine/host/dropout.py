"""The random mask of Dropout in training mode."""

import numpy as np

from onnxkiln.base.specs import Array


def mask(shape: Array, ratio: Array, *, seed: int | None) -> Array:
    """With a seed, every run draws the mask that the standard's reference draws."""
    if not 0 <= ratio < 1:
        raise ValueError(f"the ratio must be at least 0 and less than 1, not {ratio}")
    generator = np.random.RandomState(None if seed is None else seed % 2**32)
    return np.asarray(generator.uniform(0, 1, shape.tolist()) >= ratio)
