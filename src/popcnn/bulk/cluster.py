"""A job on a Ray cluster, through Ray Data."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import pickle
import re
import socket
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from popcnn.bulk.inputs import Chunk
from popcnn.bulk.job import ChunkResult, Job
from popcnn.bulk.loopback import keep_ray_on_loopback
from popcnn.errors import DeviceError, InputError, PopcnnError

_CHUNKS_PER_DATASET = 4096  # which bounds the names that are in memory at once
_WORKERS_PER_GPU = 4  # since one decodes far less than a GPU runs
_RETRIES = 10  # of a chunk whose worker died; limited, since the chunk may be the cause


@contextlib.contextmanager
def run_on_ray(
    job: Job, chunks: Iterable[Chunk], address: str, inputs: Sequence[Path]
) -> Iterator[Iterator[ChunkResult]]:
    """Gives the results in order. Every node must have the `inputs` at the same paths."""
    ray = _connect(address, job.threads)
    try:
        results = _results(ray, job, iter(chunks), [path for path in inputs if path.exists()])
        with contextlib.closing(results):
            yield results
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        raise DeviceError(f"the Ray cluster at {address} failed: {reason}") from None
    finally:
        ray.shutdown()


def _connect(address: str, cores: int | None) -> Any:
    """Gives the module `ray`, which a local cluster must configure before it is imported."""
    options = keep_ray_on_loopback() | {"num_cpus": cores} if address == "local" else {}
    import ray

    try:
        if "://" in address:
            raise ValueError("Ray Data does not run through Ray's client")
        if match := re.fullmatch(r"\[?(.+?)]?:([0-9]+)", address):
            # Where nothing listens, Ray would try again for many minutes.
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        import ray.data

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # of many kinds
        ray.shutdown()
        raise DeviceError(
            f"cannot use Ray at {address}: {error}. Give --ray the HOST:PORT that "
            f"`ray start --head` printed, or local"
        ) from None
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray


def _results(
    ray: Any, job: Job, chunks: Iterator[Chunk], inputs: list[Path]
) -> Generator[ChunkResult]:
    workers, gpus_each = _workers(job, ray.cluster_resources())
    arguments = (replace(job, threads=1), Path.cwd(), inputs)
    counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Retries)
    while part := list(itertools.islice(chunks, _CHUNKS_PER_DATASET)):
        rows = [{"chunk": pickle.dumps(numbered)} for numbered in enumerate(part)]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            _Worker,
            batch_size=None,
            fn_constructor_args=(*arguments, counter.remote(_RETRIES)),
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(rows))),
            num_cpus=1,
            num_gpus=gpus_each,
        )
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for result in map(pickle.loads, batch["done"].to_pylist()):
                if isinstance(result, Exception):
                    raise result
                yield result


def _workers(job: Job, resources: dict[str, float]) -> tuple[int, float]:
    """How many, and each one's share of a GPU."""
    device, gpus = job.device.strip().lower(), int(resources.get("GPU", 0))
    if not (cores := int(resources.get("CPU", 0))):
        raise DeviceError("the Ray cluster has no CPUs yet. Start a node with some")
    if device.startswith("cuda") and not gpus:
        raise DeviceError("the Ray cluster has no GPU. Use the device cpu")
    workers = min(cores, job.threads or cores)
    if gpus and device.startswith(("auto", "cuda")):
        return min(workers, gpus * _WORKERS_PER_GPU), 1 / _WORKERS_PER_GPU
    return workers, 0


class _Retries:
    """Ray Data retries a dead worker's chunk for ever; from 2.64, no option limits that."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._starts: collections.Counter[int] = collections.Counter()

    def may_start(self, chunk: int) -> bool:
        self._starts[chunk] += 1
        return self._starts[chunk] <= 1 + self._most


class _Worker:
    """Errors come back as values, since Ray would wrap them in tracebacks."""

    def __init__(self, job: Job, folder: Path, inputs: list[Path], retries: Any) -> None:
        self._job, self._retries = job, retries
        with contextlib.suppress(OSError):  # absolute paths do without it
            os.chdir(folder)
        self._missing = [folder / path for path in inputs if not path.exists()]

    def __call__(self, batch: dict[str, Any]) -> Any:
        import pyarrow

        results = [pickle.dumps(self._result(*pickle.loads(x))) for x in batch["chunk"]]
        return pyarrow.table({"done": pyarrow.array(results, pyarrow.large_binary())})

    def _result(self, number: int, chunk: Chunk) -> ChunkResult | PopcnnError:
        import ray

        if self._missing:
            return InputError(
                f"a Ray node has no {self._missing[0]}. Mount it at the same path on every node"
            )
        if not ray.get(self._retries.may_start.remote(number)):
            return DeviceError(
                f"Ray's workers die each time they have the {chunk.size} input(s) from "
                f"{chunk.paths[0]} on. If memory ran out, use fewer --threads"
            )
        try:
            return self._job(chunk)
        except PopcnnError as error:
            return error
