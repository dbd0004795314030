"""Times binary networks with float shortcuts beside their fp16 twins in PyTorch and cuDNN.

python -m benchmarks.gpu.modern [NETWORK ...] [--batches 1 256] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import popcnn
from benchmarks.gpu.timing import gpu_milliseconds
from benchmarks.gpu.twin import as_graph, compile_ahead, compiled
from benchmarks.modern_networks import MODERN, binary_module, float_twin
from popcnn.backends.reference import evaluate
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import BINARY
from popcnn.runtime.model import network_of
from popcnn.tables import format_table

SHAPE = (3, 224, 224)
MEAN, SCALE = np.float32([123.675, 116.28, 103.53]), 1 / np.float32([58.395, 57.12, 57.375])
# The share of bits that may differ, and the logits' error as a share of the largest.
TOLERANCES = {"float32": (1e-5, 1e-4), "fp16": (3e-3, 1e-2)}
_COPIES = 4  # of the input, in turn, so that a large one is not found in the L2 cache


def bits_of(model: popcnn.Model) -> list[str]:
    graph = network_of(model).graph
    return [name for name in graph.producers if graph.types[name].format == BINARY]


def check(model: popcnn.Model, engine: popcnn.Engine, pixels: torch.Tensor, precision: str) -> None:
    """The reference follows the last image, but goes on from the GPU's bits after each sign.

    Otherwise one value within rounding of a threshold would change every later layer.
    """
    graph, (flips, error) = network_of(model).pixel_graph, TOLERANCES[precision]
    traced = engine.trace(pixels, layers=[*bits_of(model), *graph.outputs])
    traced = {name: array[-1:].cpu().numpy() for name, array in traced.items()}
    values, flipped = dict.fromkeys(graph.inputs, pixels[-1:].cpu().numpy()), []
    for node in graph.nodes:
        alone = Graph({x: graph.types[x] for x in node.operands}, (node,), (node.name,))
        (values[node.name],) = evaluate(alone, [values[x] for x in alone.inputs])
        if graph.types[node.name].format == BINARY:
            flipped.append((values[node.name] != traced[node.name]).ravel())
            values[node.name] = traced[node.name]
    expected, timed = values[graph.outputs[0]], engine(pixels)[-1].cpu().numpy()
    np.testing.assert_allclose(traced[graph.outputs[0]], expected, 0, error * abs(expected).max())
    if np.concatenate(flipped).mean() > flips or np.corrcoef(timed, expected)[0, 1] < 0.9:
        raise SystemExit(f"{precision}: the GPU's bits or logits are not the reference's")


def time_popcnn(engine: popcnn.Engine, x: torch.Tensor) -> float:
    copies, out = itertools.cycle([x.clone() for _ in range(_COPIES)]), engine(x)
    return gpu_milliseconds(lambda: engine(next(copies), out=out), rounds=1)


def fold_norms(twin: nn.Module) -> nn.Module:
    for chain in [module for module in twin.modules() if isinstance(module, nn.Sequential)]:
        for at, (conv, norm) in enumerate(itertools.pairwise(list(chain))):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                chain[at], chain[at + 1] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()
    return twin


def twin_and_input(name: str, floats: torch.Tensor) -> tuple[nn.Module, torch.Tensor]:
    twin = fold_norms(float_twin(name)).requires_grad_(False)
    twin.to("cuda", torch.float16, memory_format=torch.channels_last)
    return twin, floats.to(torch.float16, memory_format=torch.channels_last)


def fill_caches(name: str, batch: int) -> None:
    twin, x = twin_and_input(name, torch.zeros(batch, *SHAPE, device="cuda"))
    compiled(twin)(x)


def time_twin(name: str, floats: torch.Tensor) -> dict[str, float]:
    twin, x = twin_and_input(name, floats)
    forms = {"graph": twin, "compiled": compiled(twin)}
    return {form: gpu_milliseconds(as_graph(run, x), rounds=1) for form, run in forms.items()}


def measure(name: str, batches: list[int]) -> list[dict]:
    model = popcnn.from_torch(binary_module(name), torch.zeros(1, *SHAPE))
    model = model.with_preprocessing(mean=MEAN, scale=SCALE)
    with ThreadPoolExecutor() as pool:  # NVRTC releases the interpreter's lock
        made = pool.map(lambda precision: model.compile("cuda", precision=precision), TOLERANCES)
    engines, rows = dict(zip(TOLERANCES, made, strict=True)), []
    for batch in batches:
        pixels = torch.randint(0, 256, (batch, *SHAPE[1:], 3), dtype=torch.uint8, device="cuda")
        floats = (pixels - torch.tensor(MEAN).cuda()) * torch.tensor(SCALE).cuda()
        floats = floats.permute(0, 3, 1, 2).contiguous()
        row = {"network": name, "batch": batch} | time_twin(name, floats)
        for precision, engine in engines.items():
            check(model, engine, pixels, precision)
            row[precision] = time_popcnn(engine, pixels)
        row["from_floats"] = time_popcnn(engines["float32"], floats)
        best = min(row["graph"], row["compiled"])
        rows.append(row | {f"{precision}_speedup": best / row[precision] for precision in engines})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=MODERN[:2])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--out", type=Path, default=Path("build"), help="for gpu_modern.json")
    arguments = parser.parse_args()
    compile_ahead(fill_caches, [*itertools.product(arguments.networks, arguments.batches)])
    torch.manual_seed(0)
    rows = [row for name in arguments.networks for row in measure(name, arguments.batches)]
    cells = [[f"{v:.3f}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. GPU milliseconds.")
    print(format_table([list(rows[0]), *cells], "<" + ">" * (len(rows[0]) - 1)))
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "gpu_modern.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
