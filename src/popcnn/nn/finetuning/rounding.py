"""Chooses a low-bit copy's weights so that each layer's results stay near its teacher's.

Layers are fitted in the order of a call, each on the input that the fitted layers before it give,
so it also mends their errors. A layer's weights are the least-squares ones for that input. They are
rounded one input at a time, and those not yet rounded take up the error, as in GPTQ.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from popcnn.nn.layers import padding_of
from popcnn.nn.quantizers import Quantizer

_DAMPING = 0.05  # the pull towards the teacher's weights, as a share of an input's mean energy
_MOST_WINDOWS = 2**14  # of a layer's input
_MOST_FAN_IN = 2**13  # past which a layer's covariance is too large, and it keeps plain rounding
_BLOCK = 128  # inputs whose errors are passed on in one product


@torch.no_grad()
def fit_layers(student: nn.Module, teacher: nn.Module, names: Collection[str], x: Tensor) -> None:
    """Sets the weights and steps of the student's layers in `names`. Both are in eval mode."""
    targets: dict[str, Tensor] = {}

    def note(name: str, layer: nn.Module, inputs: Any, y: Tensor) -> None:
        windows = y[0].numel() // len(layer.get_parameter("weight"))
        targets.setdefault(name, y[: _MOST_WINDOWS // windows + 1].clone())

    def fit(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if name in targets:  # else this is its second call
            _fit_layer(layer, inputs[0], targets.pop(name))

    with contextlib.ExitStack() as stack:
        for name in names:
            theirs, ours = teacher.get_submodule(name), student.get_submodule(name)
            stack.enter_context(theirs.register_forward_hook(partial(note, name)))
            stack.enter_context(ours.register_forward_pre_hook(partial(fit, name)))
        teacher(x)
        student(x)


def _fit_layer(layer: Any, x: Tensor, y: Tensor) -> None:
    _shift_levels(layer.input_quantizer, x)
    layer.input_quantizer.fit(x)
    weight, quantizer = layer.weight, layer.kernel_quantizer
    if getattr(layer, "groups", 1) > 1 or weight[0].numel() > _MOST_FAN_IN:
        return
    x = layer.input_quantizer(x[: len(y)])
    if isinstance(layer, nn.Conv2d):
        mode = layer.padding_mode.replace("zeros", "constant")
        x = nn.functional.pad(x, padding_of(layer), mode)
        x = nn.functional.unfold(x, layer.kernel_size, layer.dilation, 0, layer.stride).mT
        y = y.movedim(1, -1)
    x, y = x.flatten(0, -2), y.flatten(0, -2) - (0 if layer.bias is None else layer.bias)

    covariance = x.T @ x
    damping = _DAMPING * covariance.diagonal().mean() + 1e-12
    covariance.diagonal().add_(damping)
    scaled, steps = _rounded(quantizer, covariance, x.T @ y + damping * weight.flatten(1).T)
    weight.copy_((scaled * steps).T.reshape(weight.shape))
    quantizer.log_step += (steps / quantizer.step(weight).flatten()).log()


def _shift_levels(quantizer: Quantizer, x: Tensor) -> None:
    """After a SiLU or the like, few values are negative, so few levels should be."""
    if quantizer.signed and not quantizer.is_sign:
        below, above = (float(part.square().sum().sqrt()) for part in (x.clamp(max=0), x.relu()))
        span = quantizer.high - quantizer.low
        quantizer.low = -min(round(span * below / (below + above + 1e-30)), span - 1)
        quantizer.high = quantizer.low + span


def _rounded(quantizer: Quantizer, covariance: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Weights in steps, (fan-in, filters), whose nearest levels suit best; and those steps."""
    order = covariance.diagonal().argsort()  # the strongest input is last, and is rounded first
    covariance, products = covariance[order][:, order], products[order]
    factor = torch.linalg.cholesky(covariance)
    exact = torch.cholesky_solve(products, factor)
    steps = quantizer.best_steps(exact.T.contiguous())
    exact = (exact / steps).contiguous()
    # Row i says how much of each later input's error input i takes up.
    shares = (factor / factor.diagonal()).T.contiguous()
    scaled, errors = exact.clone(), torch.zeros_like(exact)
    for stop in range(len(exact), 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        scaled[start:stop] += shares[start:stop, stop:] @ errors[stop:]
        block = errors[start:stop].T  # whose rows are 0 until they are rounded
        rows = (x[start:stop].unbind() for x in (scaled, exact, errors, shares[:, start:stop]))
        for value, wanted, error, share in reversed(list(zip(*rows, strict=True))):
            torch.sub(wanted, quantizer.nearest(value.addmv_(block, share)), out=error)
    levels = quantizer.nearest(scaled)
    best = (levels * products).sum(0) / (levels * (covariance @ levels)).sum(0)
    return scaled[order.argsort()], torch.where(best > 0, best, steps)
