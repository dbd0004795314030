"""A model's predictions as rows of text: for people, or as JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import functools
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from popcnn.bulk.inputs import Failure, Origin
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.tables import format_table, printable
from popcnn.vision import Detections
from popcnn.vision.drawing import caption_of

_CLASS_COLUMNS = ("path", "index", "class_id", "label", "score", "outputs", "error")
_CORNERS = ("x0", "y0", "x1", "y1")
_BOX_COLUMNS = (*_CLASS_COLUMNS[:2], "width", "height", *_CLASS_COLUMNS[2:5], *_CORNERS, "error")
# A spreadsheet runs a cell that starts with one of these. The apostrophe keeps escaping reversible.
_FORMULA_STARTS = tuple("=+-@\t\r\n'")
_ROW_GROUP_BYTES = 2**21  # of JSON, for one row group of a Parquet file

_to_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode

Record = dict[str, Any]
Convert = Callable[[BinaryIO, BinaryIO], object]  # makes a file from all of its rows


class ChunkPredictions(NamedTuple):
    origins: Sequence[Origin]  # of the inputs that have predictions
    predictions: TensorPredictions | BoxPredictions | None
    failures: Sequence[Failure]


class RowFormat(NamedTuple):
    encode: Callable[[ChunkPredictions], str]
    header: str = ""
    convert: Convert | None = None


def row_format(output: Path | None, as_json: bool, boxes: bool) -> RowFormat:
    """That of the `output` file, by its suffix; or, without one, that of printed rows."""
    if output is None:
        return RowFormat(_printed_json if as_json else _for_people)
    encode_csv, columns = (_box_csv, _BOX_COLUMNS) if boxes else (_class_csv, _CLASS_COLUMNS)
    return {
        ".jsonl": RowFormat(_json_lines),
        ".csv": RowFormat(encode_csv, header=",".join(columns) + "\r\n"),
        ".parquet": RowFormat(_flat_json_lines, convert=functools.partial(_write_parquet, boxes)),
    }[output.suffix.lower()]


@dataclass
class TensorPredictions:
    """Of a classifier, or of any other model that is not a detector."""

    arrays: Sequence[Array]
    labels: Sequence[str] | None
    is_flat: bool = False  # whether a record has each output as one list, whatever its shape

    def records(self) -> list[Record]:
        records = self._best_classes()
        arrays = map(_flat, self.arrays) if self.is_flat else self.arrays
        for record, *values in zip(records, *map(_without_nan, arrays), strict=True):
            record["outputs"] = values
        return records

    def descriptions(self) -> list[str]:
        return [
            _name_and_score(best) if best else "; ".join(map(_range_of, outputs))
            for best, *outputs in zip(self._best_classes(), *self.arrays, strict=True)
        ]

    def _best_classes(self) -> list[Record]:
        """Empty unless the output has one finite score a class, or is the best class's number."""
        first, labels = self.arrays[0], self.labels
        rows = _flat(first)
        if rows.shape[1] == 1 and rows.dtype == np.int64:
            return [{"class_id": n, "label": None, "score": None} for (n,) in rows.tolist()]
        if first.ndim not in (2, 4) or first.shape[1] != rows.shape[1]:
            return [{} for _ in rows]
        columns = rows.argmax(1), rows.max(1), np.isfinite(rows).all(1)
        return [
            {"class_id": n, "label": labels[n] if labels else None, "score": score} if valid else {}
            for n, score, valid in zip(*(column.tolist() for column in columns), strict=True)
        ]


def _flat(array: Array) -> Array:
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    return rows.view(np.uint8) if rows.dtype == np.bool_ else rows


def _without_nan(array: Array) -> Any:
    """Nested lists. JSON has no NaN and no infinity."""
    if (finite := np.isfinite(array)).all():
        return array.tolist()
    return np.where(finite, array.astype(object), np.array(None)).tolist()


def _name_and_score(best: Record) -> str:
    name = printable(best["label"] or f"class {best['class_id']}")
    return name if best["score"] is None else f"{name} (score {best['score']:.4g})"


def _range_of(x: Array) -> str:
    return f"{'x'.join(map(str, x.shape))} values from {x.min():.4g} to {x.max():.4g}"


@dataclass
class BoxPredictions:
    """Of a detector."""

    found: Sequence[Detections]
    sizes: Sequence[Pair]

    def records(self) -> list[Record]:
        return [
            {"width": width, "height": height, "detections": _rounded(found)}
            for found, (height, width) in zip(self.found, self.sizes, strict=True)
        ]

    def descriptions(self) -> list[str]:
        return list(map(_count_and_table, self.found))


def _rounded(found: Detections) -> list[Record]:
    return [
        {
            "box": [round(at, 2) for at in box],
            "score": round(score, 6),
            "class_id": class_id,
            "label": label,
        }
        for box, score, class_id, label in found
    ]


def _count_and_table(found: Detections) -> str:
    count = f"{len(found) or 'no'} object{'' if len(found) == 1 else 's'}"
    rows = [
        ["", caption_of(one), f"{one.score:.3f}", "box", *(str(round(at)) for at in one.box)]
        for one in found
    ]
    return f"{count}\n{format_table(rows, '<<>>>>>>')}" if rows else count


def _for_people(chunk: ChunkPredictions) -> str:
    descriptions = chunk.predictions.descriptions() if chunk.predictions else []
    pairs = zip(chunk.origins, descriptions, strict=True)
    return "".join(f"{printable(str(origin))}: {text}\n" for origin, text in pairs)


def _printed_json(chunk: ChunkPredictions) -> str:
    """Failures go to stderr alone."""
    return _lines(_predicted(chunk, str))


def _json_lines(chunk: ChunkPredictions) -> str:
    return _lines(_every_input(chunk))


def _flat_json_lines(chunk: ChunkPredictions) -> str:
    """For Parquet, whose columns have one type."""
    if isinstance(predictions := chunk.predictions, TensorPredictions):
        chunk = chunk._replace(predictions=replace(predictions, is_flat=True))
    return _json_lines(chunk)


def _class_csv(chunk: ChunkPredictions) -> str:
    records = _every_input(chunk)
    for record in records:
        if "outputs" in record:
            record["outputs"] = _to_json(record["outputs"])
    return _csv(records, _CLASS_COLUMNS)


def _box_csv(chunk: ChunkPredictions) -> str:
    return _csv(_one_row_a_box(_every_input(chunk)), _BOX_COLUMNS)


def _predicted(chunk: ChunkPredictions, path_text: Callable[[str], str]) -> list[Record]:
    records = chunk.predictions.records() if chunk.predictions else []
    pairs = zip(chunk.origins, records, strict=True)
    return [{"path": path_text(path), "index": row, **record} for (path, row), record in pairs]


def _every_input(chunk: ChunkPredictions) -> list[Record]:
    """In a file, a failure has a row too."""
    records = _predicted(chunk, _as_unicode)
    for place, (path, row), message in chunk.failures:
        records.insert(
            place, {"path": _as_unicode(path), "index": row, "error": printable(message)}
        )
    return records


def _as_unicode(path: str) -> str:
    r"""A byte that is not UTF-8 becomes text such as `\xff`, since other programs refuse it."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def _lines(records: Iterable[Record]) -> str:
    return "".join([_to_json(record) + "\n" for record in records])


def _one_row_a_box(records: Iterable[Record]) -> Iterator[Record]:
    """An image with no box keeps a row."""
    for record in records:
        for found in record.get("detections") or [{}]:
            yield record | found | dict(zip(_CORNERS, found.get("box", ()), strict=False))


def _csv(records: Iterable[Record], columns: Sequence[str]) -> str:
    writer = csv.writer(text := io.StringIO())
    for record in records:
        for column in ("path", "label", "error"):
            if (cell := record.get(column)) and cell.startswith(_FORMULA_STARTS):
                record[column] = f"'{cell}"
        writer.writerow(map(record.get, columns))
    return text.getvalue()


def _write_parquet(boxes: bool, lines: BinaryIO, target: BinaryIO) -> None:
    """A Parquet file cannot be continued, so it is made from JSON Lines at the end."""
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    best = {"class_id": pa.int64(), "label": pa.string(), "score": pa.float64()}
    if boxes:
        detection = pa.struct({"box": pa.list_(pa.float64()), **best})
        columns = {"width": pa.int64(), "height": pa.int64(), "detections": pa.list_(detection)}
    else:
        columns = {**best, "outputs": pa.list_(pa.list_(pa.float64()))}
    schema = pa.schema({"path": pa.string(), "index": pa.int64(), **columns, "error": pa.string()})
    parsing = pa.json.ParseOptions(explicit_schema=schema)
    with pa.parquet.ParquetWriter(target, schema) as writer:
        while group := b"".join(lines.readlines(_ROW_GROUP_BYTES)):
            reading = pa.json.ReadOptions(use_threads=False, block_size=len(group))
            writer.write_table(pa.json.read_json(io.BytesIO(group), reading, parsing))
