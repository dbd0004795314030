"""Classifies images that the demo's model was not trained on, and draws some of its answers."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from popcnn.files import reporting_failure, require_replaceable
from popcnn.timing import median_seconds
from popcnn.vision.drawing import Prediction, draw_predictions

_DRAWN = 32


def show(device: str, drawing: Path) -> None:
    model = popcnn.load(MODEL)
    engine = model.compile(device)
    pixels, classes = read_samples()
    answers = engine(pixels).argmax(axis=1)
    seconds = median_seconds(lambda: engine(pixels))

    print(f"A binary network of {MODEL.stat().st_size / 1000:.0f} kB, trained on Fashion-MNIST\n")
    print(engine.summary(), end="\n\n")
    right = (answers == classes).mean()
    print(f"Accuracy  {right:.1%} on {len(pixels):,} test images that it was not trained on")
    print(f"Speed     {len(pixels) / seconds:,.0f} images a second")
    print(f"Model     {MODEL}")
    print(f"Kernels   {engine.summary().device}")

    assert model.labels is not None
    predictions = [
        Prediction(pixels[index, :, :, 0], model.labels[answers[index]], model.labels[true_class])
        for index, true_class in enumerate(classes[:_DRAWN])
    ]
    with reporting_failure(drawing):
        draw_predictions(predictions, drawing)
    print(f"Drawing   {drawing}, with the first {_DRAWN} answers")


def main() -> None:
    parser = argparse.ArgumentParser("python -m popcnn.demo", description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or reference")
    parser.add_argument("--out", type=Path, default=Path("demo.png"), help="the PNG to write")
    parser.add_argument("--overwrite", action="store_true", help="replace it if it exists")
    arguments = parser.parse_args()
    if hasattr(signal, "SIGPIPE"):  # a reader such as `head` may stop early
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        require_replaceable([arguments.out], [MODEL], arguments.overwrite)
        show(arguments.device, arguments.out)
    except (popcnn.PopcnnError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
