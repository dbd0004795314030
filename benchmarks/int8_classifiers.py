"""What calibrated int8 costs timm's trained classifiers. It saves the models that it makes.

python -m benchmarks.int8_classifiers CALIBRATION IMAGES [--networks NAME ...] [--out build]

Both are folders of photographs. No labels are needed: each form is compared with float32.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import popcnn
from popcnn.quantization import MAX_NOISE
from popcnn.tables import format_table
from popcnn.vision.folders import images_at
from popcnn.vision.images import read_picture

NETWORKS = ("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k")
INT8_FORMS = {"int8": MAX_NOISE, "all-int8": 1}  # each with its `max_noise`


def model_file(folder: Path, network: str, form: str) -> Path:
    return folder / f"{network}.{form}.popcnn"


def from_timm(network: str) -> popcnn.Model:
    import timm
    import torch

    module = timm.create_model(network, pretrained=True).eval()
    mean, std = (255 * np.array(module.pretrained_cfg[key]) for key in ("mean", "std"))
    model = popcnn.from_torch(module, torch.zeros(1, *module.pretrained_cfg["input_size"]))
    return model.with_preprocessing(mean=mean, scale=1 / std, resize="crop")


def compare(network: str, calibration: Path, images: Path, out: Path) -> list[tuple[str, ...]]:
    model = from_timm(network)
    model.save(model_file(out, network, "float32"))
    pixels = np.stack([read_picture(path, model) for path in images_at(images, print)])
    expected, rows = model.compile("cpu")(pixels), []
    for form, max_noise in INT8_FORMS.items():
        result = popcnn.quantize(model, calibration, device="cpu", max_noise=max_noise)
        result.model.save(model_file(out, network, form))
        logits = result.model.compile("cpu")(pixels)
        layers = (
            f"{len(result.int8_layers)} of {len(result.int8_layers) + len(result.float_layers)}"
        )
        agreement = np.mean(logits.argmax(axis=1) == expected.argmax(axis=1))
        errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
        rows.append((network, form, layers, f"{agreement:.1%}", f"{errors.mean():.1%}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = [("network", "form", "int8 layers", "same label", "logits' error")]
    for network in arguments.networks:
        rows += compare(network, arguments.calibration, arguments.images, arguments.out)
    print(format_table(rows, "<<>>>"))


if __name__ == "__main__":
    main()
