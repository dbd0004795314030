"""The ways in which people write a sign. Each takes a `Plain` and a tensor."""

from popcnn.graph import operations as ops


def _nudged(nudge):
    return lambda g, x: g.activation("sign", g.affine(g.activation("sign", x), 1, nudge))


def _polynomial_gradient(g, x):
    inside = g.apply(ops.Combine("multiply"), g.above(x, -1), g.constant("less", x, 1))
    smooth = g.where(
        inside, g.apply(ops.Combine("multiply"), x, g.affine(g.activation("abs", x), -1, 2)), x
    )
    return g.add(g.subtract(g.sign(x), smooth), smooth)


def _assigned_in_place(g, x):
    x = g.where(g.above(x), 1, x)
    return g.where(g.constant("less_equal", x, 0), -1, x)


def _assigned_zeros_and_ones(g, x):
    x = g.where(g.above(x), 1, x)
    return g.affine(g.where(g.constant("less_equal", x, 0), 0, x), 2, -1)


SIGNS = {
    "assigned 0 and 1": _assigned_zeros_and_ones,
    "assigned to a copy": lambda g, x: g.where(
        g.constant("less", x, 0), -1, g.where(g.at_least(x), 1, x)
    ),
    "assigned in place": _assigned_in_place,
    "where >=": lambda g, x: g.sign(x),
    "where >": lambda g, x: g.where(g.above(x), 1, -1),
    "where <": lambda g, x: g.where(g.constant("less", x, 0), -1, 1),
    "where <=": lambda g, x: g.where(g.constant("less_equal", x, 0), -1, 1),
    "sign nudged up": _nudged(0.1),
    "sign nudged down": _nudged(-0.1),
    "cast, mul, sub": lambda g, x: g.affine(g.affine(g.at_least(x), 2), 1, -1),
    "one less twice": lambda g, x: g.affine(g.affine(g.constant("less", x, 0), 2), -1, 1),
    "two masks": lambda g, x: g.subtract(g.at_least(x), g.constant("less", x, 0)),
    "zero replaced": lambda g, x: g.where(g.constant("equal", x, 0), 1, g.activation("sign", x)),
    "rounded sigmoid": lambda g, x: g.affine(
        g.activation("round", g.clip(g.affine(x, 0.5, 0.5), 0.0)), 2, -1
    ),
    "sign of relu": lambda g, x: g.affine(g.activation("sign", g.clip(x, 0.0, None)), 2, -1),
    "straight through": lambda g, x: g.add(x, g.subtract(g.sign(x), x)),
    "through a clip": lambda g, x: g.add(g.subtract(g.sign(x), g.clip(x)), g.clip(x)),
    "clip, then through": lambda g, x: g.add(g.clip(x), g.subtract(g.sign(g.clip(x)), g.clip(x))),
    "through by a negation": lambda g, x: g.add(g.add(g.affine(x, -1), g.sign(x)), x),
    "through by a zero": lambda g, x: g.add(g.subtract(x, x), _nudged(0.5)(g, x)),
    "through from the left": lambda g, x: g.subtract(x, g.subtract(x, g.sign(x))),
    "through a polynomial": _polynomial_gradient,
}
