"""The sign function, and the gradients that stand in for its own, which is 0.

A pickled `Sign` names its estimator here, so these functions must keep their names and module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Estimator = Callable[[Tensor], Tensor]


def clipped(x: Tensor) -> Tensor:
    """Its slope is 1 at +-1 too, where clipped weights lie. From PyTorch 2.14, clamp's is 0."""
    return torch.where(x.abs() <= 1, x, x.detach().sign())


def identity(x: Tensor) -> Tensor:
    return x


def polynomial(x: Tensor) -> Tensor:
    """Bi-Real's two parabolas, whose slope is 2 - 2|x| from -1 to 1."""
    inside = x.clamp(-1, 1)
    return inside * (2 - inside.abs())


def tanh(x: Tensor) -> Tensor:
    return x.tanh()


ESTIMATORS: Mapping[str, Estimator] = {f.__name__: f for f in (clipped, identity, polynomial, tanh)}


def find_estimator(estimator: str | Estimator) -> Estimator:
    if callable(estimator):
        return estimator
    if estimator not in ESTIMATORS:
        raise ValueError(
            f"estimator is a function or one of {', '.join(ESTIMATORS)}, not {estimator!r}"
        )
    return ESTIMATORS[estimator]


def straight_through_sign(x: Tensor, estimator: Estimator = clipped) -> Tensor:
    """+1 where `x >= 0`, else -1, with the gradient of `estimator(x)`."""
    return with_gradient_of(torch.where(x >= 0, 1.0, -1.0).to(x.dtype), x, estimator)


def with_gradient_of(values: Tensor, x: Tensor, estimator: Estimator = identity) -> Tensor:
    """`values`, with the gradient of `estimator(x)`."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return values
    stand_in = estimator(x)
    return values + (stand_in - stand_in.detach())  # adds exactly 0, but carries the gradient
