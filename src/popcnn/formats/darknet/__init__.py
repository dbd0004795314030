"""Darknet networks: layers in a `.cfg` file, and their values in a `.weights` file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from popcnn.errors import ModelError, naming
from popcnn.formats import Progress
from popcnn.formats.darknet.cfg import Section, read_cfg
from popcnn.formats.darknet.layers import HEADS, Assembly
from popcnn.formats.darknet.weights import Weights, WeightsFile
from popcnn.graph.boxes import DISTANCE_POWER
from popcnn.graph.graph import Graph
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import DEFAULT_SCALE, Preprocessing
from popcnn.graph.tensor import FLOAT32, TensorType

_IMAGE_CHANNELS = (1, 3)


def read_darknet(
    cfg: Path,
    weights: Path | None,
    input_shape: Sequence[int] | None = None,
    pad_value: int | None = None,
    progress: Progress | None = None,
) -> Network:
    net, layers = read_cfg(cfg)
    if weights is None:
        return build_network(net, layers, Weights(), input_shape, pad_value)
    try:
        with weights.open("rb") as file:
            values = WeightsFile(file, progress)
            network = build_network(net, layers, values, input_shape, pad_value)
            values.finish(layers[-1])
    except OSError as error:
        raise ModelError(f"cannot read {weights}: {error.strerror or error}") from None
    return network


def build_network(
    net: Section,
    layers: Sequence[Section],
    weights: Weights,
    input_shape: Sequence[int] | None = None,
    pad_value: int | None = None,
) -> Network:
    if pad_value not in (None, -1, 0):
        raise ModelError(f"the pad value of xnor layers is -1 or 0, not {pad_value!r}")
    if input_shape is not None and len(input_shape) != 3:
        raise ModelError(f"the input shape is (channels, height, width), not {input_shape}")
    if input_shape is None:
        input_shape = tuple(map(net.integer, ("channels", "height", "width")))
        with net.locating():
            TensorType(FLOAT32, input_shape)  # checks the size limit
    fill = -1 if pad_value is None else pad_value
    graph = Assembly(layers, input_shape, weights, fill).assemble()
    preprocessing, distance_power = _preprocessing(net, graph), _distance_power(layers)
    with naming(net.path):
        return Network(graph, preprocessing, distance_power=distance_power)


def _distance_power(layers: Sequence[Section]) -> float | None:
    """As in `darknet detector test`, the last head's `nms_kind` holds for the boxes of all."""
    heads = [section for section in layers if section.kind in HEADS]
    if not heads or heads[-1].kind == "region":
        return None
    kind = heads[-1].values.get("nms_kind")
    if kind == "diounms":
        return heads[-1].number("beta_nms", DISTANCE_POWER)
    # Darknet suppresses by plain IoU for cornersnms, and for any word that it does not know.
    return DISTANCE_POWER if kind == "greedynms" else None


def _preprocessing(net: Section, graph: Graph) -> Preprocessing | None:
    if graph.types["input"].channels not in _IMAGE_CHANNELS:
        return None
    output = graph.types[graph.outputs[0]]
    if output.size == output.channels and len(output.shape) <= 3:
        # As `darknet classifier predict` does. For a square input, that is the usual crop.
        height, width = graph.types["input"].extent
        resize = "crop" if height == width else "darknet_crop"
    else:
        resize = "letterbox" if net.flag("letter_box") else "stretch"
    return Preprocessing((0.0,), (DEFAULT_SCALE,), resize, "align_corners")
