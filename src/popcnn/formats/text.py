"""Reading the small text files that people write: architectures and labels."""

from __future__ import annotations

from pathlib import Path

from popcnn.errors import ModelError

MAX_TEXT_LENGTH = 2**22


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_LENGTH + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8") from None
    if len(text) > MAX_TEXT_LENGTH:
        raise ModelError(f"{path} is past the limit of {MAX_TEXT_LENGTH:,} characters")
    return text
