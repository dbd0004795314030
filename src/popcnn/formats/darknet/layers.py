"""Turns a cfg's sections into a graph: the builder, then what each layer and activation adds."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from popcnn import limits
from popcnn.errors import naming
from popcnn.formats.darknet.cfg import Section
from popcnn.formats.darknet.weights import Weights
from popcnn.graph import operations as ops
from popcnn.graph.builder import GraphBuilder, Tensor, add_operation, build_graph
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.window import Pair

HEADS = ("region", "yolo", "gaussian_yolo")
_GAUSSIAN_FIELDS = 9  # x, y, width and height, each with its uncertainty after it; objectness
# Darknet's sign is +1 only above 0.
_LEAST_POSITIVE = np.finfo(np.float32).smallest_subnormal
_EPSILON = 1e-4  # in the activations that divide by a sum over channels


class Assembly(GraphBuilder):
    """A builder that knows Darknet's layers by their numbers.

    Layer 12's steps are named "layer12.sums" and so on, and its last one "layer12".
    """

    def __init__(
        self, layers: Sequence[Section], shape: Sequence[int], weights: Weights, pad_value: int
    ) -> None:
        super().__init__()
        self.image = self.input(shape, name="input")
        self.weights, self.pad_value = weights, pad_value
        self.joined = {index for section in layers for index in _joined_by(section)}
        self._layers = layers
        self._results: list[Tensor] = []
        self._maps: Counter[str] = Counter()  # how many vectors each layer has reshaped

    def assemble(self) -> Graph:
        names: dict[str, str] = {}
        # An activation takes a number a channel, which no file of weights pays for.
        channels = limits.Tally(limits.CFG_CHANNELS)
        last = self.image
        for section in self._layers:
            with section.locating():
                channels.add(last.shape[0], "with its input, the model")
                result = last = RULES[section.kind](self, section)
                if not result.name.startswith(self.step("")):
                    # Later layers read the original. The copy gives a trace this layer's name.
                    last = self.apply(ops.AsFloat(), "copy", result)
            names[last.name] = f"layer{section.index}"
            self._results.append(result)
        heads = [self._results[s.index] for s in self._layers if s.kind in HEADS]
        with naming(self._layers[0].path):
            graph = build_graph(self, *heads or [last if result is self.image else result])
        nodes = tuple(
            Node(names.get(n.name, n.name), n.operation, tuple(names.get(x, x) for x in n.operands))
            for n in graph.nodes
        )
        return Graph(graph.inputs, nodes, tuple(names[name] for name in graph.outputs))

    def step(self, suffix: str) -> str:
        return f"layer{self._section.index}.{suffix}"

    def apply(self, operation: ops.Operation, suffix: str, *operands: Tensor) -> Tensor:
        return add_operation(self, self.step(suffix), operation, *operands)

    def activate(self, x: Tensor, default: str = "linear") -> Tensor:
        function = self._section.values.get("activation", default)
        if function not in ACTIVATIONS:
            problem = f"popcnn has no activation {function!r}. It has {', '.join(ACTIVATIONS)}"
            raise self._section.error(problem, "activation")
        if isinstance(row := ACTIVATIONS[function], ops.Operation):
            return self.apply(row, function, x)
        return row(self, x, self.step(function))

    def last(self) -> Tensor:
        """The result of the layer before."""
        return self._result(len(self._results) - 1, "") if self._results else self.image

    def last_map(self) -> Tensor:
        return self._as_map(self.last())

    def sources(self, key: str) -> list[Tensor]:
        """The results of the layers that a key lists."""
        return [self._as_map(self._result(index, key)) for index in _listed(self._section, key)]

    @property
    def _section(self) -> Section:
        return self._layers[len(self._results)]

    def _result(self, index: int, key: str) -> Tensor:
        if not 0 <= index < len(self._results):
            problem = f"layer {len(self._results)} reads layer {index}, which is not an earlier one"
            raise self._section.error(problem, key)
        if self._layers[index].kind in HEADS:
            problem = f"it reads the boxes of layer {index}. Route an earlier layer to it"
            raise self._section.error(problem, key)
        return self._results[index]

    def _as_map(self, x: Tensor) -> Tensor:
        if len(x.shape) == 3:
            return x
        stem = self.step("map")
        self._maps[stem] += 1
        return self.reshape(x, (*x.shape, 1, 1), name=f"{stem}{self._maps[stem]}")


def _listed(section: Section, key: str) -> list[int]:
    return [at + section.index if at < 0 else at for at in section.integers(key)]


def _joined_by(section: Section) -> list[int]:
    """The layers whose `bin_output` Darknet turns off, since this one needs their floats."""
    if section.kind == "route":
        return _listed(section, "layers")
    if section.kind in ("shortcut", "scale_channels", "sam"):
        return [section.index - 1, _listed(section, "from")[0]]
    return []


# One function for each kind of section. It adds steps, and returns the last


def _convolutional(net: Assembly, section: Section) -> Tensor:
    x, count, size = net.last_map(), section.integer("filters", 1), section.integer("size", 1)
    stride, xnor = _strides(section), section.flag("xnor")
    padding = size // 2 if section.flag("pad") else section.integer("padding", 0, least=0)
    dilation = section.integer("dilation", 1) if size > 1 else 1
    groups = 1 if xnor else max(section.integer("groups", 1, least=0), 1)
    if x.shape[0] % groups or count % groups:
        problem = f"{groups} groups do not divide {x.shape[0]} input channels and {count} filters"
        raise section.error(problem, "groups")
    if dilation > 1 and (xnor or 2 * padding != size - 1):
        raise section.error("Darknet dilates only odd sizes, with pad=1 and no xnor", "dilation")
    if xnor and stride[0] != stride[1]:
        raise section.error("Darknet runs xnor=1 only with equal strides", "xnor")
    depth, norm = x.shape[0] // groups, section.flag("batch_normalize") or section.flag("cbn")
    weights, biases = net.weights.filters(section, count, depth * size**2, norm)
    filters, sums = weights.reshape(count, depth, size, size), net.step("sums")
    if not xnor:
        padding *= dilation
        x = net.conv(
            x,
            filters,
            biases,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            name=sums,
        )
        return net.activate(x, "logistic")
    x = net.sign(x, _LEAST_POSITIVE, name=net.step("bits"))
    x = net.binary_conv(
        x, filters > 0, stride=stride, padding=padding, pad_value=net.pad_value, name=sums
    )
    x = net.affine(x, np.abs(weights).mean(1, np.float64), biases, name=net.step("scaled"))
    # Darknet drops the activation where only a sign will see it.
    only_binarized = section.flag("bin_output") and section.index not in net.joined
    return x if only_binarized else net.activate(x, "logistic")


def _connected(net: Assembly, section: Section) -> Tensor:
    x, count, norm = net.last(), section.integer("output", 1), section.flag("batch_normalize")
    weights, biases = net.weights.filters(section, count, math.prod(x.shape), norm)
    return net.activate(net.dense(x, weights, biases, name=net.step("sums")), "logistic")


def _batchnorm(net: Assembly, section: Section) -> Tensor:
    x = net.last()
    return net.affine(x, *net.weights.norm(section, x.shape[0]), name=net.step("scaled"))


def _pool(net: Assembly, section: Section) -> Tensor:
    size = section.integer("size", section.integer("stride", 1))
    total = section.integer("padding", size - 1, least=0)
    before, after = total // 2, total - total // 2
    x, stride, name = net.last_map(), _strides(section), net.step("pooled")
    padding = (before, before, after, after)
    if section.kind == "maxpool":
        return net.max_pool(x, size, stride=stride, padding=padding, name=name)
    return net.mean_pool(x, size, stride=stride, padding=padding, count_padding=False, name=name)


def _route(net: Assembly, section: Section) -> Tensor:
    groups, group = section.integer("groups", 1), section.integer("group_id", 0, least=0)
    if group >= groups:
        raise section.error(f"group_id counts from 0, so it must be below {groups}", "group_id")
    parts = net.sources("layers")
    for number, x in enumerate(parts if groups > 1 else []):
        count, left_over = divmod(x.shape[0], groups)
        if left_over:
            raise section.error(f"{groups} groups do not divide {x.shape[0]} channels", "groups")
        name = net.step(f"part{number}")
        parts[number] = net.slice(x, group * count, (group + 1) * count, name=name)
    return net.concatenate(*parts, name=net.step("joined")) if len(parts) > 1 else parts[0]


def _shortcut(net: Assembly, section: Section) -> Tensor:
    x = net.last_map()
    for number, source in enumerate(net.sources("from")):
        step = source.shape[2] // x.shape[2]
        # Darknet's ResNets were trained on every second pixel of a larger shortcut.
        if step > 1 and source.shape[1:] == (x.shape[1] * step, x.shape[2] * step):
            source = net.max_pool(source, 1, stride=step, name=net.step(f"sampled{number}"))
        channels = min(x.shape[0], source.shape[0])
        x = net.add(x, source, channels=channels, name=net.step(f"total{number or ''}"))
    return net.activate(x)


def _gate(net: Assembly, section: Section) -> Tensor:
    source, *others = net.sources("from")
    if others:
        raise section.error("from takes one layer", "from")
    return net.activate(net.multiply(source, net.last_map(), name=net.step("gated")))


def _upsample(net: Assembly, section: Section) -> Tensor:
    x, scale = net.last_map(), section.number("scale", 1.0)
    x = x if scale == 1 else net.affine(x, scale, name=net.step("scaled"))
    return net.upsample(x, section.integer("stride", 2), name=net.step("repeated"))


def _reorg(net: Assembly, section: Section) -> Tensor:
    move = net.reorg if section.kind == "reorg" else net.space_to_depth
    return move(net.last_map(), section.integer("stride", 1), name=net.step("moved"))


def _crop(net: Assembly, section: Section) -> Tensor:
    x = net.last_map()
    rows, columns = section.integer("crop_height", 1), section.integer("crop_width", 1)
    channels, height, width = x.shape
    if rows > height or columns > width:
        raise section.error(f"it cannot cut {rows}x{columns} pixels from {height}x{width}")
    shape, corner = (channels, rows, columns), (height - rows) // 2 * width + (width - columns) // 2
    x = net.apply(ops.Rearrange(shape, shape, (height * width, width, 1), corner), "centre", x)
    return x if section.flag("noadjust") else net.affine(x, 2, -1, name=net.step("scaled"))


def _softmax(net: Assembly, section: Section) -> Tensor:
    x, temperature = net.last(), section.number("temperature", 1.0)
    if temperature <= 0:
        raise section.error(f"temperature must be positive, not {temperature}", "temperature")
    x = x if temperature == 1 else net.affine(x, 1 / temperature, name=net.step("scaled"))
    x = x if len(x.shape) == 1 else net.reshape(x, math.prod(x.shape), name=net.step("flat"))
    return net.softmax(x, name=net.step("shares"))


def _head(net: Assembly, section: Section) -> Tensor:
    x, classes, total = net.last_map(), section.integer("classes", 20), section.integer("num", 1)
    sizes = section.numbers("anchors")
    mask = section.integers("mask") if "mask" in section.values else range(total)
    fields = _GAUSSIAN_FIELDS if section.kind == "gaussian_yolo" else BOX_FIELDS
    if len(mask) * (fields + classes) != x.shape[0]:
        raise section.error(
            f"{len(mask)} anchors x ({fields} + {classes} classes) need "
            f"filters={len(mask) * (fields + classes)} in the layer before, "
            f"which has {x.shape[0]}",
            "classes",
        )
    if min(mask) < 0 or max(mask) >= min(total, len(sizes) // 2):
        raise section.error(
            f"it uses anchors {min(mask)} to {max(mask)}, counted from 0, but num is {total} and "
            f"anchors has {len(sizes) // 2} pairs",
            "anchors",
        )
    # Anchors are in cells for [region], and in the input's pixels for [yolo].
    if section.kind == "region":
        units, scores = x.shape, "softmax" if section.flag("softmax") else "linear"
    elif section.kind == "gaussian_yolo":
        x, units, scores = _with_uncertainty_in_scores(net, x, len(mask)), net.image.shape, "linear"
    else:
        units, scores = net.image.shape, "linear" if section.flag("new_coords") else "sigmoid"
    return net.decode_boxes(
        x,
        [(sizes[2 * at] / units[2], sizes[2 * at + 1] / units[1]) for at in mask],
        class_scores=scores,
        scale_xy=section.number("scale_x_y", 1.0),
        squared=section.flag("new_coords"),
        name=net.step("boxes"),
    )


def _with_uncertainty_in_scores(net: Assembly, x: Tensor, anchors: int) -> Tensor:
    """A plain head's fields. Each class's probability is times 1 less the mean uncertainty."""
    rows = np.arange(x.shape[0], dtype=np.int32).reshape(anchors, -1)
    shares = net.sigmoid(x, name=net.step("shares"))
    uncertainties = rows[:, 1:_GAUSSIAN_FIELDS:2].repeat(rows.shape[1], axis=0)
    mean = ops.Resample(0, uncertainties, np.full(uncertainties.shape, 1 / 4, np.float32))
    certainty = net.affine(
        net.apply(mean, "uncertainty", shares), -1, 1, name=net.step("certainty")
    )
    scores = net.multiply(certainty, shares, name=net.step("scores"))
    fields = np.hstack([rows[:, :_GAUSSIAN_FIELDS:2], rows[:, _GAUSSIAN_FIELDS:] + x.shape[0]])
    joined = net.concatenate(x, scores, name=net.step("joined"))
    return net.apply(ops.Resample(0, fields.reshape(-1, 1)), "fields", joined)


def _strides(section: Section) -> Pair:
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


RULES: dict[str, Callable[[Assembly, Section], Tensor]] = {
    "convolutional": _convolutional,
    "connected": _connected,
    "batchnorm": _batchnorm,
    "activation": lambda net, _: net.activate(net.last()),
    "avgpool": lambda net, _: net.global_pool(net.last_map(), name=net.step("pooled")),
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "crop": _crop,
    "softmax": _softmax,
    **dict.fromkeys(("maxpool", "local_avgpool"), _pool),
    **dict.fromkeys(("scale_channels", "sam"), _gate),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    **dict.fromkeys(HEADS, _head),
    **dict.fromkeys(("dropout", "cost", "empty"), lambda net, _: net.last()),
}


# Darknet's activations. The constants are those of its source


def _ramp(net: Assembly, x: Tensor, name: str) -> Tensor:
    return net.leaky_relu(net.affine(x, 1.1, name=net.step("raised")), 0.1 / 1.1, name=name)


def _loggy(net: Assembly, x: Tensor, name: str) -> Tensor:
    return net.tanh(net.affine(x, 0.5, name=net.step("halved")), name=name)


def _elu(net: Assembly, x: Tensor, name: str, alpha: float = 1.0) -> Tensor:
    power = net.apply(ops.Activation("exp"), "power", net.apply(ops.Clip(None, 0.0), "negative", x))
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
    flat = net.apply(ops.Activation("floor"), "flat", net.affine(x, 0.5, name=net.step("halved")))
    rising = net.add(net.affine(flat, -1, -1, name=net.step("drop")), x, name=net.step("rising"))
    return net.apply(ops.Combine("maximum"), "stair", rising, flat)


def _over_channels(net: Assembly, x: Tensor, summed: bool) -> Tensor:
    """In every channel, the sum of the pixel's channels, or else their largest."""
    channels = np.arange(x.shape[0], dtype=np.int32)[None]
    weights = np.ones(channels.shape, np.float32) if summed else None
    one = net.apply(ops.Resample(0, channels, weights), "reduced", x)
    return net.apply(ops.Resample(0, np.zeros((x.shape[0], 1), np.int32)), "spread", one)


def _normalize(net: Assembly, x: Tensor, name: str) -> Tensor:
    x = net.relu(x, name=net.step("positive"))
    total = net.affine(_over_channels(net, x, summed=True), 1, _EPSILON, name=net.step("divisor"))
    return net.apply(ops.Combine("divide"), "normalized", x, total)


def _channel_softmax(net: Assembly, x: Tensor, name: str) -> Tensor:
    """One more channel puts the epsilon into the sum."""
    positions = np.array([*range(x.shape[0]), OUTSIDE], np.int32)[:, None]
    padded = net.apply(ops.Resample(0, positions, fill=math.log(_EPSILON)), "padded", x)
    return net.slice(net.softmax(padded, name=net.step("shares")), 0, x.shape[0], name=name)


def _channel_softmax_maxval(net: Assembly, x: Tensor, name: str) -> Tensor:
    lowered = net.apply(ops.Combine("subtract"), "lowered", x, _over_channels(net, x, summed=False))
    return _channel_softmax(net, lowered, name)


# A row is one operation, or a function that adds steps and takes a name for the last one.
ACTIVATIONS: dict[str, ops.Operation | Callable[[Assembly, Tensor, str], Tensor]] = {
    "linear": lambda net, x, name: x,
    "leaky": lambda net, x, name: net.leaky_relu(x, 0.1, name=name),
    "revleaky": lambda net, x, name: net.leaky_relu(x, 0.1, name=name),  # only its gradient differs
    "relie": lambda net, x, name: net.leaky_relu(x, 0.01, name=name),
    "ramp": _ramp,
    "relu": ops.Clip(0.0, None),
    "relu6": ops.Clip(0.0, 6.0),
    "hardtan": ops.Clip(-1.0, 1.0),
    "lhtan": functools.partial(_leaky_step, low=0, high=1, slope=0.001),
    "plse": functools.partial(_leaky_step, low=-4, high=4, slope=0.01),
    "stair": _stair,
    "logistic": ops.Activation("sigmoid"),
    "loggy": _loggy,
    "tanh": ops.Activation("tanh"),
    "swish": ops.Activation("swish"),
    "silu": ops.Activation("swish"),  # in cfgs that PyTorch trained
    "mish": ops.Activation("mish"),
    "hard_mish": _hard_mish,
    "elu": _elu,
    "selu": _selu,
    "gelu": _gelu,
    "normalize_channels": _normalize,
    "normalize_channels_softmax": _channel_softmax,
    "normalize_channels_softmax_maxval": _channel_softmax_maxval,
}
