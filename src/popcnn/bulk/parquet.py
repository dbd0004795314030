"""JSON Lines to Parquet. A Parquet file cannot be continued, so it is written last."""

from __future__ import annotations

import io
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

_GROUP_BYTES = 2**21  # of JSON, for a row group


def write_parquet(lines: BinaryIO, target: BinaryIO, boxes: bool) -> None:
    schema = _schema(boxes)
    parsing = pa.json.ParseOptions(explicit_schema=schema)
    with pa.parquet.ParquetWriter(target, schema) as writer:
        while group := b"".join(lines.readlines(_GROUP_BYTES)):
            reading = pa.json.ReadOptions(use_threads=False, block_size=len(group))
            writer.write_table(pa.json.read_json(io.BytesIO(group), reading, parsing))


def _schema(boxes: bool) -> Any:
    best = {"class_id": pa.int64(), "label": pa.string(), "score": pa.float64()}
    if boxes:
        detection = pa.struct({"box": pa.list_(pa.float64()), **best})
        answer = {"width": pa.int64(), "height": pa.int64(), "detections": pa.list_(detection)}
    else:
        answer = {**best, "outputs": pa.list_(pa.list_(pa.float64()))}
    return pa.schema({"path": pa.string(), "index": pa.int64(), **answer, "error": pa.string()})
