"""Darknet's activations, as operations of the graph. The constants are those of its source."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from popcnn.graph.builder import Tensor
from popcnn.graph.operations import Activation, Clip, Combine, Operation, Resample
from popcnn.graph.operations.movement import OUTSIDE

if TYPE_CHECKING:
    from popcnn.formats.darknet.layers import Assembly


_EPSILON = 1e-4  # in the sums over channels


def _ramp(net: Assembly, x: Tensor, name: str) -> Tensor:
    return net.leaky_relu(net.affine(x, 1.1, name=net.step("raised")), 0.1 / 1.1, name=name)


def _loggy(net: Assembly, x: Tensor, name: str) -> Tensor:
    return net.tanh(net.affine(x, 0.5, name=net.step("halved")), name=name)


def _elu(net: Assembly, x: Tensor, name: str, alpha: float = 1.0) -> Tensor:
    power = net.apply(Activation("exp"), "power", net.apply(Clip(None, 0.0), "negative", x))
    tail = net.affine(power, alpha, -alpha, name=net.step("tail"))
    return net.add(tail, net.relu(x, name=net.step("positive")), name=name)


def _selu(net: Assembly, x: Tensor, name: str) -> Tensor:
    return net.affine(_elu(net, x, net.step("elu"), alpha=1.6732), 1.0507, name=name)


def _gelu(net: Assembly, x: Tensor, name: str) -> Tensor:
    """`x * (1 + tanh(u)) / 2` is `x * sigmoid(2 * u)`."""
    square = net.multiply(x, x, name=net.step("square"))
    factor = net.affine(square, 2 * 0.035677, 2 * 0.797885, name=net.step("factor"))
    share = net.sigmoid(net.multiply(factor, x, name=net.step("cubic")), name=net.step("share"))
    return net.multiply(share, x, name=name)


def _hard_mish(net: Assembly, x: Tensor, name: str) -> Tensor:
    share = net.clip(net.affine(x, 0.5, 1, name=net.step("line")), 0, 1, name=net.step("share"))
    return net.multiply(share, x, name=name)


def _leaky_step(
    net: Assembly, x: Tensor, name: str, low: float, high: float, slope: float
) -> Tensor:
    """A line from (low, 0) to (high, 1), which goes on with `slope` at both ends."""
    rise = 1 / (high - low)
    middle = net.clip(x, low, high, name=net.step("middle"))
    step = net.affine(middle, rise - slope, -low * rise, name=net.step("step"))
    return net.add(step, net.affine(x, slope, name=net.step("leak")), name=name)


def _stair(net: Assembly, x: Tensor, name: str) -> Tensor:
    """With `n = floor(x / 2)`, it is the larger of `n` and `x - n - 1`."""
    flat = net.apply(Activation("floor"), "flat", net.affine(x, 0.5, name=net.step("halved")))
    rising = net.add(net.affine(flat, -1, -1, name=net.step("drop")), x, name=net.step("rising"))
    return net.apply(Combine("maximum"), "stair", rising, flat)


def _over_channels(net: Assembly, x: Tensor, summed: bool) -> Tensor:
    """In every channel, the sum of the pixel's channels, or else their largest."""
    channels = np.arange(x.shape[0], dtype=np.int32)[None]
    weights = np.ones(channels.shape, np.float32) if summed else None
    one = net.apply(Resample(0, channels, weights), "reduced", x)
    return net.apply(Resample(0, np.zeros((x.shape[0], 1), np.int32)), "spread", one)


def _normalize(net: Assembly, x: Tensor, name: str) -> Tensor:
    x = net.relu(x, name=net.step("positive"))
    total = net.affine(_over_channels(net, x, summed=True), 1, _EPSILON, name=net.step("divisor"))
    return net.apply(Combine("divide"), "normalized", x, total)


def _softmax(net: Assembly, x: Tensor, name: str) -> Tensor:
    """One more channel puts the epsilon into the sum."""
    positions = np.array([*range(x.shape[0]), OUTSIDE], np.int32)[:, None]
    padded = net.apply(Resample(0, positions, fill=math.log(_EPSILON)), "padded", x)
    return net.slice(net.softmax(padded, name=net.step("shares")), 0, x.shape[0], name=name)


def _softmax_maxval(net: Assembly, x: Tensor, name: str) -> Tensor:
    lowered = net.apply(Combine("subtract"), "lowered", x, _over_channels(net, x, summed=False))
    return _softmax(net, lowered, name)


# A row is one operation, or a function that adds steps and takes a name for the last one.
ACTIVATIONS: dict[str, Operation | Callable[[Assembly, Tensor, str], Tensor]] = {
    "linear": lambda net, x, name: x,
    "leaky": lambda net, x, name: net.leaky_relu(x, 0.1, name=name),
    "revleaky": lambda net, x, name: net.leaky_relu(x, 0.1, name=name),  # only its gradient differs
    "relie": lambda net, x, name: net.leaky_relu(x, 0.01, name=name),
    "ramp": _ramp,
    "relu": Clip(0.0, None),
    "relu6": Clip(0.0, 6.0),
    "hardtan": Clip(-1.0, 1.0),
    "lhtan": functools.partial(_leaky_step, low=0, high=1, slope=0.001),
    "plse": functools.partial(_leaky_step, low=-4, high=4, slope=0.01),
    "stair": _stair,
    "logistic": Activation("sigmoid"),
    "loggy": _loggy,
    "tanh": Activation("tanh"),
    "swish": Activation("swish"),
    "silu": Activation("swish"),  # in cfgs that PyTorch trained
    "mish": Activation("mish"),
    "hard_mish": _hard_mish,
    "elu": _elu,
    "selu": _selu,
    "gelu": _gelu,
    "normalize_channels": _normalize,
    "normalize_channels_softmax": _softmax,
    "normalize_channels_softmax_maxval": _softmax_maxval,
}
