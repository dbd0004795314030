"""The classifiers that benchmarks.int8_classifiers saves, and benchmarks.gpu.int8 reads."""

from __future__ import annotations

from pathlib import Path

NETWORKS = ("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k")


def model_file(folder: Path, network: str, form: str) -> Path:
    return folder / f"{network}.{form}.popcnn"
