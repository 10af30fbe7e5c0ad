"""Inputs that a careless caller might pass: of the declared types, but otherwise anything."""

import numpy as np

_SIZES = [0, 1, 1, 2, 3, 5, 17]
_NUMBERS = [0, 1, -1, 2, 3, -2, -5, 9, 70, -70]
_EXTREMES = [2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]


def spoiled_feeds(model, feed, count, seed=0):
    """Copies of a valid feed, each with a free axis resized or an element changed, or both."""
    chance = np.random.default_rng(seed)
    axes = {
        x.name: [
            axis.dim_param or (None if axis.HasField("dim_value") else (x.name, place))
            for place, axis in enumerate(x.type.tensor_type.shape.dim)
        ]
        for x in model.graph.input
    }
    free = list(dict.fromkeys(axis for each in axes.values() for axis in each if axis))
    # An extreme number of turns is a valid input that never ends.
    loops = "Loop" in _operators(model.graph)
    for _ in range(count if feed else 0):
        sizes = {free[chance.integers(len(free))]: chance.choice(_SIZES)} if free else {}
        sizes = sizes if chance.integers(3) else {}
        spoiled = {
            name: np.resize(x, [*map(sizes.get, axes[name], x.shape)]) for name, x in feed.items()
        }
        arrays = [x for x in spoiled.values() if x.size]
        if arrays and (not sizes or chance.integers(2)):
            integers = [x for x in arrays if x.dtype.kind == "i"]
            among = integers if integers and chance.integers(4) else arrays
            x = among[chance.integers(len(among))]
            number = chance.choice(_NUMBERS if loops or chance.integers(2) else _EXTREMES)
            with np.errstate(all="ignore"):
                odd = x.dtype.kind == "f" and not chance.integers(3)
                x.flat[chance.integers(x.size)] = np.nan if odd else number.astype(x.dtype)
        yield spoiled


def _operators(graph):
    inner = (_operators(each.g) for node in graph.node for each in node.attribute)
    return {node.op_type for node in graph.node}.union(*inner)
