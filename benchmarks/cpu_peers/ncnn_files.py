"""Converts ONNX files for ncnn. A model is a `.param` file, with its weights in a `.bin` file."""

from __future__ import annotations

import io
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ncnn
import numpy as np
import pnnx

# For the layers with weights, the keys of their `bias_term` and `weight_data_size`.
_WEIGHT_KEYS = {
    "Convolution": ("5", "6"),
    "ConvolutionDepthWise": ("5", "6"),
    "InnerProduct": ("1", "2"),
}


@dataclass
class _Layer:
    kind: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, str]

    @classmethod
    def parse(cls, line: str) -> _Layer:
        kind, _, inputs, outputs, *words = line.split()
        middle, end = int(inputs), int(inputs) + int(outputs)
        return cls(kind, words[:middle], words[middle:end], dict(x.split("=") for x in words[end:]))


def convert(source: Path, x: np.ndarray, param: Path) -> None:
    """pnnx writes several more files beside `source`."""
    outputs = [f"ncnnparam={param}", f"ncnnbin={param.with_suffix('.bin')}"]
    command = [pnnx.EXEC_PATH, source, f"inputshape={list(x.shape)}".replace(" ", ""), "fp16=0"]
    if subprocess.run([*command, *outputs], capture_output=True).returncode:
        raise NotImplementedError("pnnx cannot convert the model")

    # With these hints, which ncnnoptimize also writes, ncnn fits Winograd's tiles to each layer.
    head, lines, layers = _read(param)
    blobs = _blobs(param, x)
    for number, layer in enumerate(layers):
        shapes = [blobs[name].shape[::-1] for name in layer.outputs]
        if all(len(shape) == 3 for shape in shapes):
            hints = [4 * len(shapes), *(size for shape in shapes for size in (3, *shape))]
            lines[number] += f" -23330={','.join(map(str, hints))}"
    param.write_text("\n".join([*head, *lines, ""]))


def quantize(source: Path, x: np.ndarray, param: Path) -> None:
    """Does the work of ncnn2table and ncnn2int8, which ncnn's wheel lacks.

    It only adds scales for the ranges on `x`, since ncnn rounds float weights as it loads them.
    """
    head, lines, layers = _read(source)
    blobs = [_blobs(source, image) for image in x[:, None]]
    scales = {name: _scale(np.stack([each[name] for each in blobs])) for name in blobs[0]}
    readers = {name: layer for layer in layers for name in layer.inputs}  # a blob has one

    def is_convolved(blob: str) -> bool:
        reader = readers.get(blob)
        if reader and reader.kind == "Split":
            return all(map(is_convolved, reader.outputs))
        return reader is not None and reader.kind.startswith("Convolution")

    floats, parts = io.BytesIO(source.with_suffix(".bin").read_bytes()), []
    for number, layer in enumerate(layers):
        if layer.kind not in _WEIGHT_KEYS:
            continue
        filters = int(layer.settings["0"])
        has_bias, size = (int(layer.settings.get(key, 0)) for key in _WEIGHT_KEYS[layer.kind])
        parts.append(floats.read(4 * (1 + size + has_bias * filters)))  # a tag, weights and bias
        groups = int(layer.settings.get("7", filters))
        weights = np.frombuffer(parts[-1], np.float32, size, offset=4).reshape(groups, -1)
        parts += [*map(_scale, weights), scales[layer.inputs[0]]]
        writes_int8 = layer.kind != "InnerProduct" and is_convolved(layer.outputs[0])
        parts += [scales[layer.outputs[0]]] * writes_int8
        lines[number] += f" 8={101 if writes_int8 else 1}"
    if floats.read():
        raise NotImplementedError("only convolutions and dense layers may have weights")
    param.with_suffix(".bin").write_bytes(b"".join(parts))
    param.write_text("\n".join([*head, *lines, ""]))


def load(param: Path, **options: bool | int) -> ncnn.Net:
    net = ncnn.Net()
    for name, value in options.items():
        setattr(net.opt, name, value)
    if net.load_param(str(param)) or net.load_model(str(param.with_suffix(".bin"))):
        raise NotImplementedError("ncnn lacks one of the layers")
    return net


def _read(param: Path) -> tuple[list[str], list[str], list[_Layer]]:
    magic, counts, *lines = param.read_text().splitlines()
    return [magic, counts], lines, list(map(_Layer.parse, lines))


def _blobs(param: Path, x: np.ndarray) -> dict[str, np.ndarray]:
    net = load(param, lightmode=False, num_threads=1)
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(x[0]).clone())
        return {blob.name: np.array(extractor.extract(blob.name)[1]) for blob in net.blobs()}


def _scale(values: np.ndarray) -> bytes:
    return np.float32(127 / max(np.abs(values).max(), 1e-12)).tobytes()
