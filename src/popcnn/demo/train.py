"""The recipe for the demo's model and images: `python -m popcnn.demo.train DATA OUT`.

DATA holds Fashion-MNIST's four IDX files. The test set has no part in training.
"""

from __future__ import annotations

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from torch import nn

from popcnn.data import read_dataset
from popcnn.demo.samples import MODEL, SAMPLES
from popcnn.errors import PopcnnError
from popcnn.graph.tensor import Array
from popcnn.nn import BinaryConv2d, BinaryLinear, Sign, clip_weights, to_model
from popcnn.runtime.model import Model

LABELS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The background is 0, so it equals the padding; and a power of two keeps every sum exact.
MEAN, SCALE = 0, 1 / 128
EPOCHS, BATCH, LEARNING_RATE = 10, 100, 0.005
SAMPLE_COUNT = 1000


def make_network() -> nn.Sequential:
    layers = OrderedDict[str, nn.Module](
        conv1=BinaryConv2d(1, 32, 4, stride=2, padding=1, bias=False),
        norm1=nn.BatchNorm2d(32),
        sign1=Sign(),
        conv2=BinaryConv2d(32, 64, 3, padding=1, bias=False),
        pool2=nn.MaxPool2d(2),
        norm2=nn.BatchNorm2d(64),
        sign2=Sign(),
        flatten=nn.Flatten(),
        dense1=BinaryLinear(64 * 7 * 7, 256, bias=False),
        norm3=nn.BatchNorm1d(256),
        sign3=Sign(),
        dense2=BinaryLinear(256, len(LABELS), bias=False),
        scores=nn.BatchNorm1d(len(LABELS)),
    )
    return nn.Sequential(layers)


def train(pixels: Array, classes: Array, epochs: int = EPOCHS) -> Model:
    torch.manual_seed(0)
    images = (torch.tensor(pixels[:, None], dtype=torch.float32) - MEAN) * SCALE
    targets = torch.tensor(classes, dtype=torch.int64)
    network = make_network()
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    orders = [torch.randperm(len(images)) for _ in range(epochs)]
    batches = [batch for order in orders for batch in torch.split(order, BATCH)]
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in track(batches, "Training"):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(network(images[batch]), targets[batch]))
        optimizer.step()
        schedule.step()
        clip_weights(network)
    model = to_model(network, (1, *pixels.shape[1:])).with_labels(LABELS)
    return model.with_preprocessing(mean=MEAN, scale=SCALE, resize="stretch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    try:
        data = read_dataset(arguments.data, labels=LABELS)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, PopcnnError) as error:
        parser.exit(1, f"error: {error}\n")
    torch.set_num_threads(1)  # other counts sum in another order, and end with other weights
    model = train(data.train.pixels[..., 0], data.train.classes)
    pixels, classes = data.test.pixels[..., 0], data.test.classes
    model.save(arguments.out / MODEL.name)
    first = slice(SAMPLE_COUNT)
    np.savez_compressed(arguments.out / SAMPLES.name, pixels=pixels[first], classes=classes[first])
    right = model.compile()(pixels[..., None]).argmax(axis=1) == classes
    print(f"{right.mean():.2%} of the {len(right):,} test images are classified correctly")


if __name__ == "__main__":
    main()
