"""Times convolution + bias + ReLU + pool as one kernel, beside cuDNN and `torch.compile`.

python -m benchmarks.gpu.first_layers [--out FOLDER]
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import popcnn
from benchmarks.gpu.timing import gpu_milliseconds
from benchmarks.gpu.twin import as_graph, compile_ahead, compiled
from popcnn.tables import format_table

# Input shape, filters, their size, padding, batches.
LAYERS = {
    "lenet-5": ((1, 32, 32), 6, 5, 0, (1, 4096)),
    "lenet (Caffe)": ((1, 28, 28), 20, 5, 0, (1, 4096)),
    "vgg, CIFAR": ((3, 32, 32), 128, 3, 1, (1, 1024)),
    "vgg, ImageNet": ((3, 224, 224), 64, 3, 1, (1, 64)),
}
PRECISIONS = {"float32": (torch.float32, 2e-6), "fp16": (torch.float16, 2e-3)}


def ways(weights: torch.Tensor, bias: torch.Tensor, padding: int) -> list[Callable]:
    """With bias and ReLU inside cuDNN's kernel, or on the pooled map, which is smaller."""

    def inside(x: torch.Tensor) -> torch.Tensor:
        geometry = ((1, 1), (padding, padding), (1, 1), 1)
        return functional.max_pool2d(torch.cudnn_convolution_relu(x, weights, bias, *geometry), 2)

    def after(x: torch.Tensor) -> torch.Tensor:
        pooled = functional.max_pool2d(functional.conv2d(x, weights, padding=padding), 2)
        return pooled.add_(bias[:, None, None]).relu_()

    return [inside, after]


def compiled_way(weights: torch.Tensor, bias: torch.Tensor, padding: int) -> Callable:
    """The compiler joins bias, ReLU and pool into one kernel."""
    return compiled(
        lambda x: functional.max_pool2d(
            functional.conv2d(x, weights, bias, padding=padding).relu(), 2
        )
    )


def fill_caches(name: str, precision: str) -> None:
    shape, filters, size, padding, batches = LAYERS[name]
    torch.backends.cudnn.allow_tf32 = False
    dtype, layout = PRECISIONS[precision][0], torch.channels_last
    weights = torch.zeros(filters, shape[0], size, size).to("cuda", dtype, memory_format=layout)
    for batch in batches:
        x = torch.zeros(batch, *shape).to("cuda", dtype, memory_format=layout)
        compiled_way(weights, weights.new_zeros(filters), padding)(x)


def measure(name: str, precision: str) -> list[dict]:
    shape, filters, size, padding, batches = LAYERS[name]
    dtype, tolerance = PRECISIONS[precision]
    weights = torch.randn(filters, shape[0], size, size) / size
    bias, builder = torch.randn(filters), popcnn.Builder()
    sums = builder.conv(builder.input(shape), weights.numpy(), bias.numpy(), padding=padding)
    model = builder.build(builder.max_pool(builder.relu(sums), 2))
    engine = model.compile("cuda", precision=precision)
    rows = []
    for batch in batches:
        x = torch.randn(batch, *shape, device="cuda")
        out = engine(x)
        expected = model.compile("reference")(x[-2:].cpu().numpy())
        np.testing.assert_allclose(out[-2:].cpu(), expected, 0, tolerance * expected.max())
        peers = []
        for layout in (torch.contiguous_format, torch.channels_last):
            theirs = [t.to("cuda", dtype, memory_format=layout) for t in (x, weights)]
            layer = (theirs[1], bias.to("cuda", dtype), padding)
            by_compiler = [compiled_way(*layer)] if layout == torch.channels_last else []
            for way in ways(*layer) + by_compiler:
                result = way(theirs[0])[-2:].float().cpu()
                np.testing.assert_allclose(result, expected, 0, 5 * tolerance * expected.max())
                peers.append(gpu_milliseconds(as_graph(way, theirs[0]), rounds=1))
        ours = gpu_milliseconds(lambda x=x, out=out: engine(x, out=out), rounds=1)
        row = {"layer": name, "precision": precision, "batch": batch}
        rows.append(row | {"torch": min(peers), "popcnn": ours, "speedup": min(peers) / ours})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for gpu_first_layers.json")
    folder = parser.parse_args().out
    compile_ahead(fill_caches, [*itertools.product(LAYERS, PRECISIONS)])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # its ten bits are not float32's accuracy
    rows = [row for case in itertools.product(LAYERS, PRECISIONS) for row in measure(*case)]
    cells = [[f"{v:.4f}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. GPU milliseconds.")
    print(format_table([list(rows[0]), *cells], "<<>>>>"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gpu_first_layers.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
