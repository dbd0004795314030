"""Mutates text by its words, numbers and lines, and a weights file by its floats."""

import re
import struct

import numpy as np

from tests.fuzz.values import FLOATS, near

_NUMBER = re.compile(rb"(?<![\w.])-?\d{1,20}(\.\d+)?(e-?\d+)?")
_SPELLINGS = [b"", b"+1", b"1_0", b"0x10", b"1e", b"--1", b"1,5", b".", "−1".encode(), b"9" * 5000]  # noqa: RUF001


def mutate_text(text, donor, words, draw):
    """`words` are lines that the format knows."""
    for _ in range(draw.choice([1, 1, 2, 3])):
        lines, numbers = text.split(b"\n"), list(_NUMBER.finditer(text))
        at, way = draw.randint(0, len(lines)), draw.random()
        if way < 0.5 and numbers:
            number = draw.choice(numbers)
            text = text[: number.start()] + _respelt(number, draw) + text[number.end() :]
            continue
        if way < 0.75:
            lines[at:at] = [draw.choice(words)]
        elif way < 0.9:
            section = draw.choice(donor.split(b"\n\n")[1:] or [donor])
            at = draw.choice([index for index, line in enumerate(lines) if not line] or [at])
            lines[at:at] = [b"", section] * draw.choice([1, 1, 1, 2, 5])
        else:
            del lines[at : at + draw.choice([1, 1, 4])]
        text = b"\n".join(lines)
    return text


def mutate_floats(content, draw):
    """Of a file of 32-bit words."""
    words = np.frombuffer(content, "<f4", len(content) // 4).copy()
    start = draw.randint(0, len(words))
    if draw.random() < 0.15:
        at = 4 * draw.randrange(5)
        return content[:at] + struct.pack("<I", near(2, draw) % 2**32) + content[at + 4 :]
    with np.errstate(over="ignore"):
        words[start :: draw.choice([1, 3])][: draw.choice([1, 1, 8, 999])] = draw.choice(FLOATS)
    return words.tobytes()


def _respelt(number, draw):
    if (way := draw.random()) < 0.05:
        return draw.choice(_SPELLINGS)
    if way < 0.1 or number[1] or number[2]:
        return repr(draw.choice(FLOATS)).encode()
    return str(near(int(number[0]), draw)).encode()
