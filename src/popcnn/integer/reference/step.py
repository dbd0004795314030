"""A step of the reference: one pass through a network, and the update that follows it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer import draws, layers
from popcnn.integer.layers import Layer, Role, Site, State, Wiring, statistics_names
from popcnn.integer.numbers import INT32, MASTER_EXPONENT
from popcnn.integer.recipe import Feed, Recipe
from popcnn.integer.reference import formulas
from popcnn.integer.reference.formulas import (
    Fixed,
    Statistics,
    align,
    fitting_exponent,
    next_target,
    requantise,
    saturate,
)

# From a layer's incoming gradient to the one that it passes back.
Backward = Callable[[Fixed], Fixed]


class ReferenceRunner:
    """Takes a trainer's steps in NumPy. It has the methods of `CompiledRunner`."""

    description = "reference (NumPy)"

    def __init__(self, wiring: Wiring, feed: Feed) -> None:
        self._wiring, self._feed = wiring, feed

    def set_state(self, state: State) -> None:
        self._state = state

    def state(self) -> State:
        return {name: array.copy() for name, array in self._state.items()}

    def set_order(self, order: Array) -> None:
        self._order = order

    def take_steps(self, count: int) -> int:
        for _ in range(count):
            step = TrainingStep(self._wiring, self._feed.recipe, self._state)
            self._state = step.run(*self._feed.batch(step.step, self._order))
        return int(self._state["loss"][0])

    def logits(self, pixels: Array) -> tuple[Array, int]:
        recipe = self._feed.recipe
        parts = [
            Evaluation(self._wiring, recipe, self._state).forward(part)
            for part in np.split(pixels, range(recipe.batch, len(pixels), recipe.batch))
        ]
        return np.concatenate([part.q[:, 0, 0] for part in parts]).astype(np.int32), parts[0].s


class Evaluation:
    """A forward pass with the last step's exponents, so no image depends on its batch."""

    def __init__(self, wiring: Wiring, recipe: Recipe, state: State) -> None:
        self.wiring, self.recipe, self.state = wiring, recipe, state
        self.backward: dict[Layer, Backward] = {}
        self.totals: dict[Site, Fixed] = {}  # each parameter's gradient
        self._outputs: dict[Layer, Fixed] = {}
        self._rounded: dict[Layer, Fixed] = {}

    def forward(self, pixels: Array) -> Fixed:
        first, *others = self.wiring.layers
        self._outputs[first] = self._rounded[first] = formulas.centre_pixels(pixels)
        for layer in others:
            output, self.backward[layer] = self._layer(layer)
            if self.wiring.rounds_output(layer):
                self._rounded[layer] = self.round(Site(layer, Role.OUTPUT), output)
            self._outputs[layer] = self._rounded[layer] if self.wiring.is_fork(layer) else output
        return self._outputs[self.wiring.logits]

    def exponent(self, site: Site) -> int:
        return int(self.state[site.name("exponent")][0])

    def parameter(self, site: Site) -> Fixed:
        s = self.exponent(site) if self.recipe.weights == "int8" else MASTER_EXPONENT
        return Fixed(self.state[site.name()].astype(np.int64), s)

    def master(self, site: Site) -> Fixed:
        return Fixed(saturate(align(self.parameter(site), MASTER_EXPONENT), INT32), MASTER_EXPONENT)

    def weights(self, layer: Layer) -> Fixed:
        site = Site(layer, Role.WEIGHT)
        stored = self.parameter(site)
        return stored if self.recipe.weights == "int8" else self.round(site, stored)

    def round(self, site: Site, x: Fixed) -> Fixed:
        return requantise(x, site.limit, None if site.role is Role.WEIGHT else self.exponent(site))

    def statistics(self, layer: Layer, z: Fixed) -> Statistics:
        mean, variance = (self.state[name] for name in statistics_names(layer))
        return Statistics.from_running(mean, variance, z.s)

    def add(self, layer: Layer, a: Fixed, b: Fixed) -> Fixed:
        return formulas.add(a, b, self.exponent(Site(layer, Role.SUM)))

    def _layer(self, layer: Layer) -> tuple[Fixed, Backward]:
        x, extent = self._outputs[layer.source], layer.source.extent
        match layer:
            case layers.Conv():
                return self._convolution(layer)
            case layers.Scale():
                return self._scale(layer)
            case layers.BatchNorm():
                return self._batch_norm(layer)
            case layers.Relu():
                return Fixed(np.maximum(x.q, 0), x.s), lambda g: Fixed(g.q * (x.q > 0), g.s)
            case layers.MaxPool(window=window):
                y, winners = formulas.max_pool(x, window)
                return y, lambda g: formulas.max_pool_backward(g, winners, window, extent)
            case layers.MeanPool(window=window):
                y = formulas.mean_pool(x, window)
                return y, lambda g: formulas.mean_pool_backward(g, window, extent)
        return self.add(layer, x, self._outputs[layer.inputs[1]]), lambda g: g

    def _convolution(self, layer: layers.Conv) -> tuple[Fixed, Backward]:
        x8, w8 = self._rounded[layer.source], self.weights(layer)
        y, bias = formulas.convolve(x8, w8, layer.window), Site(layer, Role.BIAS)
        if isinstance(layer, layers.Dense):
            y = formulas.add_bias(y, self.master(bias))

        def backward(g8: Fixed) -> Fixed:
            self.totals[Site(layer, Role.WEIGHT)] = formulas.weight_gradient(g8, x8, layer.window)
            if isinstance(layer, layers.Dense):
                self.totals[bias] = formulas.channel_sums(g8)
            return formulas.convolve_backward(g8, w8, layer.window, layer.source.extent)

        return y, backward

    def _scale(self, layer: Layer) -> tuple[Fixed, Backward]:
        x8, factor, bias = self._rounded[layer.source], self.weights(layer), Site(layer, Role.BIAS)

        def backward(g8: Fixed) -> Fixed:
            self.totals[Site(layer, Role.WEIGHT)] = formulas.channel_sums(formulas.multiply(g8, x8))
            self.totals[bias] = formulas.channel_sums(g8)
            return formulas.multiply(g8, factor)

        return formulas.add_bias(formulas.multiply(x8, factor), self.master(bias)), backward

    def _batch_norm(self, layer: Layer) -> tuple[Fixed, Backward]:
        z = self.round(Site(layer, Role.INPUT), self._outputs[layer.source])
        statistics = self.statistics(layer, z)

        def backward(g: Fixed) -> Fixed:
            centred = formulas.centre_gradient(g, self._rounded[layer])
            return formulas.multiply(centred, statistics.reciprocal)

        return formulas.normalise(z, statistics), backward


class TrainingStep(Evaluation):
    """It leaves `state` as it was, and fills `next`."""

    def __init__(self, wiring: Wiring, recipe: Recipe, state: State) -> None:
        super().__init__(wiring, recipe, state)
        self.step, self.next = int(state["step"][0]), dict(state)

    def run(self, pixels: Array, classes: Array) -> State:
        gradient, loss = formulas.cross_entropy(self.forward(pixels), classes)
        self.propagate(gradient)
        for site, total in self.totals.items():
            self._update(site, total)
        self._set("loss", self.state["loss"] + loss)
        self._set("step", self.step + 1)
        return self.next

    def propagate(self, gradient: Fixed) -> None:
        arriving = {self.wiring.logits: [gradient]}
        for layer in self.wiring.backward_order:
            g = functools.reduce(formulas.add, arriving.pop(layer))
            if self.wiring.rounds_gradient(layer):
                g = self.round(Site(layer, Role.GRADIENT), g, stochastic=True)
            passed = self.backward[layer](g)
            for source in layer.inputs:
                arriving.setdefault(source, []).append(passed)

    def round(self, site: Site, x: Fixed, stochastic: bool = False) -> Fixed:
        if self.recipe.lags_at(self.step):
            exponent = int(self.state[site.name("target")][0])
        else:
            exponent = fitting_exponent(x, site.limit)
            exponent = min(exponent, site.cap) if site.role is Role.INPUT else exponent
        self._set(site.name("exponent"), exponent)
        if self.recipe.exponents == "lagging":
            self._set(site.name("target"), min(next_target(x, site.limit, exponent), site.cap))
        if not stochastic:
            return requantise(x, site.limit, exponent)
        generator = draws.lfsr_draws if self.recipe.generator == "lfsr" else draws.counter_draws
        key = draws.key(self.recipe.seed, self.step, site.number)
        return requantise(x, site.limit, exponent, generator(key, x.q.size))

    def statistics(self, layer: Layer, z: Fixed) -> Statistics:
        statistics, names = Statistics.of(z), statistics_names(layer)
        running = statistics.fold_into(*(self.state[name] for name in names))
        self.next.update(zip(names, running, strict=True))
        return statistics

    def add(self, layer: Layer, a: Fixed, b: Fixed) -> Fixed:
        total = formulas.add(a, b)
        self._set(Site(layer, Role.SUM).name("exponent"), total.s)
        return total

    def _update(self, site: Site, total: Fixed) -> None:
        momentum, decays = self.state[site.name("momentum")], site.role is Role.WEIGHT
        master, momentum = formulas.descend(
            self.master(site).q, momentum.astype(np.int64), total, self.recipe, self.step, decays
        )
        if self.recipe.weights == "int8":
            master = self.round(site, Fixed(master, MASTER_EXPONENT), stochastic=True).q
        self._set(site.name(), master)
        self._set(site.name("momentum"), momentum)

    def _set(self, name: str, value: Array | int) -> None:
        self.next[name] = np.full_like(self.state[name], value)
