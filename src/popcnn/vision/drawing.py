"""A sheet of a classifier's predictions."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from popcnn.files import write_atomically
from popcnn.graph.tensor import Array

_COLUMNS, _TILE, _MARGIN, _LINE = 8, 112, 12, 18
_RIGHT, _WRONG, _NOTE = "#14692e", "#c01c28", "#444444"


@dataclass(frozen=True, eq=False)
class Prediction:
    pixels: Array  # (H, W) or (H, W, 3)
    label: str
    true_label: str


def draw_predictions(predictions: Sequence[Prediction], path: Path) -> None:
    """A PNG with each image above its label, and the true one where they differ."""
    cell_width, cell_height = _TILE + _MARGIN, _TILE + 2 * _LINE + _MARGIN
    rows = -(-len(predictions) // _COLUMNS)
    size = (_COLUMNS * cell_width + _MARGIN, rows * cell_height + _MARGIN)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, prediction in enumerate(predictions):
        row, column = divmod(index, _COLUMNS)
        left, top = _MARGIN + column * cell_width, _MARGIN + row * cell_height
        tile = Image.fromarray(prediction.pixels).resize((_TILE, _TILE), Image.Resampling.NEAREST)
        sheet.paste(tile, (left, top))
        right = prediction.label == prediction.true_label
        pen.text((left, top + _TILE + 2), prediction.label, _RIGHT if right else _WRONG, font)
        if not right:
            pen.text((left, top + _TILE + _LINE), f"true: {prediction.true_label}", _NOTE, font)
    png = io.BytesIO()
    sheet.save(png, "PNG")
    write_atomically(path, png.getvalue())
