"""Darknet's detectors on the CPU beside OpenCV, ONNX Runtime and OpenVINO.

    python -m benchmarks.cpu.detectors [NETWORK ...] [--threads 1 2] [--batches 1 4]

Results are checked before they are timed. The cfg files and weights come from the folder that
--shared or POPCNN_SHARED names. Peers stop before a detector's heads; popcnn decodes them too.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

import popcnn
from benchmarks import darknet
from benchmarks.compare import assert_close
from benchmarks.cpu_peers import checks, runtimes
from benchmarks.cpu_peers.onnx_export import to_onnx
from benchmarks.cpu_peers.options import add_shared_option, option_parser
from benchmarks.cpu_peers.timing import least_seconds, table_row
from popcnn.graph.graph import Graph
from popcnn.graph.operations import DecodeBoxes
from popcnn.graph.tensor import FLOAT32
from popcnn.runtime.model import network_of

NETWORKS = ("yolo-fastest-1.1", "mobilenet-yolov2", "yolov3-tiny")
_IN_INT8_TOO = ("yolov3-tiny",)
_CALIBRATION_IMAGES = 4

# As shares of a tensor's largest value.
_TOLERANCE = 1e-4
_OTHER_EPSILON_TOLERANCE = 5e-3  # OpenCV's batch norm adds 1e-6 to a trained variance, not 1e-5

_PEERS = ("OpenCV", "ORT", "OpenVINO")
_HEADINGS = (
    *("Network", "Batch", "popcnn", *_PEERS, "Over OpenCV", "Over ORT and OpenVINO"),
    *("popcnn int8", "Over its float32"),
)


@dataclass(frozen=True)
class Subject:
    model: popcnn.Model
    darknet_files: tuple[bytes, bytes]  # for OpenCV: the cfg and the weights
    opencv_tolerance: float = _TOLERANCE


def main() -> None:
    parser = option_parser(__doc__, NETWORKS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    add_shared_option(parser)
    options = parser.parse_args()
    subjects = {name: _subject(name, options.shared) for name in options.networks}

    for threads in options.threads:
        print(next(iter(subjects.values())).model.compile("cpu", threads))
        print(f"OpenCV {cv2.__version__}, {runtimes.VERSIONS}. Milliseconds an image.\n")
        print(table_row(_HEADINGS), table_row(["---"] * len(_HEADINGS)), sep="\n")
        for name, subject in subjects.items():
            for batch in options.batches:
                calls = _checked_calls(subject, batch, threads, name in _IN_INT8_TOO)
                seconds = least_seconds(calls, options.rounds, options.seconds)
                print(table_row([name, str(batch), *_cells(seconds, batch)]), flush=True)
        print()


def _subject(name: str, shared: Path) -> Subject:
    if name in darknet.TRAINED:
        cfg, weights = (path.read_bytes() for path in darknet.trained_files(shared, name))
        return Subject(darknet.trained(shared, name), (cfg, weights), _OTHER_EPSILON_TOLERANCE)
    is_ours = name == "mobilenet-yolov2"
    path = darknet.MOBILENET_YOLOV2 if is_ours else darknet.shared_cfg(shared, name)
    weights = darknet.seeded_weights(path, epsilon=darknet.OPENCV_EPSILON)
    return Subject(darknet.seeded(path), (path.read_bytes(), weights))


def _checked_calls(
    subject: Subject, batch: int, threads: int, int8: bool
) -> dict[str, runtimes.Call]:
    model, random = subject.model, np.random.default_rng(0)
    x = random.random((batch, *model.input_shapes[0]), np.float32)
    graph, headless = network_of(model).graph, _without_heads(network_of(model).graph)
    expected = model.compile("reference").trace(x, layers={*graph.outputs, *headless.outputs})

    onnx = to_onnx(headless)
    calls = {
        "popcnn": functools.partial(model.compile("cpu", threads), x),
        "ORT": runtimes.onnx_runtime_call(onnx, x, threads),
        "OpenVINO": runtimes.openvino_call(onnx, x, threads),
        "OpenCV": _opencv_call(*subject.darknet_files, x, threads),
    }
    for name, call in calls.items():
        layers = (graph if name == "popcnn" else headless).outputs
        tolerance = subject.opencv_tolerance if name == "OpenCV" else _TOLERANCE
        for layer, array in zip(layers, checks.as_list(call()), strict=True):
            assert_close(array, expected[layer], f"{name}, layer {layer}", tolerance)
    if int8:
        calls["int8"] = _checked_int8_call(model, x, threads)
    return calls


def _checked_int8_call(model: popcnn.Model, x: np.ndarray, threads: int) -> runtimes.Call:
    samples = np.random.default_rng(1).random((_CALIBRATION_IMAGES, *x.shape[1:]), np.float32)
    quantized = popcnn.quantize(model, samples, device="cpu").model
    engine, graph = quantized.compile("cpu", threads), network_of(quantized).graph
    # A float32 layer's last bit can move a byte by one, which later layers magnify. So each layer
    # is held to its definition on the engine's own operands, and integers exactly.
    values = dict.fromkeys(graph.inputs, x) | engine.trace(x)
    for node in graph.nodes:
        result, operands = graph.types[node.name], [values[name] for name in node.operands]
        expected = node.operation.evaluate(operands, result).astype(result.format.dtype)
        tolerance = _TOLERANCE if result.format == FLOAT32 else 0
        assert_close(values[node.name], expected, f"int8, layer {node.name}", tolerance)
    for layer, array in zip(graph.outputs, checks.as_list(engine(x)), strict=True):
        assert_close(array, values[layer], f"int8, output {layer}", _TOLERANCE)
    return functools.partial(engine, x)


def _opencv_call(cfg: bytes, weights: bytes, x: np.ndarray, threads: int) -> runtimes.Call:
    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromDarknet(*(np.frombuffer(file, np.uint8) for file in (cfg, weights)))
    net.enableWinograd(True)
    heads = [int(name.split("_")[1]) for name in net.getLayerNames() if name.startswith("permute")]
    layers = [f"conv_{number - 1}" for number in heads]

    def call():
        net.setInput(x)
        return net.forward(layers)

    return call


def _without_heads(graph: Graph) -> Graph:
    ends = [graph.producers[name] for name in graph.outputs]
    outputs = (n.operands[0] if isinstance(n.operation, DecodeBoxes) else n.name for n in ends)
    return replace(graph, outputs=tuple(outputs))


def _cells(seconds: dict[str, float], batch: int) -> list[str]:
    def time(name: str) -> str:
        return f"{seconds[name] * 1e3 / batch:.3g}" if name in seconds else "-"

    def speed_up(name: str, *others: str) -> str:
        if not {name, *others} <= set(seconds):
            return "-"
        return f"{min(seconds[other] for other in others) / seconds[name]:.2f}x"

    return [
        *map(time, ("popcnn", *_PEERS)),
        *(speed_up("popcnn", "OpenCV"), speed_up("popcnn", "ORT", "OpenVINO")),
        *(time("int8"), speed_up("int8", "popcnn")),
    ]


if __name__ == "__main__":
    main()
