"""The table of steps, and the choice among them."""

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def grow(g, count, steps=STEPS):
    """Take up to `count` valid steps."""
    for _ in range(3 * count):
        if count:
            count -= g.attempt(g.choose(*steps))
