"""How often a classifier is right, and what it takes each class for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from popcnn.bulk.inputs import Chunk, chunks_of, describe_fallbacks
from popcnn.bulk.job import ChunkResult, Job, run_locally
from popcnn.bulk.rows import TOP
from popcnn.data.dataset import open_source
from popcnn.data.examples import Examples, Source, are_numbers, in_class_order, match_names
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.images import Fitting, fitting_of
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.vision.classifier import is_classifier
from popcnn.vision.folders import OnError


def open_test_set(path: Path, model: Model, on_error: OnError) -> tuple[Examples, Source]:
    """The test set, or everything if there is none, numbered as the model's classes are."""
    network = network_of(model)
    if not is_classifier(network):
        raise InputError(
            f"only a classifier can be evaluated. This model's first output has the shape "
            f"{model.output_shapes[0]}, not one score a class"
        )
    fitting = fitting_of(network)  # refuses a model that takes no images
    labels = model.labels or ()
    source = open_source(path, on_error, labels).numbered_for(network.classes)
    examples, names = source.splits[-1], source.names or ()
    if names and (not source.is_numbered or len(match_names(names, labels)) == len(set(names))):
        examples.require_classes_below(len(names), "its data set")
        numbers = _class_numbers(names, model, examples.origin)
        examples = replace(examples, classes=np.array(numbers)[examples.classes])
    elif are_numbers(labels) and tuple(labels) in (tuple(sorted(labels)), in_class_order(labels)):
        examples = _by_numeric_labels(examples, source, labels)
    examples.require_classes_below(network.classes, "the model")
    if fitting.preprocessing.resize is None:
        _require_first_size(examples, fitting)
    return examples, source


def _require_first_size(examples: Examples, fitting: Fitting) -> None:
    """One error at once, where every image would get it."""
    try:
        first, _ = next(examples.decode(fitting, lambda message: None))
    except InputError:  # none can be read, and each will say why
        return
    fitting.require_resize(first.shape[:2])


def _class_numbers(folders: Sequence[str], model: Model, origin: str) -> list[int]:
    labels, count = model.labels or (), network_of(model).classes
    numbers = match_names(folders, labels)
    if synsets := network_of(model).synsets:  # then a label lists its class's synonyms
        first_synonyms = [label.partition(",")[0] for label in labels]
        numbers = match_names(folders, synsets) | match_names(folders, first_synonyms) | numbers
    unknown = [name for name in folders if name not in numbers]
    if not unknown:
        return [numbers[name] for name in folders]
    if not numbers and are_numbers(folders):
        return [int(name) for name in folders]
    if not labels and len(folders) == count:
        return list(range(count))
    raise InputError(
        f"{origin} has the folders {unknown[:10]}, which are not among the model's {count} "
        f"classes. Rename them, or list the folders' names in the model's order with --labels"
    )


def _by_numeric_labels(examples: Examples, source: Source, labels: Sequence[str]) -> Examples:
    """For a model trained on numbered folders, which may start at 1, or be in text order.

    If every number in the data is also a label, each means that label. Otherwise, 0 means the
    smallest label, 1 the next, and so on.
    """
    values = np.array([int(label) for label in labels])
    ascending = np.argsort(values, kind="stable")
    if all(np.isin(part.classes, values).all() for part in source.splits):
        ranks = np.searchsorted(values[ascending], examples.classes)
        return replace(examples, classes=ascending[ranks])
    examples.require_classes_below(len(labels), "the model")
    return replace(examples, classes=ascending[examples.classes])


def classify(job: Job, examples: Examples) -> AbstractContextManager[Iterator[ChunkResult]]:
    """Starts the workers, as for `popcnn run`."""
    images, most = examples.images, job.reader.largest_batch
    if not isinstance(images, np.ndarray):
        return run_locally(job, chunks_of(images, job.reader))
    parts = (range(len(images))[start : start + most] for start in range(0, len(images), most))
    return run_locally(job, (Chunk((examples.origin,), rows, images[rows]) for rows in parts))


def evaluate_classifier(
    model: Model,
    examples: Examples,
    results: Iterable[ChunkResult],
    on_error: OnError,
    warn: OnError,
    progress: Progress,
) -> tuple[Array, int]:
    """The confusion matrix, with a row for each true class and a column for each answer; and how
    many images have their class among the five best.
    """
    classes, top5_correct = network_of(model).classes, 0
    matrix = np.zeros((classes, classes), np.int64)
    for result, numbers in with_input_numbers(results, len(examples), on_error, warn, progress):
        truths = examples.classes[numbers]
        best = np.array(result.best_classes, np.int64).reshape(-1, min(classes, TOP))
        np.add.at(matrix, (truths, best[:, 0]), 1)
        top5_correct += int((best == truths[:, None]).sum())
    if not matrix.any():
        raise InputError(f"none of the images of {examples.origin} can be read")
    return matrix, top5_correct


def with_input_numbers(
    results: Iterable[ChunkResult], total: int, on_error: OnError, warn: OnError, progress: Progress
) -> Iterator[tuple[ChunkResult, list[int]]]:
    """Each result, with the numbers of the inputs that could be read. It reports the others."""
    done, fallbacks = 0, Counter[str]()
    for result in results:
        for failure in result.failures:
            on_error(failure.message)
        unreadable = {failure.place for failure in result.failures}
        yield result, [done + n for n in range(result.inputs) if n not in unreadable]
        done += result.inputs
        fallbacks += result.fallbacks
        progress(done, total)
    if fallbacks:
        warn(describe_fallbacks(fallbacks))
