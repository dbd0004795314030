"""Files of class names."""

from __future__ import annotations

import re
from pathlib import Path

from popcnn.errors import ModelError
from popcnn.formats.text import read_text
from popcnn.runtime.model import Model, network_of

_COMMENT_AFTER_NAME = re.compile(r"(?<=\s)#(\s.*)?$")


def read_labels(path: Path, classes: int | None = None) -> list[str]:
    """One name a line. Blank lines, comments, and spaces around a name do not count.

    A class may be called `#` or `;`. So lines that start with one are names if there are then just
    `classes` names.
    """
    lines = [name for line in read_text(path).split("\n") if (name := line.strip())]
    names = [_COMMENT_AFTER_NAME.sub("", line).rstrip() for line in lines]
    return names if len(names) == classes else [name for name in names if name[0] not in "#;"]


def with_labels_from(model: Model, path: Path) -> Model:
    labels = read_labels(path, network_of(model).classes)
    try:
        return model.with_labels(labels)
    except ModelError as error:
        raise ModelError(f"{path}: {error}, each on its own line, with no header") from None
