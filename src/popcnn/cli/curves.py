"""The plot of `popcnn train --plot`, under the names that tests/cli/test_overwriting.py imports."""

from popcnn.training.report import draw_plot as draw
from popcnn.training.report import is_plot

__all__ = ["draw", "is_plot"]
