"""How often popcnn gives timm's own top-1 class, from image files.

    python benchmarks/timm_agreement.py photos/ [NAME ...] [--device cuda]

timm gets each file from Pillow, through its own transform. popcnn gets the path.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import popcnn
from popcnn.vision import Classifier

NAMES = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
]


def timm_scores(name, paths):
    module = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.inference_mode():
        inputs = (transform(Image.open(path).convert("RGB"))[None] for path in paths)
        return np.concatenate([module(x) for x in inputs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.folder.rglob("*") if path.is_file())
    for name in arguments.names:
        model = popcnn.load(f"timm:{name}")
        classify = Classifier(model, top=1, device=arguments.device, threads=arguments.threads)
        scores, classes, _ = zip(*(classify(path)[0] for path in paths), strict=True)
        expected = timm_scores(name, paths)
        same = np.count_nonzero(expected.argmax(1) == classes)
        close = np.count_nonzero(np.abs(expected.max(1) - scores) < 1e-3)
        print(f"{name}: of {len(paths)}, {same} have timm's class, and {close} its score to 0.001")


if __name__ == "__main__":
    main()
