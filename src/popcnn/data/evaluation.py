"""How often a classifier is right, and what it takes each class for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from popcnn.data.examples import Examples, OnError
from popcnn.data.sources import open_source
from popcnn.engine import Engine
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.resizing import fitting_of
from popcnn.graph.tensor import Array
from popcnn.model import Model

_ARRAY_BATCH, _FILE_BATCH = 256, 16  # a file's picture may take many megabytes


def open_test_set(path: Path, model: Model, on_error: OnError) -> Examples:
    """The test part, or everything if there are no parts, numbered as the model's classes are."""
    network = model._network
    if network.heads or np.prod(model.output_shapes[0]) != network.classes:
        raise InputError(
            f"only a classifier can be evaluated. This model's first output has the shape "
            f"{model.output_shapes[0]}, not one score a class"
        )
    fitting_of(network)  # refuses a model that takes no pictures
    source = open_source(path, on_error)
    examples = source.test or source.train
    assert examples is not None
    is_named_alike = set(source.names or ()) <= set(model.labels or ())
    if source.names is not None and (is_named_alike or not source.is_numbered):
        numbers = _class_numbers(source.names, model, examples.origin)
        examples = replace(examples, classes=np.array(numbers)[examples.classes])
    examples.require_classes_below(network.classes, "the model")
    return examples


def confusion_matrix(
    model: Model, engine: Engine, examples: Examples, on_error: OnError, progress: Progress
) -> Array:
    """Counts of pictures, with a row for each true class and a column for each answer."""
    fitting, classes = fitting_of(model._network), model._network.classes
    matrix, done = np.zeros((classes, classes), np.int64), 0
    most = _ARRAY_BATCH if isinstance(examples.pictures, np.ndarray) else _FILE_BATCH
    decoded = examples.decode(fitting.channels, on_error)
    while batch := list(itertools.islice(decoded, most)):
        pictures, truths = zip(*batch, strict=True)
        outputs = engine.run_pictures(pictures)
        scores = outputs[0] if isinstance(outputs, tuple) else outputs
        np.add.at(matrix, (np.array(truths), scores.reshape(len(batch), -1).argmax(axis=1)), 1)
        done += len(batch)
        progress(done, len(examples))
    if not done:
        raise InputError(f"none of the pictures of {examples.origin} can be read")
    return matrix


def _class_numbers(folders: Sequence[str], model: Model, origin: str) -> list[int]:
    labels, count = model.labels or (), model._network.classes
    strangers = [name for name in folders if name not in labels]
    if not strangers:
        return [labels.index(name) for name in folders]
    if folders == tuple(strangers) and all(name.isdecimal() and len(name) < 10 for name in folders):
        return [int(name) for name in folders]
    if not labels and len(folders) == count:
        return list(range(count))
    raise InputError(
        f"{origin} has the folders {strangers[:10]}, which are not among the model's {count} "
        f"classes. Rename them, or list the folders' names in the model's order with --labels"
    )
