"""Imported networks on the CPU beside their float32 forms in ONNX Runtime and OpenVINO.

    python -m benchmarks.cpu.modern [NETWORK ...] [--threads 1 2] [--batches 1 4]

Results are checked before they are timed. The ONNX files come from the folder that --shared or
POPCNN_SHARED names.
"""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

import popcnn
from benchmarks.cpu_peers import checks, runtimes
from benchmarks.cpu_peers.onnx_export import to_onnx
from benchmarks.cpu_peers.options import add_shared_option, option_parser
from benchmarks.cpu_peers.timing import least_seconds, table_row
from benchmarks.modern_networks import MODERN, binary_module, float_twin
from popcnn.runtime.check import FLOAT_TOLERANCE
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize

FILES = {"tfc-1w1a": "data/qonnx/TFC_1W1A.onnx", "yunet": "data/onnx/yunet_s_320_320.onnx"}
_IMAGE = (3, 224, 224)
_HEADINGS = ("Network", "Batch", "popcnn", "ORT", "OpenVINO", "Over ORT", "Over the faster")


@dataclass(frozen=True)
class Subject:
    model: popcnn.Model
    float_form: bytes  # for the peers
    batches: tuple[int, ...]
    expected: Callable[[np.ndarray], np.ndarray | tuple[np.ndarray, ...]]  # of the float form
    shape: tuple[int, ...] | None = None  # of the float form's input, if it is another


def main() -> None:
    parser = option_parser(__doc__, (*MODERN, *FILES))
    parser.add_argument("--batches", nargs="+", type=int)
    add_shared_option(parser)
    options = parser.parse_args()
    subjects = {
        name: _from_file(options.shared / FILES[name]) if name in FILES else _from_zoo(name)
        for name in options.networks
    }
    for threads in options.threads:
        engines = {name: s.model.compile("cpu", threads) for name, s in subjects.items()}
        print(next(iter(engines.values())), f"{runtimes.VERSIONS}. Milliseconds an image.\n")
        print(table_row(_HEADINGS), table_row(["---"] * len(_HEADINGS)), sep="\n")
        for name, subject in subjects.items():
            for batch in options.batches or subject.batches:
                calls = _checked_calls(subject, engines[name], batch, threads)
                ours, *orts, openvino = least_seconds(
                    calls, options.rounds, options.seconds
                ).values()
                ort = min(orts)
                times = [f"{seconds * 1e3 / batch:.3g}" for seconds in (ours, ort, openvino)]
                speed_ups = [f"{peer / ours:.2f}x" for peer in (ort, min(ort, openvino))]
                print(table_row([name, str(batch), *times, *speed_ups]), flush=True)
        print()


def _from_zoo(name: str) -> Subject:
    example, twin, file = torch.zeros(1, *_IMAGE), float_twin(name), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # this exporter is old, but folds batch norms
        torch.onnx.export(twin, (example,), file, dynamo=False, opset_version=17)
    float_form = _for_any_batch(onnx.load_from_string(file.getvalue()))

    @torch.no_grad()
    def expected(x: np.ndarray) -> np.ndarray:
        return twin(torch.from_numpy(x)).numpy()

    return Subject(popcnn.from_torch(binary_module(name), example), float_form, (1, 4), expected)


def _from_file(path: Path) -> Subject:
    model = popcnn.load(path)
    if path.parent.name == "onnx":  # the file as it is, which reshapes to a batch of 1
        return Subject(model, _for_any_batch(onnx.load(path)), (1,), model.compile("reference"))
    # With its batch norms folded into thresholds, which peers would not find for themselves.
    folded = optimize(network_of(model).graph)
    (source,) = folded.inputs.values()
    return Subject(model, to_onnx(folded), (1, 256), model.compile("reference"), source.shape)


def _for_any_batch(model: onnx.ModelProto) -> bytes:
    """With the names that the peers' calls expect for the input and its first axis."""
    graph = model.graph
    del graph.value_info[:]
    for node in graph.node:
        node.input[:] = ["x" if name == graph.input[0].name else name for name in node.input]
    graph.input[0].name = "x"
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def _checked_calls(
    subject: Subject, engine: popcnn.Engine, batch: int, threads: int
) -> dict[str, runtimes.Call]:
    x = np.random.default_rng(0).random((batch, *subject.model.input_shapes[0]), np.float32)
    checks.check_layers(subject.model, engine, x, FLOAT_TOLERANCE)
    given = x.reshape(batch, *subject.shape) if subject.shape else x
    peers = {
        "ORT": runtimes.onnx_runtime_call(subject.float_form, given, threads),
        "ORT, bound": runtimes.onnx_runtime_call(subject.float_form, given, threads, bound=True),
        "OpenVINO": runtimes.openvino_call(subject.float_form, given, threads),
    }
    expected = checks.joined(subject.expected(x))
    for name, call in peers.items():
        checks.check_outputs("float32", name, call(), expected)
    return {"popcnn": functools.partial(engine, x), **peers}


if __name__ == "__main__":
    main()
