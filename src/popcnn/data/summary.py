"""What `train` and `eval` say about the data that they used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array

_LISTED_CLASSES = 30


@dataclass(frozen=True)
class DataSummary:
    labels: Sequence[str]
    splits: Mapping[str, tuple[str, Array]]  # where each came from, and its count of each class
    unused: Sequence[str]

    def lines(self) -> list[str]:
        lines = []
        for split, (origin, counts) in self.splits.items():
            present = np.flatnonzero(counts).tolist()
            listed = [f"{self.labels[n]} ({counts[n]:,})" for n in present[:_LISTED_CLASSES]]
            if len(present) > _LISTED_CLASSES:
                listed.append(f"and {len(present) - _LISTED_CLASSES:,} more classes")
            lines.append(f"{split}: {counts.sum():,} images from {origin}: {', '.join(listed)}")
        return lines + ([f"not used: {', '.join(self.unused)}"] if self.unused else [])

    def record(self) -> dict[str, object]:
        splits = {
            split: {"source": origin, "total": int(counts.sum()), "counts": counts.tolist()}
            for split, (origin, counts) in self.splits.items()
        }
        return {"classes": list(self.labels), **splits, "unused": list(self.unused)}
