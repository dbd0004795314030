"""`load`: from a file or a name to a model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from popcnn.errors import naming
from popcnn.formats import Progress
from popcnn.formats.readers import Options, is_onnx, read_model
from popcnn.graph.arguments import integers
from popcnn.graph.network import Network
from popcnn.limits import reporting_memory
from popcnn.runtime.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    input_shape: Sequence[int] | None = None,
    pad_value: int | None = None,
    zero_sign: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Reads `.popcnn` or ONNX; or, with `weights`, a Darknet `.cfg`, an SBNN `.toml` or a name.

    For ONNX or a cfg, `input_shape=(C, H, W)` replaces its own size. `pad_value` is what a cfg's
    `xnor=1` layers pad with: -1 as Darknet's inference does (the default), or 0 as its training
    does. `zero_sign`, +1 or -1, is what ONNX's `Sign` gives for 0, so that one bit holds it.
    `progress(done, total)` is called with counts of bytes while `weights` is read.
    """
    name, weights = os.fspath(source), None if weights is None else Path(weights)
    shape = None if input_shape is None else integers(input_shape, "input_shape")
    with reporting_memory(f"load {name}"):
        network = read_model(name, Options(weights, shape, pad_value, zero_sign, progress))
        return Model(_recognized(network, name, zero_sign) if is_onnx(Path(name)) else network)


def model_from_onnx(
    proto: ModelProto,
    *,
    name: str,
    input_shape: Sequence[int] | None = None,
    zero_sign: int | None = None,
) -> Model:
    """As `load`, for a model in memory. `name` stands for it in errors."""
    from popcnn.formats.onnx import import_onnx

    return Model(_recognized(import_onnx(proto, name, input_shape), name, zero_sign))


def _recognized(network: Network, name: str, zero_sign: int | None) -> Network:
    """ONNX writes binary and int8 layers as float arithmetic, in which recognition finds them."""
    from popcnn.transforms.recognize import recognize

    with naming(name):
        return replace(network, graph=recognize(network.graph, zero_sign))
