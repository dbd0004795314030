"""A trained network as an ordinary model. Its meaning is the reference's `Evaluation`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from popcnn.data.dataset import RESIZE
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.network import Network
from popcnn.graph.rewriter import drop_unused
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.weights import Weights
from popcnn.integer import layers, numbers
from popcnn.integer.layers import Layer, Role, Site, State, Wiring
from popcnn.integer.numbers import INT8, INT32, PIXEL_EXPONENT, PIXEL_MEAN
from popcnn.integer.recipe import Recipe
from popcnn.integer.reference import Evaluation, Fixed, align, saturate
from popcnn.runtime.model import Model

# Past these, a left shift saturates all but 0, and a right shift gives 0.
_SHIFTS = (-numbers.ADD_LIMIT.bit_length(), 32)
# Past these, a logit would leave float32's range. It then keeps its rank, but not its size.
_LOGIT_EXPONENTS = (-96, 126)


def to_model(wiring: Wiring, recipe: Recipe, state: State) -> Model:
    """It takes pixels, and gives the integer logits times their power of two, as float32."""
    graph = _Exporter(wiring, Evaluation(wiring, recipe, state)).graph()
    scale = math.ldexp(1, -PIXEL_EXPONENT)
    return Model(Network(graph)).with_preprocessing(mean=PIXEL_MEAN, scale=scale, resize=RESIZE)


@dataclass(frozen=True)
class _Tensor:
    """The values (stored - zero) * 2**-s. One with a zero point is stored as `uint8`."""

    name: str
    s: int
    zero: int = 0


class _Exporter:
    """It writes a node for each step of a formula, and leaves their merging to the passes."""

    def __init__(self, wiring: Wiring, evaluation: Evaluation) -> None:
        self._wiring, self._evaluation = wiring, evaluation
        self._vectors = _vectors(wiring)
        self._nodes: list[Node] = []
        self._outputs: dict[Layer, _Tensor] = {}
        self._rounded: dict[Layer, _Tensor] = {}

    def graph(self) -> Graph:
        wiring, (first, *others) = self._wiring, self._wiring.layers
        quantize = ops.Quantize(math.ldexp(1, PIXEL_EXPONENT), PIXEL_MEAN)
        pixels = _Tensor(self._add("input.bytes", quantize, "input"), PIXEL_EXPONENT, PIXEL_MEAN)
        centred = self._align("input.int8", pixels, pixels.s, INT8)
        self._outputs[first] = self._rounded[first] = centred
        for layer in others:
            name = f"{type(layer).__name__.lower()}{layer.index}"
            output = self._layer(name, layer)
            if wiring.rounds_output(layer):
                self._rounded[layer] = self._round(f"{name}.int8", output, Site(layer, Role.OUTPUT))
            self._outputs[layer] = self._rounded[layer] if wiring.is_fork(layer) else output
        logits = self._as_floats(wiring.logits)
        inputs = {"input": TensorType(FLOAT32, (first.channels, *first.extent))}
        return drop_unused(Graph(inputs, tuple(self._nodes), (logits,)))

    def _layer(self, name: str, layer: Layer) -> _Tensor:
        x = self._outputs[layer.source]
        match layer:
            case layers.Conv():
                return self._convolution(name, layer)
            case layers.Scale():
                factors = self._evaluation.weights(layer)
                return self._scale(name, layer, self._rounded[layer.source], factors)
            case layers.BatchNorm():
                return self._batch_norm(name, layer)
            case layers.Relu():
                return _Tensor(self._add(name, _rescale(x, 1, 0, 0, 0, INT32), x.name), x.s)
            case layers.MaxPool(window=window):
                return replace(x, name=self._add(name, ops.MaxPool(window), x.name))
            case layers.MeanPool(window=window):
                return replace(x, name=self._add(name, ops.IntegerMean(window), x.name))
        s = self._evaluation.exponent(Site(layer, Role.SUM))
        terms = [
            self._align(f"{name}.{part}", self._outputs[source], s, numbers.ADD_LIMIT).name
            for part, source in zip(("first", "second"), layer.inputs, strict=True)
        ]
        return _Tensor(self._add(name, ops.Add(layer.channels), *terms), s)

    def _convolution(self, name: str, layer: layers.Conv) -> _Tensor:
        x, weights = self._rounded[layer.source], self._evaluation.weights(layer)
        window = None if layer in self._vectors else layer.window
        convolution = ops.Conv(Weights.of(weights.q.astype(np.int8)), window, zero=x.zero)
        if not isinstance(layer, layers.Dense):
            return _Tensor(self._add(name, convolution, x.name), x.s + weights.s)
        sums = _Tensor(self._add(f"{name}.sums", convolution, x.name), x.s + weights.s)
        return self._scale(name, layer, sums, Fixed(np.array(1), 0))

    def _scale(self, name: str, layer: Layer, x: _Tensor, factors: Fixed) -> _Tensor:
        """x * factors + the layer's biases. A bias of 2 * INT32 already saturates every sum."""
        s = x.s + factors.s
        biases = saturate(align(self._evaluation.master(Site(layer, Role.BIAS)), s), 2 * INT32)
        return _Tensor(self._add(name, _rescale(x, factors.q, biases, 0, -INT32, INT32), x.name), s)

    def _batch_norm(self, name: str, layer: Layer) -> _Tensor:
        z = self._round(f"{name}.int16", self._outputs[layer.source], Site(layer, Role.INPUT))
        statistics = self._evaluation.statistics(layer, Fixed(np.array(0), z.s))
        factors, s = statistics.reciprocal, numbers.NORM_OUTPUT_EXPONENT
        biases, shift = -statistics.mean.q * factors.q, z.s + factors.s - s
        normalise = _rescale(z, factors.q, biases, shift, -INT32, INT32)
        return _Tensor(self._add(name, normalise, z.name), s)

    def _round(self, name: str, x: _Tensor, site: Site) -> _Tensor:
        return self._align(name, x, self._evaluation.exponent(site), site.limit)

    def _align(self, name: str, x: _Tensor, s: int, limit: int) -> _Tensor:
        """An int8 result is stored as `uint8`, with the pixels' zero point."""
        shift, zero = int(np.clip(x.s - s, *_SHIFTS)), PIXEL_MEAN if limit == INT8 else 0
        factor, shift = 1 << max(-shift, 0), max(shift, 0)
        rescale = _rescale(x, factor, zero << shift, shift, zero - limit, zero + limit)
        return _Tensor(self._add(name, replace(rescale, gives_bytes=bool(zero)), x.name), s, zero)

    def _as_floats(self, layer: Layer) -> str:
        x = self._outputs[layer]
        unit = math.ldexp(1, -int(np.clip(x.s, *_LOGIT_EXPONENTS)))
        tables = (np.full(layer.channels, value, np.float32) for value in (unit, -x.zero * unit))
        if layer in self._vectors:
            return self._add("logits", ops.Affine(*tables), x.name)
        flatten = ops.Rearrange((layer.channels,), (layer.channels,), (1,))
        return self._add("logits", flatten, self._add("logits.map", ops.Affine(*tables), x.name))

    def _add(self, name: str, operation: ops.Operation, *operands: str) -> str:
        self._nodes.append(Node(name, operation, operands))
        return name


def _rescale(
    x: _Tensor, factors: ArrayLike, biases: ArrayLike, shift: int, low: int, high: int
) -> ops.Rescale:
    """It takes off the zero point first, and rounds to the nearest."""
    wide = np.array(factors, np.int64, ndmin=1)
    offsets = np.array(biases, np.int64) - x.zero * wide + (1 << shift >> 1)
    return ops.Rescale(wide.astype(np.int32), offsets, shift, low, high)


def _vectors(wiring: Wiring) -> set[Layer]:
    """Dense layers and all that follows. If anything needs a map from one, all stay maps."""
    vectors: set[Layer] = set()
    for layer in wiring.layers:
        if isinstance(layer, layers.Dense):
            vectors.add(layer)
        elif vectors.intersection(layer.inputs):
            if isinstance(layer, layers.Windowed) or not vectors.issuperset(layer.inputs):
                return set()
            vectors.add(layer)
    return vectors
