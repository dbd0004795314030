"""The public `Model`, and the `Builder` that makes one layer by layer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from popcnn.errors import ModelError, naming
from popcnn.files import EXPORT_SUFFIXES
from popcnn.formats.readers import OTHER_ENDINGS
from popcnn.graph.builder import GraphBuilder, Tensor, build_graph
from popcnn.graph.file import network_bytes, network_from_bytes, write_network
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import DEFAULT_FILL, DEFAULT_SCALE, Preprocessing
from popcnn.runtime.devices import open_backend
from popcnn.runtime.engine import Engine

if TYPE_CHECKING:
    from onnx import ModelProto

    from popcnn.runtime.exporting import Export

# `load` or a linker would take such a file for another kind.
_OTHER_FORMATS = (*OTHER_ENDINGS, *EXPORT_SUFFIXES)


def model_from_onnx(
    proto: ModelProto,
    *,
    name: str,
    input_shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    zero_sign: int | None = None,
) -> Model:
    """As `load`, for a model in memory. `name` stands for it in errors."""
    from popcnn.formats.onnx import import_onnx

    return Model(recognized(import_onnx(proto, name, input_shape), name, zero_sign))


def recognized(network: Network, name: str, zero_sign: int | None) -> Network:
    """ONNX writes binary and int8 layers as float arithmetic, in which recognition finds them."""
    from popcnn.transforms.recognize import recognize

    with naming(name):
        return replace(network, graph=recognize(network.graph, zero_sign))


class Model:
    """A network with its weights, from `load` or a `Builder`. It never changes."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Each input's shape, without the batch."""
        return tuple(source.shape for source in self._network.graph.inputs.values())

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        graph = self._network.graph
        return tuple(graph.types[name].shape for name in graph.outputs)

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self._network.preprocessing

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self._network.labels

    def with_preprocessing(
        self,
        *,
        mean: ArrayLike = 0.0,
        scale: ArrayLike = DEFAULT_SCALE,
        resize: str | None = None,
        interpolation: str = "antialiased",
        bgr: bool = False,
        fill: float = DEFAULT_FILL,
        crop_fraction: float | None = None,
    ) -> Model:
        """A model that also takes `uint8` NHWC pixels, as `(pixel - mean) * scale`.

        `mean` and `scale` are one number, or one a channel in RGB order. `resize` is how images
        of another size are fitted: "stretch", "crop" or "letterbox", whose bars are the grey
        `fill`. With a `crop_fraction`, "crop" and "stretch" keep that much of each side, as timm
        does. `interpolation` is Pillow's "antialiased" or "bicubic", or the bilinear "half_pixel",
        "align_corners" or "asymmetric". `bgr` says that the network wants blue first; the caller's
        pixels stay RGB. A network that took NHWC floats, as one from Keras does, then takes NCHW
        floats like any other.
        """
        preprocessing = Preprocessing.from_arguments(
            mean, scale, resize, interpolation, bgr, fill, crop_fraction
        )
        return Model(self._network.with_preprocessing(preprocessing))

    def with_head(self, name: str) -> Model:
        """A detector that reads the outputs as "yolov5", "yolov8", "yolox", "nanodet" or "final".

        It has that family's preprocessing, unless this model has its own. An engine's outputs stay
        as they are, and a `Detector` gives the boxes.
        """
        return Model(self._network.with_head(name))

    def with_labels(self, labels: Iterable[str]) -> Model:
        """A model whose classes have these names."""
        if isinstance(labels, str | bytes | os.PathLike):
            raise ModelError(f"labels is a list of names, one a class, not {labels!r}")
        return Model(replace(self._network, labels=tuple(map(str, labels))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.popcnn` file. If that fails, an earlier file at `path` stays as it was."""
        if Path(path).name.lower().endswith(_OTHER_FORMATS):
            raise ModelError(
                f"cannot save {path}: save writes popcnn's own format, so end the name in .popcnn. "
                f"model.export writes .o and .wasm files, and the command popcnn export also .onnx"
            )
        write_network(self._network, Path(path))

    def export(self, path: str | os.PathLike[str], target: str | None = None) -> Export:
        """Writes an object file such as `net.o`, and `net.h` beside it, for C and C++ programs.

        `target` is a name such as "x86-64-v3" or "aarch64". The default, "native", is this CPU.
        A path such as `net.wasm` gets a WebAssembly module, which a page can load.
        """
        from popcnn.runtime.exporting import export_object

        return export_object(self._network, Path(path), target)

    def compile(
        self, device: str = "auto", threads: int | None = None, *, precision: str = "float32"
    ) -> Engine:
        """An engine on "cpu", "cuda", "cuda:N" or "reference"; "auto" takes a GPU if it can.

        `threads` is for the CPU, and defaults to the cores that this process may use.
        `precision="fp16"` lets a GPU store and multiply the float layers' values as float16.
        `precision="bf16"` lets a CPU with AVX-512 BF16 multiply them as bfloat16.
        """
        return Engine(self._network, open_backend(device, threads, precision))

    def __getstate__(self) -> bytes:
        """A pickle holds the model's file, which later versions of popcnn can read too."""
        return network_bytes(self._network)

    def __setstate__(self, content: bytes) -> None:
        self._network = network_from_bytes(content)

    def __repr__(self) -> str:
        return f"<popcnn.Model {self.input_shapes} -> {self.output_shapes}>"


def network_of(model: Model) -> Network:
    """For popcnn's own modules. A `Network` is no part of the public API."""
    return model._network


class Builder(GraphBuilder):
    """Builds a model layer by layer. Each method takes tensors and returns a new one.

    >>> builder = Builder()
    >>> x = builder.input((3, 32, 32))
    >>> x = builder.sign(builder.binary_conv(x, filters, padding=1), thresholds)
    >>> model = builder.build(builder.binary_dense(x, weights))
    """

    def build(self, *outputs: Tensor) -> Model:
        return Model(Network(build_graph(self, *outputs)))
