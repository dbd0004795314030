"""Chooses each layer's widths: the least harm for a given time, by measuring both."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from popcnn.graph.tensor import Array
from popcnn.nn.binarizing import is_weighted, layers_to_convert
from popcnn.nn.quantizing import Bits, quantized
from popcnn.runtime.model import Model

INT8 = Bits(8, 8)
CHOICES = (INT8, Bits(4, 4), Bits("ternary", 4), Bits(2, 2), Bits(1, 4), Bits(1, 3), Bits(1, 2))

_SMALL_SHARE = 0.02  # of the MACs and of the weights, for all the layers that are left at 8 bits
_SIZE_WEIGHT = 0.05  # half the size is worth this much of half the time
_PROFILES = 5
_IMAGES_AT_ONCE = 16

Plan = dict[str, Bits]  # for the layers that are narrower than int8


def narrowable_layers(module: nn.Module, example: Tensor) -> list[str]:
    """All but the first, the last, depthwise ones, and the smallest, which would save little."""
    chosen = layers_to_convert(module, None)
    layers = {name: x for name, x in module.named_modules() if name in chosen and is_weighted(x)}
    with torch.no_grad(), _calls_of(layers) as calls:
        module(example[:1])
    weights = np.array([layers[name].get_parameter("weight").numel() for name in calls])
    uses = [y.numel() / len(layers[name].get_parameter("weight")) for name, (_, y) in calls.items()]
    shares = np.stack([x / x.sum() for x in (weights, weights * uses)], axis=1)
    order = shares.max(axis=1).argsort(kind="stable")
    small = order[shares[order].cumsum(axis=0).max(axis=1) <= _SMALL_SHARE]
    return [name for number, name in enumerate(calls) if number not in small]


@dataclass(frozen=True)
class Tradeoff:
    """The arrays have a row for each layer, and a column for each of `CHOICES`."""

    layers: Sequence[str]
    harms: Array
    costs: Array  # mostly time, as a share of the int8 model's

    @classmethod
    def measure(
        cls,
        teacher: nn.Module,
        layers: Sequence[str],
        images: Tensor,
        convert: Callable[[nn.Module], Model],
    ) -> Tradeoff:
        """`convert` gives a module's model, in which float layers have become int8."""
        example = images[:_IMAGES_AT_ONCE]
        copies = [quantized(teacher, dict.fromkeys(layers, bits), example) for bits in CHOICES]
        harms = [_harms(teacher, copies, layers, x) for x in torch.split(images, _IMAGES_AT_ONCE)]
        times = _times([convert(x) for x in copies], layers)
        weights = np.array([teacher.get_parameter(f"{name}.weight").numel() for name in layers])
        widths = np.array([2 if bits.weights == "ternary" else bits.weights for bits in CHOICES])
        sizes = np.outer(weights / weights.sum(), widths / 8)
        return cls(layers, np.sum(harms, axis=0), times + _SIZE_WEIGHT * sizes)

    def plan(self, share: float) -> Plan:
        """The least harmful widths that save that share of what any could save.

        With a price for cost, each layer chooses on its own. The price rises until that is enough.
        """
        rows, savings = np.arange(len(self.layers)), self.costs[:, :1] - self.costs
        chosen = fastest = savings.argmax(axis=1)
        for price in np.geomspace(1e-6, 1e6, 2000) * self.harms.mean() / self.costs.mean():
            chosen = (self.harms - price * savings).argmin(axis=1)
            if savings[rows, chosen].sum() >= share * savings[rows, fastest].sum():
                break
        return {name: CHOICES[n] for name, n in zip(self.layers, chosen, strict=True) if n}


def _harms(
    teacher: nn.Module, copies: Sequence[nn.Module], layers: Sequence[str], images: Tensor
) -> Array:
    """For each layer and copy, the variance that rounding adds to the top class's lead.

    It is taken to first order, from the lead's gradient. Running the rounded network would not do,
    since one binary layer can already make its scores meaningless.
    """
    with _calls_of({name: teacher.get_submodule(name) for name in layers}) as calls:
        best, second = teacher(images.clone().requires_grad_()).topk(2).values.unbind(1)
    results = [calls[name][1] for name in layers]
    gradients = torch.autograd.grad((best - second).sum(), results, materialize_grads=True)
    harms = np.zeros((len(layers), len(copies)))
    for row, (name, gradient) in enumerate(zip(layers, gradients, strict=True)):
        axis = 1 if isinstance(teacher.get_submodule(name), nn.Conv2d) else -1
        x, y = (tensor.detach() for tensor in calls[name])
        for column, rounded in enumerate(copies):
            with torch.no_grad():
                found = rounded.get_submodule(name)(x)
            ours, theirs, slopes = (z.movedim(axis, 0).flatten(1) for z in (found, y, gradient))
            harms[row, column] = (slopes * _unexplained(theirs, ours)).square().sum().item()
    return harms


def _unexplained(exact: Tensor, rounded: Tensor) -> Tensor:
    """Each row's error, less what a new scale and bias would mend."""
    exact, rounded = (x - x.mean(1, keepdim=True) for x in (exact, rounded))
    scales = (exact * rounded).sum(1) / rounded.square().sum(1).clamp(min=1e-30)
    return exact - scales[:, None] * rounded


def _times(models: Sequence[Model], layers: Sequence[str]) -> Array:
    """Each layer's time in each model, for one image on one core, as a share of the first's.

    A quantized layer's stage is named after it, since no batch norm folds into its weights. So may
    an earlier one be, which ends in the layer's input quantizer.
    """
    engines = [model.compile("cpu", 1) for model in models]
    image = np.zeros((1, *models[0].input_shapes[0]), np.float32)
    # In turns, so that a busy moment does not count against one model.
    rounds = [[engine.profile(image) for engine in engines] for _ in range(_PROFILES)]
    times, totals = np.zeros((len(layers), len(models))), np.zeros(len(models))
    for column, profiles in enumerate(zip(*rounds, strict=True)):
        for repeats in zip(*profiles, strict=True):
            seconds, stage = min(x.seconds for x in repeats), f"{repeats[0].name}."
            times[[stage.startswith(f"{name}.") for name in layers], column] = seconds
            totals[column] += seconds
    # A layer that some model runs in another's stage cannot be compared.
    return np.asarray(times * times.all(axis=1, keepdims=True) / totals[0])


@contextlib.contextmanager
def _calls_of(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Each layer's last input and result, safe from later steps that work in place."""
    calls = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
        calls[name] = inputs[0].detach().clone(), result
        return result.clone()

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(note, name)))
        yield calls
