"""A detector's twin in PyTorch, from `uint8` pixels to boxes, in as few kernels as it allows."""

from __future__ import annotations

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import popcnn
from benchmarks.gpu.twin import compiled
from popcnn.graph import operations as ops
from popcnn.graph.boxes import without_decoding
from popcnn.graph.graph import Node
from popcnn.runtime.model import network_of


class Twin:
    """The model's own graph and weights, in which batch norm is already folded."""

    def __init__(
        self, model: popcnn.Model, device: str, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        self._graph, heads = without_decoding(network_of(model))
        self._device, self._dtype, self._layout = device, dtype, layout
        self._layers = [
            (node.name, node.operands, self._layer(node), self._last_read_by(node))
            for node in self._graph.nodes
            if not isinstance(node.operation, ops.DecodeBoxes)
        ]
        assert model.preprocessing.mean == (0,)
        self._scale = self._tensor(model.preprocessing.scale)
        self._fields, self._class_scores = heads[0].fields, heads[0].decoding.class_scores
        # For each box: sigmoid * gain + offset is its centre, and exp * gain half its size.
        tables = []
        for head in heads:
            (height, width), decoding = head.raw.extent, head.decoding
            assert not decoding.squared
            row, column, anchor = np.indices((height, width, len(decoding.anchors))).reshape(3, -1)
            corner = np.column_stack([column, row]) - (decoding.scale_xy - 1) / 2
            gain = np.full_like(corner, decoding.scale_xy)
            cell = np.array([1 / width, 1 / height])
            tables.append(np.hstack([gain * cell, corner * cell, decoding.anchors[anchor] / 2]))
        pixels = np.tile(model.input_shapes[0][:0:-1], 3)
        self._table = self._tensor(np.concatenate(tables) * pixels, torch.float32)

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2) * self._scale).contiguous(memory_format=self._layout)

    def network(self, x: Tensor) -> list[Tensor]:
        values = dict.fromkeys(self._graph.inputs, x)
        for result, operands, layer, spent in self._layers:
            values[result] = layer(*[values[name] for name in operands])
            for name in spent:
                del values[name]  # so that the next layer reuses memory that is in L2
        return [values[name] for name in self._graph.outputs]

    def compiled(self) -> Twin:
        """The same twin, with its layers through `torch.compile`."""
        twin = copy.copy(self)
        twin.network = compiled(self.network)
        return twin

    def raw_boxes(self, pixels: Tensor) -> Tensor:
        heads = self.network(self.normalize(pixels))
        rows = [x.permute(0, 2, 3, 1).reshape(len(x), -1, self._fields) for x in heads]
        return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]

    def scores(self, raw: Tensor) -> Tensor:
        objectness, classes = raw[..., 4:5].sigmoid(), raw[..., 5:]
        if self._class_scores == "sigmoid":
            return objectness * classes.sigmoid()
        return objectness * classes.softmax(-1) if classes.shape[-1] > 1 else objectness

    def candidates(self, pixels: Tensor, count: int) -> Tensor:
        """Each image's best, in order: float32 rows of (x0, y0, x1, y1, score, class)."""
        raw, classes = self.raw_boxes(pixels), self._fields - 5
        best = raw[..., 4].topk(count, sorted=classes == 1).indices
        raw = raw.gather(1, best[..., None].expand(-1, -1, self._fields)).float()
        scores = self.scores(raw).flatten(1)
        if classes > 1:
            scores, pairs = scores.topk(count)
            boxes, class_ids = pairs // classes, pairs % classes
            raw, best = raw.gather(1, boxes[..., None].expand(-1, -1, 4)), best.gather(1, boxes)
        else:
            class_ids = torch.zeros_like(scores)
        gain, offset, anchor = self._table[best].chunk(3, dim=-1)
        centre, half = torch.addcmul(offset, raw[..., :2].sigmoid(), gain), raw[..., 2:4].exp()
        corners = [torch.addcmul(centre, half, anchor, value=sign) for sign in (-1, 1)]
        return torch.cat([*corners, scores[..., None], class_ids[..., None]], dim=-1)

    def _last_read_by(self, node: Node) -> list[str]:
        inner = sorted(set(node.operands) - set(self._graph.outputs))
        return [name for name in inner if self._graph.readers[name][-1] is node]

    def _tensor(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(np.array(values)).to(self._device, dtype or self._dtype)

    def _layer(self, node: Node) -> Callable[..., Tensor]:
        match node.operation:
            case ops.Conv(stored, window, groups, bias):
                weights = stored.values()
                filters = (
                    self._tensor(weights).permute(0, 3, 1, 2).clone(memory_format=self._layout)
                )
                rest = (self._tensor(bias), window.stride, window.pad_before, 1, groups)
                return lambda x: functional.conv2d(x, filters, *rest)
            case ops.Leaky(slopes=slopes):
                return lambda x: functional.leaky_relu_(x, float(slopes[0]))
            case ops.MaxPool(window=window):
                return lambda x: functional.max_pool2d(
                    x, window.size, window.stride, window.pad_before
                )
            case ops.Upsample(factor=factor):
                return lambda x: functional.interpolate(x, scale_factor=factor)
            case ops.Rearrange():
                return self._gather(node)
            case ops.Concatenate():
                return lambda *parts: torch.cat(parts, dim=1)
            case ops.Add():
                return torch.add
            case ops.AsFloat():
                return lambda x: x
        raise NotImplementedError(f"the twin has no {type(node.operation).__name__}")

    def _gather(self, node: Node) -> Callable[[Tensor], Tensor]:
        """One kernel, from and to the order that the layout has in memory."""
        order = (0, 2, 3, 1) if self._layout == torch.channels_last else (0, 1, 2, 3)
        source = self._graph.types[node.operands[0]]
        places = np.arange(source.size).reshape(1, *source.shape).transpose(order).argsort(None)
        wanted = places[node.operation.sources()][None].transpose(order)
        index, back = self._tensor(wanted.ravel(), torch.int64), np.argsort(order).tolist()

        def gather(x: Tensor) -> Tensor:
            values = x.permute(order).reshape(len(x), -1).index_select(1, index)
            return values.view(len(x), *wanted.shape[1:]).permute(back)

        return gather


def suppress_in_rounds(rows: Tensor, iou: float, rounds: int) -> Tensor:
    """Cluster-NMS, which a CUDA graph can hold. Enough rounds give what greedy suppression does.

    The scores of the boxes that go become 0.
    """
    a, b = rows[:, :, None], rows[:, None]
    sides = torch.minimum(a[..., 2:4], b[..., 2:4]) - torch.maximum(a[..., :2], b[..., :2])
    shared = sides.relu_().prod(-1)
    areas = shared.diagonal(dim1=1, dim2=2)
    overlaps = shared * (1 + 1 / iou) > areas[:, :, None] + areas[:, None]
    beats = (overlaps & (a[..., 5] == b[..., 5])).triu_(1)
    beaten = beats.any(1)
    for _ in range(rounds - 1):
        beaten = (beats > beaten[:, :, None]).any(1)
    rows[..., 4].masked_fill_(beaten, 0)
    return rows
