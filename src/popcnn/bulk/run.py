"""`popcnn run`: takes the inputs through a job to the outputs, from where an earlier run ended."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from popcnn.bulk.cluster import run_on_ray
from popcnn.bulk.drawings import Drawings, DrawnVideo, holds_only_drawings
from popcnn.bulk.frames import run_on_video
from popcnn.bulk.inputs import ErrorCount, Listing, describe_fallbacks
from popcnn.bulk.job import ChunkResult, Job, run_locally
from popcnn.bulk.outputs import CocoResults, Output, ResultFile, RunSettings
from popcnn.graph.file import network_bytes
from popcnn.runtime.model import network_of
from popcnn.vision.videos import is_video


@dataclass(frozen=True)
class Destinations:
    """The flags of the same names."""

    output: Path | None = None
    coco: Path | None = None
    draw: Path | None = None
    resume: bool = False
    overwrite: bool = False

    def __bool__(self) -> bool:
        return bool(self.output or self.coco or self.draw)


class Run:
    """Within `opened`, if there is work left, take every result of `started`.

    `model_files` gives the files that the model came from, which no output may replace.
    """

    def __init__(
        self,
        job: Job,
        inputs: Sequence[Path],
        model_files: Callable[[], Iterable[Path]],
        to: Destinations,
        errors: ErrorCount,
        warn: Callable[[str], object],
    ) -> None:
        self._job = replace(job, keeps_boxes=bool(to.coco or to.draw), keeps_pixels=bool(to.draw))
        self._inputs, self._model_files, self._to = inputs, model_files, to
        self._errors, self._warn = errors, warn
        skipped_folder = to.draw if to.draw and holds_only_drawings(to.draw) else None
        self.listing = Listing(inputs, self._job.reader, errors.report, skipped_folder)
        self.inputs_done = 0
        self.video_share = 0.0  # of the one that is being read
        self._earlier_chunks = 0  # that every output has already
        self._unfinished: list[Output] = []

    @contextmanager
    def opened(self) -> Iterator[bool]:
        """Says whether there is work left. The outputs are finished on leaving without an error."""
        outputs = list(self._outputs()) if self._to and self.listing.chunks else []
        with ExitStack() as stack:
            for output in outputs:
                stack.enter_context(output.opened())
            for output in outputs:
                output.begin()
            if outputs:
                self._resume(outputs)
            yield self._earlier_chunks < self.listing.chunks
            for output in self._unfinished:
                output.finish()

    @contextmanager
    def started(self, ray: str | None) -> Iterator[Iterator[ChunkResult]]:
        """Starts the workers, here or at a `ray` address. Gives the chunks' results in order."""
        job, chunks = self._job, iter(self.listing)
        self.inputs_done = sum(x.size for x in itertools.islice(chunks, self._earlier_chunks))
        others = (chunk for chunk in chunks if not chunk.is_video)
        if (first := next(others, None)) is None:
            _ = job.runner  # so that a bad device is reported here
            yield self._written(iter(()))
            return
        chunks = itertools.chain([first], others)
        workers = run_on_ray(job, chunks, ray, self._inputs) if ray else run_locally(job, chunks)
        with workers as results:
            yield self._written(results)

    def _outputs(self) -> Iterator[Output]:
        job, rows, to = self._job, self._job.rows, self._to
        assert rows
        model_digest = hashlib.sha256(network_bytes(network_of(job.model))).hexdigest()
        run = {
            "the model, its labels or its preprocessing": model_digest,
            "--threshold, --iou or --distance-iou": repr(job.selection),
            "--device": job.device,
            "--precision": job.precision,
            "--decoder": job.decoder,
            "--no-outputs": str(not rows.has_outputs),
        }
        if rows.has_times:
            run["the columns"] = "with time"
        settings = RunSettings(
            run, self.listing, self._model_files, to.resume, to.overwrite, self._warn
        )
        if to.output:
            yield ResultFile(to.output, settings, rows.header, rows.convert)
        if to.coco:
            yield CocoResults(to.coco, settings, job.model.labels or ())
        if to.draw and rows.has_times and is_video(to.draw):
            yield DrawnVideo(to.draw, settings)
        elif to.draw:
            yield Drawings(to.draw, settings, self._inputs)

    def _resume(self, outputs: list[Output]) -> None:
        earlier = min((output.progress for output in outputs), key=lambda x: x.chunks)
        self._earlier_chunks = earlier.chunks
        if earlier.failures:
            where = "; their rows say why" if self._to.output else ""
            self._errors.report(f"{earlier.failures:,} input(s) failed before{where}")
        for output in outputs:
            if output.is_complete:
                self._warn(f"{output.path} is complete already")
            else:
                self._unfinished.append(output)

    def _written(self, results: Iterator[ChunkResult]) -> Iterator[ChunkResult]:
        first, fallbacks = self._earlier_chunks, Counter[str]()
        entries = itertools.islice(enumerate(self.listing.entries()), first, None)
        for number, (chunk, digest) in entries:
            parts = run_on_video(self._job, chunk.paths[0]) if chunk.is_video else [next(results)]
            for result in parts:
                self._errors.report_failures(result.failures)
                self.inputs_done, self.video_share = self.inputs_done + result.inputs, result.share
                fallbacks += result.fallbacks
                yield result  # before it is saved, so that a kill loses no row that is only printed
                for output in self._unfinished:
                    if output.progress.chunks == number:
                        output.add(result, digest)
        if fallbacks:
            self._warn(describe_fallbacks(fallbacks))
