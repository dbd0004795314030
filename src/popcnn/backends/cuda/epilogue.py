"""Writes a stage's epilogue as calls to kernels/epilogue.cuh. Every kernel and path shares it."""

from __future__ import annotations

from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from popcnn.backends.cuda.constants import Constants, padded_channels
from popcnn.backends.cuda.layouts import Gathered, Planes, c_type, instantiate
from popcnn.backends.cuda.placement import Placement
from popcnn.graph.graph import Node
from popcnn.graph.operations import Add, Affine, Normalize, Threshold, Truncate
from popcnn.graph.tensor import Array, Kind
from popcnn.plan import raw_sums
from popcnn.plan.products import SignProduct
from popcnn.plan.stage import Plan, Stage

_EPILOGUE = Template("""\
  template <int V>
  struct Epilogue {
    $members
    INLINE void fetch_tables(const Call& call, Site at) {
      $fetch_tables
    }
    INLINE void fetch_tensors(const Call& call, Site at) {
      $fetch_tensors
    }
    INLINE void prefetch_tensors(const Call& call, Site at) {
      $prefetch_tensors
    }
    template <class Sums>
    INLINE void apply(const Call& call, Site at, bool first_tap, const Sums& raw) {
      $apply
    }
    INLINE void finish(const Call& call, Site at) {
      $finish
    }
  };""")
_PARTS = ("members", "fetch_tables", "fetch_tensors", "prefetch_tensors", "apply", "finish")
# `raw - level` must fit 16 signed bits.
_MAX_REACH_IN_PAIRS = 2**15 - 2


@dataclass(frozen=True)
class Epilogue:
    source: str
    held_bytes: int  # of registers that each value needs while the product runs
    table_bytes: int  # that each value loads after it


def write_epilogue(
    plan: Plan, stage: Stage, placement: Placement, constants: Constants
) -> Epilogue:
    return _Writer(plan, stage, placement, constants).write()


class _Writer:
    """Variables are numbered, so that no layer's name reaches the source."""

    def __init__(self, plan: Plan, stage: Stage, placement: Placement, constants: Constants):
        self._types, self._stage = plan.types, stage
        self._placement, self._constants = placement, constants
        self._lines: dict[str, list[str]] = {part: [] for part in _PARTS}
        self._variables: dict[str, str] = {}
        self._held_bytes = self._table_bytes = 0

    def write(self) -> Epilogue:
        stage, product = self._stage, self._stage.product
        for name in stage.loads:
            self._define(name, self._load(name))
        if product and (product.precision is Kind.FLOAT or not stage.direct_threshold):
            self._define(product.name, self._sums(product))
        for node in stage.epilogue:
            self._define(node.name, self._compare_raw(node) or self._step(node))
        for node in stage.pools:
            self._pool(node)
        indent = {part: "\n" + " " * (4 if part == "members" else 6) for part in _PARTS}
        source = _EPILOGUE.substitute({p: indent[p].join(self._lines[p]) for p in _PARTS})
        return Epilogue(source, self._held_bytes, self._table_bytes)

    def _step(self, node: Node) -> str:
        x, *others = (self._variables[name] for name in node.operands)
        operand = self._types[node.operands[0]]
        match node.operation:
            case Threshold(levels) if operand.kind is Kind.FLOAT:
                return f"threshold({x}, {self._table(levels)})"
            case Threshold() as threshold:
                levels = _narrow(raw_sums.integer_levels(threshold, operand))
                return f"threshold({x}, {self._table(levels)})"
            case Affine(scale, bias):
                return f"affine({x}, {self._table(scale)}, {self._table(bias)})"
            case Normalize(mean, scale):
                return f"normalize({x}, {self._table(mean)}, {self._table(scale)})"
            case Add(channels):
                return f"add<{channels}, {operand.channels}>(at, {x}, {others[0]})"
            case Truncate(bound):
                return f"truncate<{bound}, {int(self._magnitude(node.operands[0]) > bound)}>({x})"
        raise AssertionError(f"no CUDA epilogue for {type(node.operation).__name__}")

    def _sums(self, product: SignProduct) -> str:
        if product.normalize is not None:
            centres = self._table(raw_sums.pixel_centres(product))
            return (
                f"sums_of_pixels(raw, {centres}, {product.normalize.scale.view(np.uint32)[0]:#x})"
            )
        if product.precision is Kind.BITS:
            return f"sums_of_bits(raw, {self._table(_narrow(raw_sums.weight_totals(product)))})"
        return "sums_of_floats(raw)"

    def _magnitude(self, name: str) -> float:
        """A bound on a float value, which is known only for sums of pixels."""
        product = self._stage.product
        if product is None or product.name != name or product.normalize is None:
            return np.inf
        return product.fan_in * product.normalize.pixel_magnitude

    def _compare_raw(self, node: Node) -> str | None:
        """A threshold on sums of bits or pixels, straight from the accumulators."""
        product = self._stage.product
        if product is None or product.precision is Kind.FLOAT:
            return None
        if node.operands != (product.name,) or not isinstance(node.operation, Threshold):
            return None
        levels = raw_sums.raw_levels(product, node.operation)
        if raw_sums.raw_reach(product) > _MAX_REACH_IN_PAIRS:
            return f"threshold(raw_sums(raw), {self._table(levels)})"
        return f"threshold_in_pairs(raw, {self._table((0x8000 - levels).astype(np.uint16))})"

    def _load(self, name: str) -> str:
        place = self._placement.tensors[name]
        member = self._held(None if isinstance(place.layout, Gathered) else place.layout.dtype)
        self._lines["fetch_tensors"].append(f"{place}::load(call, at, {member});")
        if isinstance(place.layout, Planes):
            self._lines["prefetch_tensors"].append(f"{place}::prefetch<V>(call, at);")
        return f"widen({member})"

    def _pool(self, node: Node) -> None:
        tensor = self._types[node.name]
        dtype = np.promote_types(tensor.narrowest_dtype, np.int16)
        best = self._held(None if tensor.kind is Kind.BITS else dtype)
        operand = self._variables[node.operands[0]]
        self._lines["apply"].append(f"pool(first_tap, {best}, {operand});")
        self._store(node.name, f"widen({best})", "finish")

    def _held(self, dtype: np.dtype[Any] | None) -> str:
        """A member for numbers of this type, or for bits."""
        self._held_bytes += 0 if dtype is None else dtype.itemsize
        return self._member("Bits<V>" if dtype is None else f"Stored<{c_type(dtype)}, V>")

    def _table(self, values: Array) -> str:
        """Values by channel, or by border class and channel."""
        self._table_bytes += values.itemsize
        offset = self._constants.add_table(values)
        table = instantiate("Table", offset, padded_channels(values.shape[-1]))
        row = "Product::border_class(at)" if values.ndim > 1 else "0"
        member = self._member(f"Stored<{c_type(values.dtype)}, V>")
        self._lines["fetch_tables"].append(f"{table}::load(call, at, {row}, {member});")
        return member

    def _member(self, cuda_type: str) -> str:
        member = f"m{len(self._lines['members'])}"
        self._lines["members"].append(f"{cuda_type} {member};")
        return member

    def _define(self, name: str, expression: str) -> None:
        variable = self._variables[name] = f"v{len(self._variables)}"
        self._lines["apply"].append(f"const auto {variable} = {expression};")
        self._store(name, variable, "apply")

    def _store(self, name: str, variable: str, part: str) -> None:
        for store in self._stage.stores:
            if store.name == name:
                place = self._placement.destination(store)
                self._lines[part].append(f"{place}::store(call, at, {variable});")


def _narrow(integers: Array) -> Array:
    """Tables compete with the operands for the cache's bandwidth."""
    return integers.astype(np.int16) if np.abs(integers).max() < 2**15 else integers
