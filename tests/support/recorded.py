"""Networks read from flat text, with the outputs that other software recorded for them."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

import popcnn
from benchmarks.networks import MEAN, NAMES, SCALE, SeededNetwork, named_network
from popcnn.formats.sbnn import NAMED_NETWORKS
from popcnn.formats.sbnn.architecture import Architecture, Conv, Dense, Output, read_architecture
from tests.support.sbnn_files import write_flat_text, write_toml, write_weights

__all__ = ["NAMES", "Recorded", "six_network", "xilinx_cnv"]


@dataclass(frozen=True)
class Recorded:
    model: popcnn.Model
    pixels: np.ndarray
    floats: np.ndarray
    logits: np.ndarray
    classes: np.ndarray | None = None  # the true ones, of real images


def six_network(name, tmp_path_factory):
    """One of `NAMES`, with the logits that SBNN itself gave on an H100."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    saved = folder / f"{name}.popcnn"
    # The text is up to 400 MB, so the first test to ask reads it for all workers.
    with FileLock(folder / f"{name}.lock"):
        if not saved.exists():
            text = write_weights(folder / f"{name}.csv", named_network(name))
            model = popcnn.load(name, weights=text)
            text.unlink()
            model.with_preprocessing(mean=MEAN, scale=SCALE).save(saved)
    logits = np.load(Path(__file__).with_name("logits") / f"{name}.npy")
    inputs = SeededNetwork(read_architecture(NAMED_NETWORKS[name]), arrays=())
    batch = len(logits)
    return Recorded(popcnn.load(saved), inputs.pixels(batch), inputs.floats(batch), logits)


def xilinx_cnv(shared, folder):
    """BNN-PYNQ's trained CIFAR-10 network, written to `folder`, on 1,000 real test images."""
    data = shared / "data"
    with np.load(data / "bnn-pynq/cnvW1A1.npz") as file:
        weights = [file[f"w{index}"] for index in range(9)]
        thresholds = [file[f"t{index}"][:, 0] for index in range(8)]
    convs = [
        Conv(len(w), (3, 3), padding="valid", pool=(2, 2) if index in (1, 3) else None)
        for index, w in enumerate(weights[:6])
    ]
    options = (*convs, *(Dense(len(w)) for w in weights[6:8]), Output(len(weights[8]), False))
    arrays = []
    for index, w in enumerate(weights):
        arrays.append(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T)
        if index < len(thresholds):
            arrays.append(np.floor(thresholds[index]) + 1.0)  # its rule is sum > threshold
    model = popcnn.load(
        write_toml(folder / "cnv.toml", Architecture((3, 32, 32), options)),
        weights=write_flat_text(folder / "cnv.csv", arrays),
    )
    with np.load(data / "cifar10/cifar10-test-1000.npz") as file:
        images, classes = file["images"], file["labels"]
    # It was trained on images requantised to signed bytes.
    signed = np.round((2 * (images / 255) - 1) * 128).clip(-128, 127)
    with np.load(data / "bnn-pynq/cnvW1A1.expected.npz") as file:
        scores = file["scores"].astype(np.float32)
    return Recorded(
        model.with_preprocessing(mean=128, scale=1),
        (signed + 128).astype(np.uint8),
        np.ascontiguousarray(signed.transpose(0, 3, 1, 2), np.float32),
        scores,
        classes,
    )
