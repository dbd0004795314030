"""MLPerf Tiny's int8 models beside LiteRT, on one core: their agreement, and then their speed.

    python -m benchmarks.tflite_tiny FOLDER [--cifar test.npz]

FOLDER holds the .tflite files of github.com/mlcommons/tiny, at any depth. The .npz file has
CIFAR-10's test set, as `x_test` in NHWC uint8 and `y_test`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import popcnn
from benchmarks.cpu_peers.timing import least_seconds, print_table
from popcnn.graph.tensor import UINT8
from popcnn.runtime.model import network_of

RESNET = "pretrainedResnet_quant"
MODELS = ("ad01_int8", "kws_ref_model", RESNET, "vww_96_int8")
KERNELS = {"XNNPACK": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}
_INPUTS = 8


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--seconds", type=float, default=4, help="the least time for a row")
    options = parser.parse_args()
    paths = {name: next(options.folder.rglob(f"{name}.tflite")) for name in options.models}

    print("The largest difference of any layer from LiteRT's kernels, in steps.\n")
    steps = {
        name: {kernels: largest_difference(path, kernels) for kernels in KERNELS}
        for name, path in paths.items()
    }
    print_table(steps, "{}")
    if max(step for row in steps.values() for step in row.values()) > 1:
        raise SystemExit("A layer is more than one step away.")
    if options.cifar:
        _compare_labels(paths[RESNET], np.load(options.cifar))
    print("\nMicroseconds an input.\n")
    print_table({name: _times(path, options.seconds) for name, path in paths.items()}, "{:.1f}")


def largest_difference(path: Path, kernels: str) -> int:
    """Each layer reads LiteRT's result of the layers before it, so that no difference spreads."""
    model, peer = popcnn.load(path), _interpreter(_with_every_output(path), kernels)
    graph, engine, reference = (
        network_of(model).graph,
        model.compile("cpu", 1),
        model.compile("reference"),
    )
    layers = [name for name in graph.producers if graph.types[name].format == UINT8]
    largest = 0
    for seed in range(_INPUTS):
        x = _random_input(peer, seed)
        found, wanted = (run.trace(x, layers=layers) for run in (engine, reference))
        assert all(np.array_equal(found[name], wanted[name]) for name in layers)
        theirs = _bytes_by_name(peer, x)
        floats = network_of(model).interface.inputs[0].to_floats(x)
        values = dict.fromkeys(
            graph.inputs, np.moveaxis(floats, -1, 1) if model.preprocessing else floats
        )
        for node in graph.nodes:
            result = graph.types[node.name]
            y = node.operation.evaluate([values[name] for name in node.operands], result)
            values[node.name] = y = y.astype(result.format.dtype)
            if result.format == UINT8 and (own := theirs.get(node.name.rstrip("'"))) is not None:
                values[node.name] = own = own.reshape(y.shape)
                largest = max(largest, int(np.abs(y.astype(int) - own).max()))
    return largest


def _with_every_output(path: Path) -> bytes:
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    subgraph, builder = model.subgraphs[0], flatbuffers.Builder()
    subgraph.outputs = [y for operator in subgraph.operators for y in operator.outputs]
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _bytes_by_name(peer: Interpreter, x: np.ndarray) -> dict[str, np.ndarray]:
    """As popcnn has them: unsigned, and with their channels first."""
    _call(peer, x)
    tensors = {}
    for output in peer.get_output_details():
        y = peer.get_tensor(output["index"])
        if y.dtype.itemsize == 1:
            unsigned = (y.astype(int) - np.iinfo(y.dtype).min).astype(np.uint8)
            tensors[output["name"].partition(";")[0]] = np.moveaxis(unsigned, -1, 1)
    return tensors


def _compare_labels(path: Path, data: dict[str, np.ndarray]) -> None:
    images, truth = data["x_test"], data["y_test"].ravel()
    engine = popcnn.load(path).with_preprocessing(scale=1).compile("cpu", 1)
    labels = engine(images).argmax(1)
    print(f"\npopcnn is right on {np.mean(labels == truth):.2%} of {len(images):,} images.")
    for kernels in KERNELS:
        peer = _interpreter(path.read_bytes(), kernels)
        theirs = np.array([_call(peer, (x[None] ^ 128).view(np.int8)).argmax() for x in images])
        print(
            f"LiteRT's {kernels} kernels are right on {np.mean(theirs == truth):.2%}, "
            f"and give popcnn's label on {np.mean(theirs == labels):.2%}."
        )


def _times(path: Path, seconds: float) -> dict[str, float]:
    engine, peer = popcnn.load(path).compile("cpu", 1), _interpreter(path.read_bytes(), "XNNPACK")
    x = _random_input(peer, 0)
    takes, gives = peer.get_input_details()[0]["index"], peer.get_output_details()[0]["index"]

    def litert() -> np.ndarray:
        peer.set_tensor(takes, x)
        peer.invoke()
        return peer.get_tensor(gives)

    calls = {"popcnn": lambda: engine(x), "LiteRT": litert, "LiteRT's invoke alone": peer.invoke}
    return {name: least * 1e6 for name, least in least_seconds(calls, 5, seconds).items()}


def _interpreter(content: bytes, kernels: str) -> Interpreter:
    resolver = KERNELS[kernels]
    peer = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
    peer.allocate_tensors()
    return peer


def _random_input(peer: Interpreter, seed: int) -> np.ndarray:
    (x,) = peer.get_input_details()
    return np.random.default_rng(seed).integers(0, 256, x["shape"], np.uint8).view(x["dtype"])


def _call(peer: Interpreter, x: np.ndarray) -> np.ndarray:
    peer.set_tensor(peer.get_input_details()[0]["index"], x)
    peer.invoke()
    return peer.get_tensor(peer.get_output_details()[0]["index"])


if __name__ == "__main__":
    main()
