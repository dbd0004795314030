"""Classifies images that the demo's model was not trained on, and draws some of its answers."""

from __future__ import annotations

import argparse
import io
import signal
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from popcnn.files import reporting_failure, require_replaceable, write_atomically
from popcnn.graph.tensor import Array
from popcnn.timing import median_seconds

_DRAWN = 32
_COLUMNS, _TILE, _MARGIN, _LINE = 8, 112, 12, 18
_RIGHT, _WRONG, _NOTE = "#14692e", "#c01c28", "#444444"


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
    with reporting_failure(drawing):
        write_atomically(drawing, _sheet(pixels, answers, classes, model.labels))
    print(f"Drawing   {drawing}, with the first {_DRAWN} answers")


def _sheet(pixels: Array, answers: Array, classes: Array, labels: Sequence[str]) -> bytes:
    """A PNG with the first images above their answers, and the true label where it differs."""
    cell_width, cell_height = _TILE + _MARGIN, _TILE + 2 * _LINE + _MARGIN
    size = (_COLUMNS * cell_width + _MARGIN, _DRAWN // _COLUMNS * cell_height + _MARGIN)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index in range(_DRAWN):
        row, column = divmod(index, _COLUMNS)
        left, top = _MARGIN + column * cell_width, _MARGIN + row * cell_height
        tile = Image.fromarray(pixels[index, :, :, 0])
        sheet.paste(tile.resize((_TILE, _TILE), Image.Resampling.NEAREST), (left, top))
        answer, truth = labels[answers[index]], labels[classes[index]]
        pen.text((left, top + _TILE + 2), answer, _RIGHT if answer == truth else _WRONG, font)
        if answer != truth:
            pen.text((left, top + _TILE + _LINE), f"true: {truth}", _NOTE, font)
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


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
