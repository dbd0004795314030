"""The ways in which PyTorch gets a twin's candidates suppressed and onto the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from benchmarks.gpu.detector_twin import Twin, suppress_in_rounds
from benchmarks.gpu.twin import as_graph

Detect = Callable[[], list[np.ndarray]]


class Peer:
    """Each way gives rows of boxes for each image. Its graph reads `pixels` where they lie.

    It is told what no user could know beforehand: the fewest candidates and rounds that will do.
    """

    def __init__(self, twin: Twin, pixels: Tensor, threshold: float, iou: float) -> None:
        self._twin, self._pixels, self._threshold, self._iou = twin, pixels, threshold, iou
        raw = twin.raw_boxes(pixels).float()
        passing = (raw[..., 4].sigmoid(), twin.scores(raw).flatten(1))
        self.count = max(1, *(int((x > threshold).sum(1).max()) for x in passing))
        self.replay, self._rows = self._record(lambda rows: rows)

    def ways(self) -> dict[str, Detect]:
        return {
            "in the graph": self._in_the_graph(),
            "torchvision on the GPU": self._on_the_gpu,
            "torchvision on the host": self._on_the_host(),
        }

    def _record(self, finish: Callable[[Tensor], Tensor]) -> tuple[Callable[[], None], Tensor]:
        results = []
        replay = as_graph(
            lambda x: results.append(finish(self._twin.candidates(x, self.count))), self._pixels
        )
        return replay, results[-1]

    def _to_the_host(self, finish: Callable[[Tensor], Tensor]) -> Detect:
        """The rows above the threshold, copied by the graph itself."""
        pinned = torch.empty_like(self._rows, device="cpu").pin_memory()
        replay, _ = self._record(lambda rows: pinned.copy_(finish(rows), non_blocking=True))
        stream, rows = torch.cuda.current_stream(), pinned.numpy()

        def detect() -> list[np.ndarray]:
            replay()
            stream.synchronize()
            counts = rows[..., 4] > self._threshold
            return [boxes[wanted] for boxes, wanted in zip(rows, counts, strict=True)]

        return detect

    def _in_the_graph(self) -> Detect:
        rows = self._twin.candidates(self._pixels, self.count)

        def survivors(rounds: int) -> Tensor:
            return suppress_in_rounds(rows.clone(), self._iou, rounds)[..., 4] > self._threshold

        greedy = survivors(self.count)
        rounds = next(n for n in range(1, self.count + 1) if torch.equal(survivors(n), greedy))
        return self._to_the_host(lambda rows: suppress_in_rounds(rows, self._iou, rounds))

    def _on_the_host(self) -> Detect:
        candidates = self._to_the_host(lambda rows: rows)

        def suppress(rows: Tensor) -> np.ndarray:
            return rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], self._iou)].numpy()

        return lambda: [suppress(torch.from_numpy(rows)) for rows in candidates()]

    def _on_the_gpu(self) -> list[np.ndarray]:
        """One call for the batch: a class of an image is a group."""
        self.replay()
        images, places = (self._rows[..., 4] > self._threshold).nonzero(as_tuple=True)
        rows = self._rows[images, places]
        groups = (rows[:, 5] * len(self._rows) + images).unique(return_inverse=True)[1]
        kept = batched_nms(rows[:, :4], rows[:, 4], groups, self._iou)
        rows = torch.column_stack([rows, images])[kept].cpu().numpy()
        return [rows[rows[:, 6] == image, :6] for image in range(len(self._rows))]
