"""All that is done with a chunk, wherever it runs."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from popcnn.bulk.answerer import Answerer, reader_for
from popcnn.bulk.answers import Boxes
from popcnn.bulk.reading import Batch, Chunk, Failure, Origin, Reader
from popcnn.bulk.rows import Encode, Results
from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.runtime.model import Model
from popcnn.vision import Detections


class Found(NamedTuple):
    origin: Origin
    detections: Detections
    extent: Pair  # the image's height and width
    pixels: Array | None


class Done(NamedTuple):
    text: str
    answered: int
    failures: list[Failure]
    found: list[Found]  # what the job keeps


@dataclass(frozen=True)
class Job:
    model: Model
    encode: Encode
    device: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    selection: dict[str, Any] = field(default_factory=dict)
    keeps_boxes: bool = False
    keeps_pixels: bool = False

    @functools.cached_property
    def reader(self) -> Reader:
        return reader_for(self.model)

    @functools.cached_property
    def answerer(self) -> Answerer:
        return Answerer(self.model, self.device, self.threads, self.precision, **self.selection)

    def __getstate__(self) -> dict[str, Any]:
        """Each worker compiles for its own hardware."""
        return {name: value for name, value in vars(self).items() if name != "answerer"}

    def __call__(self, chunk: Chunk) -> Done:
        return self.answer(self.reader.read(chunk))

    def answer(self, batch: Batch) -> Done:
        answerer, answers, inputs = self.answerer, None, batch.inputs
        try:
            answers = None if inputs is None else answerer(inputs)
        except InputError as error:
            batch = batch.refused(error)
        found = []
        if self.keeps_boxes and isinstance(answers, Boxes) and inputs is not None:
            pixels = inputs if self.keeps_pixels else [None] * len(inputs)
            found = list(map(Found, batch.origins, answers.found, answers.sizes, pixels))
        text = self.encode(Results(batch.origins, answers, batch.failures))
        return Done(text, len(batch.origins), batch.failures, found)
