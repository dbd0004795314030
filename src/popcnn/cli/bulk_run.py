"""What `popcnn run` does, once its flags are checked."""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from popcnn.bulk import rows
from popcnn.bulk.answerer import finds_boxes
from popcnn.bulk.job import Done, Job
from popcnn.bulk.listing import Listing
from popcnn.bulk.result_file import ResultFile
from popcnn.bulk.workers import run_here
from popcnn.cli.coco_results import CocoResults
from popcnn.cli.drawings import Drawings
from popcnn.cli.options import opening_device
from popcnn.cli.terminal import ErrorCount, progress_bar, report_warning
from popcnn.graph.file import network_bytes


@dataclass
class Run:
    job: Job
    inputs: Sequence[Path]
    file: ResultFile | None
    coco: Path | None
    draw: Path | None
    ray: str | None

    def __post_init__(self) -> None:
        self._errors, self._answered = ErrorCount(), 0
        self._coco = CocoResults(self.coco, self.job.model.labels) if self.coco else None
        self._listing = Listing(self.inputs, self.job.reader, self._errors.report, self.draw)
        paths = (Path(path) for chunk in self._listing for path in chunk.paths)
        self._drawings = Drawings(self.draw, paths) if self.draw else None
        self._suffix = self.file.path.suffix.lower() if self.file else None
        self._boxes = finds_boxes(self.job.model)

    def to_the_end(self) -> int:
        """Gives the number of inputs that failed."""
        file, skipped = self.file, 0
        if not self._listing.chunks:
            return self._errors.count
        if file:
            file.begin(self._identity(), self._listing.digests())
            skipped = file.progress.chunks
            if earlier := file.progress.failures:
                self._errors.report(f"{earlier:,} input(s) failed before; their rows say why")
            if file.is_complete:
                report_warning(f"{file.path} is complete already")
                return self._errors.count
        if skipped < self._listing.chunks:
            self._answer_from(skipped)
        if self._coco and self._answered:
            self._coco.write()
        if file and self._suffix == ".parquet":
            from popcnn.bulk.parquet import write_parquet

            file.finish(functools.partial(write_parquet, boxes=self._boxes))
        elif file:
            file.finish()
        return self._errors.count

    def _identity(self) -> dict[str, str]:
        job = self.job
        return {
            "the model, its labels or its preprocessing": hashlib.sha256(
                network_bytes(job.model._network)
            ).hexdigest(),
            "--threshold, --iou or --distance-iou": repr(job.selection),
            "--device": job.device,
            "--precision": job.precision,
        }

    def _answer_from(self, skipped: int) -> None:
        listing, chunks = self._listing, iter(self._listing)
        inputs = sum(chunk.size for chunk in itertools.islice(chunks, skipped))
        pipe = None if sys.stdout.isatty() else sys.stdout  # the bar takes over a terminal's
        with ExitStack() as stack:
            if self.ray and pipe:  # Ray prints its news of lost workers, which is no result
                stack.enter_context(redirect_stdout(sys.stderr))
            with opening_device():
                if self.ray is None:
                    running = run_here(self.job, chunks)
                else:
                    from popcnn.bulk.cluster import run_on_ray

                    running = run_on_ray(self.job, chunks, self.ray, self.inputs)
                results = stack.enter_context(running)
            show = stack.enter_context(progress_bar("Running"))
            digests = itertools.islice(listing.digests(), skipped, None)
            for done, digest in zip(results, digests, strict=True):
                self._take(done, digest, pipe or sys.stdout)
                inputs += done.answered + len(done.failures)
                show(inputs, listing.inputs)

    def _take(self, done: Done, digest: str, stdout: TextIO) -> None:
        self._answered += done.answered
        for failure in done.failures:
            self._errors.report(failure.message, failure.origin.path)
        if self.file is None:
            print(done.text, end="", file=stdout, flush=True)
        else:
            has_header = self._suffix == ".csv" and not self.file.progress.chunks
            header = rows.csv_header(self._boxes) if has_header else ""
            self.file.add(header + done.text, len(done.failures), digest)
        for origin, found, pixels in done.found:
            if self._coco:
                self._coco.add(origin, found)
            if self._drawings and pixels is not None:
                self._drawings.add(origin, pixels, found)


def encoder(output: Path | None, json: bool, boxes: bool) -> rows.Encode:
    if output is None:
        return rows.printed_json if json else rows.for_people
    csv = rows.box_csv if boxes else rows.class_csv
    by_suffix = {".jsonl": rows.json_lines, ".csv": csv, ".parquet": rows.flat_json_lines}
    return by_suffix[output.suffix.lower()]
