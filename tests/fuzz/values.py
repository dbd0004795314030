"""Numbers at which readers and kernels tend to go wrong."""

import math

FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, -2.5, 255.0, 1e-45, 1e-38, 1e-9, 2.0**24, -(2.0**31), 1e30]
FLOATS += [3.4e38, -3.4e38, 1e39, 1e-300, math.inf, -math.inf, math.nan]


def near(old, draw):
    """An integer: most often a small one, or a neighbour of `old` or of a power of two."""
    power = 2 ** draw.choice([draw.randint(3, 8), draw.randint(3, 14), draw.randint(15, 64)])
    step = draw.choice([-1, 0, 1])
    return draw.choice(
        [old + 1, old - 1, old * 2, -old, *draw.choices(range(8), k=3), *[power + step] * 3]
    )
