"""Reading the small text files that people write: architectures and labels."""

from __future__ import annotations

from pathlib import Path

from popcnn import limits
from popcnn.errors import ModelError


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.TEXT_LENGTH.most + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8") from None
    limits.TEXT_LENGTH.require(len(text), str(path))
    return text
