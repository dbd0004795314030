"""A model's predictions as rows of text: for people, or as JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import orjson

from popcnn.bulk.inputs import Batch, Origin
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.tables import format_table, printable
from popcnn.vision import Detections
from popcnn.vision.drawing import class_name

TOP = 5  # classes, for top-5 accuracy
CLASS_KEYS = ("class_id", "label", "score", "outputs")  # of a prediction's record
BOX_KEYS = ("width", "height", "detections")
_CORNERS = ("x0", "y0", "x1", "y1")
_CLASS_COLUMNS = ("path", "index", "time", *CLASS_KEYS, "error")  # of a CSV file
_BOX_COLUMNS = ("path", "index", "time", "width", "height", *CLASS_KEYS[:3], *_CORNERS, "error")
# A spreadsheet runs a cell that starts with one of these. The apostrophe keeps escaping reversible.
_FORMULA_STARTS = tuple("=+-@\t\r\n'")
_ROW_GROUP_BYTES = 2**21  # of JSON, for one row group of a Parquet file

_to_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode

Record = dict[str, Any]
Convert = Callable[[BinaryIO, BinaryIO], object]  # makes a file from all of its rows


@dataclass(frozen=True)
class RowFormat:
    kind: str  # "text" or "json" for printed rows; or a file's suffix, in lower case
    has_boxes: bool
    has_outputs: bool = True  # the network's raw ones, beside the best class
    has_times: bool = False  # a column for them, where some inputs are videos

    @property
    def header(self) -> str:
        return ",".join(self._columns) + "\r\n" if self.kind == ".csv" else ""

    @property
    def convert(self) -> Convert | None:
        return self._write_parquet if self.kind == ".parquet" else None

    def encode(self, batch: Batch, predictions: Predictions | None) -> str:
        """In a file, a failure has a row too. Printed rows leave failures to stderr."""
        if self.kind == "text":
            texts = predictions.descriptions() if predictions else []
            lines = zip(batch.origins, texts, strict=True)
            return "".join(f"{_heading(origin)}: {text}\n" for origin, text in lines)
        flat = self.kind == ".parquet"  # whose columns each have one type
        found = predictions.records(flat, self.has_outputs) if predictions else []
        pairs = zip(batch.origins, found, strict=True)
        records = [_origin_record(origin) | record for origin, record in pairs]
        if self.kind != "json":
            for place, origin, message in batch.failures:
                records.insert(place, _origin_record(origin) | {"error": printable(message)})
            for record in records:
                if not record["path"].isascii():  # other programs refuse bytes that are not UTF-8
                    record["path"] = os.fsencode(record["path"]).decode(errors="backslashreplace")
        if self.kind == ".csv":
            return self._csv(records)
        return "".join(map(_json_line, records))

    @property
    def _columns(self) -> Sequence[str]:
        has = {"outputs": self.has_outputs, "time": self.has_times}
        columns = _BOX_COLUMNS if self.has_boxes else _CLASS_COLUMNS
        return [name for name in columns if has.get(name, True)]

    def _csv(self, records: list[Record]) -> str:
        lines, columns = list[str](), self._columns
        writer = csv.writer(SimpleNamespace(write=lines.append))
        for record in _one_row_a_box(records) if self.has_boxes else records:
            outputs = record.pop("outputs", None)
            for column in ("path", "label", "error"):
                if (cell := record.get(column)) and cell.startswith(_FORMULA_STARTS):
                    record[column] = f"'{cell}"
            writer.writerow(map(record.get, columns))
            if outputs is not None:  # the last cell but one. The writer is slow to scan so much
                lines[-1] = lines[-1].removesuffix(",\r\n") + f'"{_numbers(outputs)}",\r\n'
        return "".join(lines)

    def _write_parquet(self, lines: BinaryIO, target: BinaryIO) -> None:
        """A Parquet file cannot be continued, so it is made from JSON Lines at the end."""
        import pyarrow as pa
        import pyarrow.json
        import pyarrow.parquet

        best = {"class_id": pa.int64(), "label": pa.string(), "score": pa.float64()}
        if self.has_boxes:
            detection = pa.struct({"box": pa.list_(pa.float64()), **best})
            columns = {"width": pa.int64(), "height": pa.int64(), "detections": pa.list_(detection)}
        elif self.has_outputs:
            columns = {**best, "outputs": pa.list_(pa.list_(pa.float64()))}
        else:
            columns = best
        if self.has_times:
            columns = {"time": pa.float64(), **columns}
        schema = pa.schema(
            {"path": pa.string(), "index": pa.int64(), **columns, "error": pa.string()}
        )
        parsing = pa.json.ParseOptions(explicit_schema=schema)
        with pa.parquet.ParquetWriter(target, schema) as writer:
            while group := b"".join(lines.readlines(_ROW_GROUP_BYTES)):
                reading = pa.json.ReadOptions(use_threads=False, block_size=len(group))
                writer.write_table(pa.json.read_json(io.BytesIO(group), reading, parsing))


def _heading(origin: Origin) -> str:
    return printable(str(origin)) + ("" if origin.time is None else f" at {origin.time:.3f} s")


def _origin_record(origin: Origin) -> Record:
    time = {} if origin.time is None else {"time": origin.time}
    return {"path": origin.path, "index": origin.row, **time}


def _json_line(record: Record) -> str:
    if (outputs := record.pop("outputs", None)) is None:
        return _to_json(record) + "\n"
    return f'{_to_json(record)[:-1]}, "outputs": {_numbers(outputs)}}}\n'


def _numbers(outputs: list[Any]) -> str:
    """As JSON. orjson writes floats ten times as fast as `json`, but refuses some file names."""
    return orjson.dumps(outputs).decode()


def _one_row_a_box(records: Iterable[Record]) -> Iterator[Record]:
    """An image with no box keeps a row."""
    for record in records:
        for found in record.get("detections") or [{}]:
            yield record | found | dict(zip(_CORNERS, found.get("box", ()), strict=False))


@dataclass
class TensorPredictions:
    """What a classifier gives for a batch, or any other model that is not a detector."""

    arrays: Sequence[Array]
    labels: Sequence[str] | None

    def records(self, flat: bool = False, outputs: bool = True) -> list[Record]:
        """With `flat`, each of the `outputs` is one list, whatever its shape."""
        records = self._best_records()
        if not outputs:
            return records
        arrays = map(_flat, self.arrays) if flat else self.arrays
        for record, *values in zip(records, *map(_without_nan, arrays), strict=True):
            record["outputs"] = values
        return records

    def descriptions(self) -> list[str]:
        return [
            _name_and_score(best) if best else "; ".join(map(_range_of, outputs))
            for best, *outputs in zip(self._best_records(), *self.arrays, strict=True)
        ]

    def best_classes(self) -> list[list[int]]:
        """Each input's `TOP` best, in order. Of equal scores, the first class's is the better."""
        scores = _flat(self.arrays[0]).astype(np.float64)
        numbers: list[list[int]] = np.argsort(-scores, kind="stable")[:, :TOP].tolist()
        return numbers

    def _best_records(self) -> list[Record]:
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
    name = printable(class_name(best["class_id"], best["label"]))
    return name if best["score"] is None else f"{name} (score {best['score']:.4g})"


def _range_of(x: Array) -> str:
    return f"{'x'.join(map(str, x.shape))} values from {x.min():.4g} to {x.max():.4g}"


@dataclass
class BoxPredictions:
    """What a detector gives for a batch, with the images' heights and widths."""

    found: Sequence[Detections]
    sizes: Sequence[Pair]

    def records(self, flat: bool = False, outputs: bool = True) -> list[Record]:
        return [
            {"width": width, "height": height, "detections": _rounded(found)}
            for found, (height, width) in zip(self.found, self.sizes, strict=True)
        ]

    def descriptions(self) -> list[str]:
        return list(map(_count_and_table, self.found))


Predictions = TensorPredictions | BoxPredictions


def _rounded(found: Detections) -> list[Record]:
    return [
        {"box": [round(x, 2) for x in box], "score": round(score, 6), "class_id": n, "label": label}
        for box, score, n, label in found
    ]


def _count_and_table(found: Detections) -> str:
    count = f"{len(found) or 'no'} object{'' if len(found) == 1 else 's'}"
    rows = [
        ["", class_name(n, label), f"{score:.3f}", "box", *(str(round(x)) for x in box)]
        for box, score, n, label in found
    ]
    return f"{count}\n{format_table(rows, '<<>>>>>>')}" if rows else count
