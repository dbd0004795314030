"""Comparisons with peers. Run each from the root as `python -m benchmarks.NAME`."""
