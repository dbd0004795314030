"""The sign function, and the gradients that stand in for its own, which is 0."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Estimator = Callable[[Tensor], Tensor]


def clipped(x: Tensor) -> Tensor:
    return x.clamp(-1, 1)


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


def signs_of(x: Tensor) -> Tensor:
    """+1 where `x >= 0`, else -1."""
    return torch.where(x >= 0, 1.0, -1.0).to(x.dtype)


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def with_gradient_of(values: Tensor, stand_in: Tensor) -> Tensor:
    return values + (stand_in - stand_in.detach())  # adds exactly 0, but carries the gradient


def straight_through_sign(x: Tensor) -> Tensor:
    """+1 where `x >= 0`, else -1, with the gradient of `x` clipped to [-1, 1]."""
    return with_gradient_of(signs_of(x), clipped(x)) if needs_gradient(x) else signs_of(x)
