"""Answers as text: for people, as JSON Lines or as CSV."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from popcnn.bulk.answers import Boxes, Outputs, Record
from popcnn.bulk.reading import Failure, Origin
from popcnn.tables import printable

_CLASS_COLUMNS = ("path", "index", "class_id", "label", "score", "outputs", "error")
_CORNERS = ("x0", "y0", "x1", "y1")
_BOX_COLUMNS = (*_CLASS_COLUMNS[:2], "width", "height", *_CLASS_COLUMNS[2:5], *_CORNERS, "error")
# A spreadsheet runs a cell that starts with one of these. The apostrophe keeps escaping reversible.
_FORMULA_STARTS = tuple("=+-@\t\r\n'")

_to_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Results(NamedTuple):
    """Of one chunk."""

    origins: Sequence[Origin]
    answers: Outputs | Boxes | None
    failures: Sequence[Failure]


Encode = Callable[[Results], str]


def for_people(results: Results) -> str:
    descriptions = results.answers.descriptions() if results.answers else []
    pairs = zip(results.origins, descriptions, strict=True)
    return "".join(f"{printable(str(origin))}: {text}\n" for origin, text in pairs)


def printed_json(results: Results) -> str:
    """Failures go to stderr alone."""
    return _lines(_answered(results, str))


def json_lines(results: Results) -> str:
    return _lines(_every_input(results))


def flat_json_lines(results: Results) -> str:
    """For Parquet, whose columns have one type."""
    if isinstance(answers := results.answers, Outputs):
        results = results._replace(answers=replace(answers, is_flat=True))
    return json_lines(results)


def class_csv(results: Results) -> str:
    records = _every_input(results)
    for record in records:
        if "outputs" in record:
            record["outputs"] = _to_json(record["outputs"])
    return _csv(records, _CLASS_COLUMNS)


def box_csv(results: Results) -> str:
    return _csv(_one_row_a_box(_every_input(results)), _BOX_COLUMNS)


def csv_header(boxes: bool) -> str:
    return ",".join(_BOX_COLUMNS if boxes else _CLASS_COLUMNS) + "\r\n"


def _answered(results: Results, spell: Callable[[str], str]) -> list[Record]:
    records = results.answers.records() if results.answers else []
    pairs = zip(results.origins, records, strict=True)
    return [{"path": spell(path), "index": row, **record} for (path, row), record in pairs]


def _every_input(results: Results) -> list[Record]:
    """In a file, a failure has a row too."""
    records = _answered(results, _as_unicode)
    for place, (path, row), message in results.failures:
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
