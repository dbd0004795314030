"""An integer network's float32 twin in PyTorch: the same start, batches and schedule."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from popcnn.integer import Network, Recipe, draws, layers, numbers
from popcnn.integer.layers import Role, Site, Wiring, parameters
from popcnn.integer.recipe import CROP_DRAWS, MOMENTUM_SCALE, Feed
from popcnn.integer.reference import learning_divisor
from popcnn.integer.state import initial_state

WARM_UP_STEPS = 3
_TEST_BATCH = 1000


class Twin(nn.Module):
    """From (N, C, H, W) to logits. Only its running variances differ: PyTorch's are unbiased."""

    def __init__(self, network: Network, seed: int) -> None:
        super().__init__()
        wiring = Wiring(network.layers)
        state = initial_state(wiring, Recipe(1, seed=seed))
        self.parts = nn.ModuleList(_module(layer, wiring) for layer in wiring.layers[1:])
        self._inputs = [[x.index for x in layer.inputs] for layer in wiring.layers[1:]]
        self.owned: dict[Site, nn.Parameter] = {}
        for layer in wiring.layers:
            owner = layer.source if _is_affine(layer, wiring) else layer
            for site in parameters(layer):
                start = torch.from_numpy(state[site.name()] * 2.0**-numbers.MASTER_EXPONENT)
                start = start.permute(0, 3, 1, 2) if type(layer) is layers.Conv else start
                self.owned[site] = getattr(self.parts[owner.index - 1], site.role.name.lower())
                self.owned[site].data.copy_(start.reshape(self.owned[site].shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs = [x]
        for part, inputs in zip(self.parts, self._inputs, strict=True):
            outputs.append(part(*[outputs[index] for index in inputs]))
        return outputs[-1].flatten(1)

    def optimiser(self, recipe: Recipe, rate: float | torch.Tensor) -> torch.optim.SGD:
        decays = {Role.WEIGHT: 1 / recipe.decay if recipe.decay else 0.0, Role.BIAS: 0.0}
        groups = [
            {"params": members, "weight_decay": decay}
            for role, decay in decays.items()
            if (members := [x for site, x in self.owned.items() if site.role is role])
        ]
        return torch.optim.SGD(groups, rate, recipe.momentum / MOMENTUM_SCALE, fused=True)


class TwinTrainer:
    """A step reads its images and its rate from tables on the device, so a graph can hold it."""

    def __init__(self, network: Network, feed: Feed, device: str, layout: torch.memory_format):
        recipe = self._recipe = feed.recipe
        self._device, self._layout = device, layout
        self.twin = Twin(network, recipe.seed).to(device, memory_format=layout)
        rates = np.float32([1 / learning_divisor(recipe, step) for step in range(recipe.steps)])
        self._pixels, self._classes, self._plan, self._rates, self._step = (
            torch.tensor(x, device=device)
            for x in (feed.pixels, np.int64(feed.classes), _plan(feed), rates, [0])
        )
        self._rate = self._rates[0].clone()
        self._optimiser = self.twin.optimiser(recipe, self._rate)

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Feed.batch` gives it for the next step."""
        chosen, down, across, flip = self._plan.index_select(0, self._step)[0].long()
        rows, columns = (
            (torch.arange(length, device=self._device) + move[:, None]).clamp(0, length - 1)
            for length, move in zip(self._pixels.shape[1:3], (down, across), strict=True)
        )
        columns = torch.where(flip[:, None] > 0, self._pixels.shape[2] - 1 - columns, columns)
        moved = self._pixels[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
        return moved, self._classes[chosen]

    def take_step(self) -> None:
        pixels, classes = self.batch()
        self._rate.copy_(self._rates.index_select(0, self._step)[0])
        self._optimiser.zero_grad()
        nn.functional.cross_entropy(self._logits(pixels), classes).backward()
        self._optimiser.step()
        self._step += 1

    @torch.no_grad()
    def predict(self, pixels: np.ndarray) -> np.ndarray:
        assert self._step.item() == self._recipe.steps, "it must have taken every step"
        self.twin.eval()
        parts = torch.tensor(pixels, device=self._device).split(_TEST_BATCH)
        return torch.cat([self._logits(part).argmax(1) for part in parts]).cpu().numpy()

    def _logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.twin(centred(pixels, self._layout))


def centred(pixels: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    """From `uint8` (N, H, W, C). `clone` sets the layout even where one channel blurs it."""
    x = (pixels.float() - numbers.PIXEL_MEAN).clamp(min=-numbers.INT8)
    return (x * 2.0**-numbers.PIXEL_EXPONENT).permute(0, 3, 1, 2).clone(memory_format=layout)


def replaying(step: Callable[[], None]) -> Callable[[], None]:
    """Takes the warm-up's steps. The result queues one more, on a stream of its own.

    cuBLAS has one workspace a stream, so graphs that run at once are captured on their own too.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(_alive: object = step) -> None:  # the graph uses the tensors that `step` holds
        with torch.cuda.stream(stream):
            graph.replay()

    return replay


def _plan(feed: Feed) -> np.ndarray:
    """(steps, 4, batch): each image's index, its moves down and across, and its mirroring."""
    recipe, taken = feed.recipe, feed.epoch_steps * feed.recipe.batch
    epochs = range(math.ceil(recipe.steps / feed.epoch_steps))
    chosen = np.reshape([feed.order(epoch)[:taken] for epoch in epochs], (-1, recipe.batch))
    keys = (draws.key(recipe.seed, step, Role.CROP) for step in range(recipe.steps))
    drawn = np.array([draws.counter_draws(key, CROP_DRAWS * recipe.batch) >> 16 for key in keys])
    down, across, flip = (drawn[:, index::CROP_DRAWS] for index in range(CROP_DRAWS))
    moves = [(draw * (2 * recipe.shift + 1) >> 16) - recipe.shift for draw in (down, across)]
    return np.stack([chosen[: recipe.steps], *moves, (flip >> 15) * recipe.flip], 1, dtype=np.int32)


class _Dense(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1).flatten(1))[:, :, None, None]


class _Scale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.empty(channels, 1, 1)) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight + self.bias


class _Add(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b


def _is_affine(layer: layers.Layer, wiring: Wiring) -> bool:
    """Whether it is a scale that the batch norm before it takes over."""
    follows = isinstance(layer, layers.Scale) and isinstance(layer.source, layers.BatchNorm)
    return follows and not wiring.is_fork(layer.source)


def _module(layer: layers.Layer, wiring: Wiring) -> nn.Module:
    source, channels = layer.source, layer.channels
    match layer:
        case layers.Dense():
            return _Dense(layer.fan_in, channels)
        case layers.Conv():
            return nn.Conv2d(source.channels, channels, *_geometry(layer), bias=False)
        case layers.BatchNorm():
            affine = any(_is_affine(reader, wiring) for reader in wiring.consumers[layer])
            epsilon, momentum = 2.0**-numbers.EPSILON_EXPONENT, 1 / numbers.RUNNING_DIVISOR
            norm = nn.BatchNorm2d(channels, epsilon, momentum, affine)
            norm.num_batches_tracked = None  # counting would cost a kernel
            return norm
        case layers.Scale():
            return nn.Identity() if _is_affine(layer, wiring) else _Scale(channels)
        case layers.Relu():
            is_spare = isinstance(source, layers.Scale | layers.Add) and not wiring.is_fork(source)
            return nn.ReLU(inplace=is_spare)
        case layers.MaxPool():
            return nn.MaxPool2d(*_geometry(layer))
        case layers.MeanPool():
            is_whole = layer.window.size == source.extent
            return nn.AdaptiveAvgPool2d(1) if is_whole else nn.AvgPool2d(*_geometry(layer))
    return _Add()


def _geometry(layer: layers.Windowed) -> tuple[tuple[int, int], ...]:
    window = layer.window
    if window.pad_before != window.pad_after:
        raise ValueError(f"PyTorch's modules cannot pad {layer} unevenly")
    return window.size, window.stride, window.pad_before
