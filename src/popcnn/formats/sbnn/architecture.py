"""An SBNN architecture: its layers as a TOML file states them, and with their shapes resolved."""

from __future__ import annotations

import difflib
import math
import reprlib
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.formats import read_text
from popcnn.graph.network import require_one_label_a_class
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.window import Pair, Window

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Shape = tuple[int, ...]


# A layer as its author states it. The field names are the keys of a `[[layer]]` in TOML


@dataclass(frozen=True)
class Conv:
    """Binary filters, then the shortcut, the threshold and the pool, in that order."""

    channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Literal["same", "valid"] = "same"
    pool: Pair | None = None
    save_shortcut: bool = False
    add_shortcut: bool = False
    shortcut_channels: int | None = None  # by default, all that were saved
    shortcut_pool: bool | None = None  # by default, if the saved map is the larger


@dataclass(frozen=True)
class Dense:
    channels: int


@dataclass(frozen=True)
class Output:
    """A dense layer with float results, and no threshold."""

    channels: int
    scale_bias: bool = True


LayerOptions = Conv | Dense | Output


# The same, resolved


@dataclass(frozen=True)
class Architecture:
    """It is checked when it is made, so it can always be assembled."""

    input_shape: Shape
    options: tuple[LayerOptions, ...]
    labels: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    layers: tuple[Layer, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        source = TensorType(FLOAT32, self.input_shape)
        object.__setattr__(self, "layers", _resolve(self.input_shape, self.options))
        require_one_label_a_class(self.labels, self.layers[-1].channels)
        if self.preprocessing:
            self.preprocessing.normalize([source])


@dataclass(frozen=True)
class Layer:
    """Shapes are (C, H, W) or (C,)."""

    name: str
    options: LayerOptions
    input_shape: Shape
    sums_shape: Shape
    window: Window | None = None  # of a convolution
    shortcut: Shortcut | None = None  # the one that it adds
    pool: Window | None = None  # its `pad_after` completes partial windows

    @property
    def channels(self) -> int:
        return self.options.channels

    @property
    def saves_shortcut(self) -> bool:
        return isinstance(self.options, Conv) and self.options.save_shortcut

    @property
    def output_shape(self) -> Shape:
        if self.pool is None:
            return self.sums_shape
        return (self.channels, *self.pool.output_extent(_extent(self.sums_shape)))

    @property
    def filter_shape(self) -> tuple[int, int, int]:
        """Height, width and channels of one filter. A dense layer's covers its whole input."""
        taps = self.window.size if self.window else _extent(self.input_shape)
        return (*taps, self.input_shape[0])

    @property
    def fan_in(self) -> int:
        return math.prod(self.filter_shape)

    @property
    def vectors(self) -> tuple[str, ...]:
        """What follows the weights in the file, with one number a channel each."""
        if isinstance(self.options, Output):
            return ("scales", "biases") if self.options.scale_bias else ()
        return ("thresholds",)


@dataclass(frozen=True)
class Shortcut:
    source: str  # the name of the layer that saved it
    channels: int
    pool: Window | None  # applied to the saved map first


def _resolve(shape: Shape, stated: Sequence[LayerOptions]) -> tuple[Layer, ...]:
    limits.TOML_LAYERS.require(len(stated))
    layers: list[Layer] = []
    counts: Counter[type] = Counter()
    saved = None
    for number, options in enumerate(stated, 1):
        counts[type(options)] += 1
        stem = "conv" if isinstance(options, Conv) else "dense"
        name = "output" if isinstance(options, Output) else f"{stem}{counts[type(options)]}"
        with naming(f"layer {number} ({name})"):
            if isinstance(options, Output) and number < len(stated):
                raise ModelError('only the last layer can be the output. Give it type = "dense"')
            if isinstance(options, Conv):
                layer = _convolution(name, options, shape, saved)
            else:
                layer = Layer(name, options, shape, (options.channels,))
            TensorType(FLOAT32, layer.sums_shape)  # checks the size limit
            limits.SUM_TERMS.require(layer.fan_in, "each of its sums")
        layers.append(layer)
        shape, saved = layer.output_shape, layer if layer.saves_shortcut else saved
    if not counts[Output]:
        raise ModelError('it has no output layer. End it with a [[layer]] of type = "output"')
    return tuple(layers)


def _convolution(name: str, conv: Conv, shape: Shape, saved: Layer | None) -> Layer:
    if len(shape) != 3:
        raise ModelError(
            f"a convolution needs a map, but its input is a vector of {shape[0]} values. "
            f"Put convolutions before dense layers, on an input of [channels, height, width]"
        )
    window = Window(conv.kernel, conv.stride)
    if conv.padding == "same":
        axes = zip(_extent(shape), conv.kernel, conv.stride, strict=True)
        (top, bottom), (left, right) = (_same_padding(*axis) for axis in axes)
        window = Window(conv.kernel, conv.stride, (top, left), (bottom, right))
    extent = window.output_extent(_extent(shape))
    pool = _pool(conv.pool, extent) if conv.pool and conv.pool != (1, 1) else None
    shortcut = _shortcut(conv, extent, saved)
    return Layer(name, conv, shape, (conv.channels, *extent), window, shortcut, pool)


def _same_padding(length: int, kernel: int, stride: int) -> Pair:
    """Before and after, by SBNN's rule, which is not TensorFlow's."""
    before = (length // stride * stride + kernel - length) >> 1
    if before < 0:
        raise ModelError(
            f'"same" padding would be {before} for a kernel of {kernel} and a stride of {stride} '
            f'on {length} pixels. Use a larger kernel, a smaller stride or padding = "valid"'
        )
    last_start = (length - 1) // stride * stride - before
    return before, max(last_start + kernel - length, 0)


def _pool(size: Pair, extent: Pair) -> Window:
    size = min(size[0], extent[0]), min(size[1], extent[1])  # a larger window sees no more
    return Window(size, size).with_partial_windows(extent)


def _shortcut(conv: Conv, extent: Pair, saved: Layer | None) -> Shortcut | None:
    if not conv.add_shortcut:
        if conv.shortcut_channels is not None or conv.shortcut_pool:
            raise ModelError("shortcut_channels and shortcut_pool need add_shortcut = true")
        return None
    if saved is None:
        raise ModelError("it adds a shortcut, but no earlier layer has save_shortcut = true")
    channels = saved.channels if conv.shortcut_channels is None else conv.shortcut_channels
    if channels > (most := min(saved.channels, conv.channels)):
        raise ModelError(
            f"it adds {channels} channels of the {saved.channels} that {saved.name} saved to its "
            f"own {conv.channels}. Set shortcut_channels to at most {most}"
        )
    height, width = _extent(saved.sums_shape)
    larger = height > extent[0] or width > extent[1]
    pooled = larger if conv.shortcut_pool is None else conv.shortcut_pool
    pool = _pool((2, 2), (height, width)) if pooled else None
    added = pool.output_extent((height, width)) if pool else (height, width)
    if added != extent:
        after_pool = f" ({added[0]}x{added[1]} when pooled)" if pool else ""
        raise ModelError(
            f"its sums are {extent[0]}x{extent[1]}, but the shortcut from {saved.name} is "
            f"{height}x{width}{after_pool}. Check the strides, the padding and shortcut_pool"
        )
    return Shortcut(saved.name, channels, pool)


def _extent(shape: Shape) -> Pair:
    return TensorType(FLOAT32, shape).extent


# The TOML file. A key that is misspelt is an error, never a default


def read_architecture(path: Path) -> Architecture:
    text = read_text(path)
    limits.TOML_DOTS.require(text.count("."), str(path))  # `a.b.c` takes quadratic memory
    try:
        document = tomllib.loads(text)
        _require_64_bits(document)
    except (RecursionError, ValueError) as error:
        raise ModelError(f"{path} is not valid TOML: {error}") from None
    with naming(path):
        return _architecture(document)


def _require_64_bits(value: Any) -> None:
    """TOML's own range. The parser takes integers that Python then refuses to print."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _require_64_bits(item)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("it has an integer of more than 64 bits")


def _architecture(document: Mapping[str, Any]) -> Architecture:
    _check_keys(document, ("input", "labels", "preprocess", "layer"), ("input", "layer"))
    shape, tables, labels = document["input"], document["layer"], document.get("labels")
    if not (_is_list(shape, int) and len(shape) in (1, 3) and min(shape) >= 1):
        raise _wrong_value("input", "[channels, height, width]", shape)
    if not _is_list(tables, dict):
        raise ModelError("each layer starts with [[layer]], in double brackets")
    if labels is not None and not _is_list(labels, str, int):
        raise _wrong_value("labels", 'a list of names, such as ["cat", "dog"]', labels)
    return Architecture(
        tuple(shape),
        tuple(_layer(number, table) for number, table in enumerate(tables, 1)),
        None if labels is None else tuple(map(str, labels)),
        _preprocessing(document["preprocess"]) if "preprocess" in document else None,
    )


def _preprocessing(table: Any) -> Preprocessing:
    if not isinstance(table, dict):
        raise _wrong_value("preprocess", "a table that starts with [preprocess]", table)
    with naming("[preprocess]"):
        _check_keys(table, [field.name for field in fields(Preprocessing)], ())
        return Preprocessing.from_arguments(**table)


def _layer(number: int, table: Mapping[str, Any]) -> LayerOptions:
    with naming(f"layer {number}"):
        if "type" not in table:
            _check_keys(table, ["type", *_READERS], ["type"])
        layer_type = _LAYER_TYPES[_choice("type", table["type"], _LAYER_TYPES)]
        keys = fields(layer_type)
        required = [field.name for field in keys if field.default is MISSING]
        _check_keys(table, ["type", *(field.name for field in keys)], required)
        values = {key: _READERS[key](key, table[key]) for key in table if key != "type"}
        return layer_type(**values)


def _check_keys(table: Collection[str], known: Collection[str], required: Collection[str]) -> None:
    for key in table:
        if key in known:
            continue
        if key in ("input", "labels"):
            remedy = "Move it above the first line in brackets"
        elif close := difflib.get_close_matches(key.lower(), known, n=1):
            remedy = f"Did you mean {close[0]!r}?"
        else:
            remedy = f"The keys here are {', '.join(known)}"
        raise ModelError(f"unknown key {reprlib.repr(key)}. {remedy}")
    for key in required:
        if key not in table:
            raise ModelError(f"the key {key!r} is missing")


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise _wrong_value(key, "a whole number, at least 1", value)
    return value


def _pair(key: str, value: Any) -> Pair:
    pair = value if isinstance(value, list) else [value, value]
    if not (_is_list(pair, int) and len(pair) == 2 and min(pair) >= 1):
        raise _wrong_value(key, "a whole number or [vertical, horizontal], at least 1", value)
    return pair[0], pair[1]


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong_value(key, "true or false, without quotes", value)
    return value


def _choice(key: str, value: Any, choices: Collection[str]) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise _wrong_value(key, " or ".join(f'"{choice}"' for choice in choices), value)
    return word


def _is_list(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)


def _wrong_value(key: str, wanted: str, value: Any) -> ModelError:
    return ModelError(f"{key} must be {wanted}, not {reprlib.repr(value)}")


_LAYER_TYPES: Mapping[str, type[LayerOptions]] = {"conv": Conv, "dense": Dense, "output": Output}
_READERS: Mapping[str, Callable[[str, Any], Any]] = {
    "channels": _count,
    "kernel": _pair,
    "stride": _pair,
    "padding": lambda key, value: _choice(key, value, ("same", "valid")),
    "pool": _pair,
    "save_shortcut": _flag,
    "add_shortcut": _flag,
    "shortcut_channels": _count,
    "shortcut_pool": _flag,
    "scale_bias": _flag,
}
