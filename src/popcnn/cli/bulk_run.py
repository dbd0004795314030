"""What `popcnn run` does, once its flags are checked."""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from popcnn.bulk import rows
from popcnn.bulk.answerer import finds_boxes
from popcnn.bulk.job import Job
from popcnn.bulk.listing import Listing
from popcnn.bulk.result_file import Output, Request, ResultFile
from popcnn.bulk.workers import run_here
from popcnn.cli.coco_results import CocoResults
from popcnn.cli.drawings import Drawings, holds_only_drawings
from popcnn.cli.options import opening_device
from popcnn.cli.terminal import ErrorCount, progress_bar, report_warning
from popcnn.graph.file import network_bytes
from popcnn.runtime.model import network_of


@dataclass
class Run:
    job: Job
    inputs: Sequence[Path]
    model_files: Callable[[], Iterable[Path]]
    output: Path | None
    coco: Path | None
    draw: Path | None
    resume: bool
    overwrite: bool
    ray: str | None

    def __post_init__(self) -> None:
        self._errors = ErrorCount()
        left_out = self.draw if self.draw and holds_only_drawings(self.draw) else None
        self._listing = Listing(self.inputs, self.job.reader, self._errors.report, left_out)

    def to_the_end(self) -> int:
        """Gives the number of inputs that failed."""
        if not self._listing.chunks:
            return self._errors.count
        outputs = self._outputs()
        with ExitStack() as stack:
            for output in outputs:
                stack.enter_context(output.opened())
            for output in outputs:
                output.begin()
            skipped = self._report_earlier(outputs) if outputs else 0
            unfinished = [output for output in outputs if not output.is_complete]
            if skipped < self._listing.chunks:
                self._answer_from(skipped, unfinished)
            for output in unfinished:
                output.finish()
        return self._errors.count

    def _outputs(self) -> list[Output]:
        if not (self.output or self.coco or self.draw):
            return []
        model, outputs = self.job.model, list[Output]()
        request = Request(
            self._identity(), self._listing, self.model_files, self.resume, self.overwrite
        )
        if self.output:
            outputs.append(_result_file(self.output, request, finds_boxes(model)))
        if self.coco:
            outputs.append(CocoResults(self.coco, request, model.labels))
        if self.draw:
            outputs.append(Drawings(self.draw, request, self.inputs))
        return outputs

    def _report_earlier(self, outputs: list[Output]) -> int:
        """Gives the number of chunks that every output has already."""
        earlier = min((output.progress for output in outputs), key=lambda x: x.chunks)
        if earlier.failures:
            where = "; their rows say why" if self.output else ""
            self._errors.report(f"{earlier.failures:,} input(s) failed before{where}")
        for output in outputs:
            if output.is_complete:
                report_warning(f"{output.path} is complete already")
        return earlier.chunks

    def _identity(self) -> dict[str, str]:
        job = self.job
        return {
            "the model, its labels or its preprocessing": hashlib.sha256(
                network_bytes(network_of(job.model))
            ).hexdigest(),
            "--threshold, --iou or --distance-iou": repr(job.selection),
            "--device": job.device,
            "--precision": job.precision,
        }

    def _answer_from(self, skipped: int, outputs: list[Output]) -> None:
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
            for number, (done, digest) in enumerate(zip(results, digests, strict=True), skipped):
                for failure in done.failures:
                    self._errors.report(failure.message, failure.origin.path)
                if self.output is None:
                    print(done.text, end="", file=pipe or sys.stdout, flush=True)
                for output in outputs:
                    if output.progress.chunks == number:
                        output.add(done, digest)
                inputs += done.answered + len(done.failures)
                show(inputs, listing.inputs)


def _result_file(path: Path, request: Request, boxes: bool) -> ResultFile:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        from popcnn.bulk.parquet import write_parquet

        return ResultFile(path, request, convert=functools.partial(write_parquet, boxes=boxes))
    return ResultFile(path, request, header=rows.csv_header(boxes) if suffix == ".csv" else "")


def encoder(output: Path | None, json: bool, boxes: bool) -> rows.Encode:
    if output is None:
        return rows.printed_json if json else rows.for_people
    csv = rows.box_csv if boxes else rows.class_csv
    by_suffix = {".jsonl": rows.json_lines, ".csv": csv, ".parquet": rows.flat_json_lines}
    return by_suffix[output.suffix.lower()]
