"""Accuracy against time and size: the zoo's trained models, beside float networks run as int8.

    python -m benchmarks.cifar10 --data DIR --peers w32.checkpoint w40.checkpoint [--chart FILE]

The peers are checkpoints of `popcnn train --net resnet11-wN` on the same data. Each runtime
quantizes them in its own way, and is scored on its own answers. Times are for one image on one
core. popcnn starts from `uint8` pixels, and the peers from normalised floats.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ncnn
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import popcnn
from benchmarks.cpu_peers import checks, ncnn_files, peers, runtimes
from benchmarks.cpu_peers.model_files import ModelFiles
from benchmarks.cpu_peers.timing import SECONDS, least_seconds, table_row
from popcnn.data import Dataset, read_dataset
from popcnn.loading import trained_models
from popcnn.nn.training import trained_network
from popcnn.runtime.check import FLOAT_TOLERANCE
from popcnn.training.checkpoint import Checkpoint

_CALIBRATION_IMAGES = 100
_STYLES = {
    "popcnn": ("#d9480f", "o"),
    "ONNX Runtime": ("#1c7ed6", "s"),
    "OpenVINO": ("#5f3dc4", "^"),
    "ncnn": ("#868e96", "D"),
}


@dataclass(frozen=True)
class Entry:
    runtime: str
    name: str
    accuracy: float
    size: int  # in bytes
    call: runtimes.Call


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--peers", nargs="+", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=list(trained_models()))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of timing")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    data = read_dataset(options.data)
    with tempfile.TemporaryDirectory() as scratch:
        entries = [_ours(name, data, Path(scratch)) for name in options.models]
        for number, path in enumerate(options.peers):
            entries += _peers(path, data, Path(scratch, str(number)))
    seconds = least_seconds({entry: entry.call for entry in entries}, 5, options.seconds)
    print(f"{runtimes.VERSIONS}.\n")
    headings = ("Model", "Runtime", "Accuracy", "µs", "kB")
    print(table_row(headings), table_row(["---"] * 2 + ["--:"] * 3), sep="\n")
    for x, time in seconds.items():
        figures = f"{x.accuracy:.2%}", f"{time * 1e6:.0f}", f"{x.size / 1e3:,.0f}"
        print(table_row([f"`{x.name}`", x.runtime, *figures]))
    if options.chart:
        _draw_chart(seconds, options.chart)


def _ours(name: str, data: Dataset, folder: Path) -> Entry:
    model, pixels = popcnn.load(name), data.test.pixels
    engine = model.compile("cpu", threads=1)
    checks.check_layers(model, engine, pixels[:2], FLOAT_TOLERANCE)
    model.save(file := folder / "model.popcnn")
    accuracy = np.mean(engine(pixels).argmax(1) == data.test.classes)
    call = functools.partial(engine, pixels[:1])
    return Entry("popcnn", name, accuracy, file.stat().st_size, call)


def _peers(path: Path, data: Dataset, folder: Path) -> Iterator[Entry]:
    mean, scale = data.normalization()
    calibration, test = (
        np.ascontiguousarray((np.float32(pixels) - mean).transpose(0, 3, 1, 2) * scale)
        for pixels in (data.train.pixels[:_CALIBRATION_IMAGES], data.test.pixels)
    )
    folder.mkdir()
    files = ModelFiles(folder / "float.onnx", calibration)
    _export(trained_network(path, data), torch.from_numpy(calibration), files.source)
    name, x = Checkpoint.read(path).settings["net"], test[:1].copy()

    def entry(runtime: str, call: runtimes.Call, size: int, answer: runtimes.Call) -> Entry:
        answers = []
        for x[0] in test:  # the calls read `x` in place
            answers.append(checks.joined(answer()).argmax())
        return Entry(runtime, name, np.mean(answers == data.test.classes), size, call)

    ort = runtimes.onnx_runtime_call(files.qdq(), x, 1, bound=True)
    yield entry("ONNX Runtime", ort, files.qdq().stat().st_size, ort)

    # OpenVINO runs its own quantizer's file and ONNX Runtime's, with float32 or bfloat16 between.
    sizes = {files.qdq(): files.qdq(), files.nncf(): files.nncf().with_suffix(".bin")}
    forms = {
        (file, precision): runtimes.openvino_call(file, x, 1, precision=precision)
        for file in sizes
        for precision in ("f32", None)
    }
    times = least_seconds(forms, 10, 0)
    file, precision = min(times, key=times.get)
    openvino = forms[file, precision]
    yield entry("OpenVINO", openvino, sizes[file].stat().st_size, openvino)

    # ncnn's file has float weights, which it rounds as it loads. Its own tools store a byte each.
    call = runtimes.ncnn_call(files.ncnn_int8(), x, 1, **peers.NCNN_INT8)
    net = ncnn_files.load(files.ncnn_int8(), num_threads=1, **peers.NCNN_INT8)

    def ncnn_answer() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]).clone())
            return np.array(extractor.extract("out0")[1])

    yield entry("ncnn", call, files.ncnn().with_suffix(".bin").stat().st_size // 4, ncnn_answer)


@torch.no_grad()
def _export(network: nn.Module, images: torch.Tensor, path: Path) -> None:
    """With each pool after its norm and ReLU, which the peers then fuse with the convolution."""
    expected = network(images)
    for group in network.groups:
        layers = OrderedDict(group.down.named_children())
        layers.move_to_end("pool")
        group.down = nn.Sequential(layers).eval()
    torch.testing.assert_close(network(images), expected)  # a negative scale would change it
    with warnings.catch_warnings(action="ignore"):  # this exporter is old, but folds batch norms
        torch.onnx.export(network, (images[:1],), path, dynamo=False, opset_version=17)


def _draw_chart(seconds: dict[Entry, float], path: Path) -> None:
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    figure.suptitle("CIFAR-10: higher and further left is better")
    measures = {
        "Microseconds an image, on one core": lambda x: seconds[x] * 1e6,
        "Kilobytes": lambda x: x.size / 1e3,
    }
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, measure) in zip(panels, measures.items(), strict=True):
        for runtime, (colour, marker) in _STYLES.items():
            own, is_ours = [x for x in seconds if x.runtime == runtime], runtime == "popcnn"
            points = [(measure(x), 100 * x.accuracy) for x in own]
            label = runtime if is_ours else f"{runtime}, int8"
            style = {"color": colour, "marker": marker, "linestyle": "" if is_ours else "-"}
            axes.plot(*zip(*points, strict=True), label=label, **style)
            for number, x in enumerate(own if is_ours else ()):
                # Above and below by turns, since two models may be level.
                offset = {"xytext": (-5, 8 if number % 2 else -8), "textcoords": "offset points"}
                text = x.name.rpartition("-")[2]
                axes.annotate(text, points[number], ha="right", va="center", color=colour, **offset)
        axes.margins(y=0.1)
        axes.set(xlabel=title, xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Test accuracy (%)")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
