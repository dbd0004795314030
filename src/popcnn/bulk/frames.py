"""Runs a job on a video. Its frames depend on each other, so this process decodes them in turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from popcnn.bulk.inputs import BATCH_BYTES, Batch, Chunk, Failure, Origin
from popcnn.bulk.job import ChunkResult, Job
from popcnn.errors import InputError
from popcnn.vision.videos import Frame, read_video


def run_on_video(job: Job, path: str) -> Iterator[ChunkResult]:
    """A result for each batch of frames; and a last one, which has the video's failure, if any."""
    share = 0.0

    def note(done: int, total: int) -> None:
        nonlocal share
        share = done / total

    try:
        for frames in _batches(read_video(path, progress=note), job.reader.largest_batch):
            rows, times = range(frames[0].index, frames[-1].index + 1), [x.time for x in frames]
            result = job(Chunk((path,), rows, [x.pixels for x in frames], times))
            yield replace(result, inputs=0, frames=frames, video=path, share=share)
    except InputError as error:
        message = str(error) if path in str(error) else f"{path}: {error}"
        failed = Batch(failures=[Failure(0, Origin(path), message)])
        yield ChunkResult(
            1, failed.failures, text=job.rows.encode(failed, None) if job.rows else ""
        )
    else:
        yield ChunkResult(1)


def _batches(frames: Iterator[Frame], most: int) -> Iterator[list[Frame]]:
    """The frames before an error are a batch too."""
    batch: list[Frame] = []
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == most or len(batch) * frame.pixels.nbytes >= BATCH_BYTES:
                yield batch
                batch = []
    except InputError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])
