"""How often a classifier is right, and what it takes each class for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from popcnn.data.dataset import open_source
from popcnn.data.examples import Examples, Source, are_numbers, in_class_order, match_names
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.images import fitting_of
from popcnn.graph.tensor import Array
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model, network_of
from popcnn.vision.classifier import is_classifier
from popcnn.vision.folders import OnError

_BATCH_IMAGES, _BATCH_BYTES = 256, 2**24


def open_test_set(path: Path, model: Model, on_error: OnError) -> tuple[Examples, Source]:
    """The test set, or everything if there is none, numbered as the model's classes are."""
    network = network_of(model)
    if not is_classifier(network):
        raise InputError(
            f"only a classifier can be evaluated. This model's first output has the shape "
            f"{model.output_shapes[0]}, not one score a class"
        )
    fitting_of(network)  # refuses a model that takes no images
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
    return examples, source


def _class_numbers(folders: Sequence[str], model: Model, origin: str) -> list[int]:
    labels, count = model.labels or (), network_of(model).classes
    numbers = match_names(folders, labels)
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


def confusion_matrix(
    model: Model, engine: Engine, examples: Examples, on_error: OnError, progress: Progress
) -> Array:
    """Counts of images, with a row for each true class and a column for each answer."""
    fitting, classes = fitting_of(network_of(model)), network_of(model).classes
    matrix, done = np.zeros((classes, classes), np.int64), 0
    for images, truths in _batches(examples.decode(fitting, on_error)):
        outputs = engine.run_pictures(images)
        scores = outputs[0] if isinstance(outputs, tuple) else outputs
        np.add.at(matrix, (np.array(truths), scores.reshape(len(truths), -1).argmax(axis=1)), 1)
        images.clear()  # before the next are decoded
        done += len(truths)
        progress(done, len(examples))
    return matrix


def _batches(decoded: Iterable[tuple[Array, int]]) -> Iterator[tuple[list[Array], list[int]]]:
    images, truths, size = [], [], 0
    for image, truth in decoded:
        images.append(image)
        truths.append(truth)
        size += image.nbytes
        del image
        if len(truths) == _BATCH_IMAGES or size >= _BATCH_BYTES:
            yield images, truths
            images, truths, size = [], [], 0
    if truths:
        yield images, truths
