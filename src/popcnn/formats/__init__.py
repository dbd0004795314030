"""Readers of other tools' model formats. Each gives a `Network`."""

from collections.abc import Callable

Progress = Callable[[int, int], object]  # bytes read so far, and in all
