"""Writes a stage's epilogue as calls to kernels/epilogue.cuh. Every kernel and path shares it."""

from __future__ import annotations

from string import Template

import numpy as np

from popcnn.backends.cuda.constants import Constants, padded_channels
from popcnn.backends.cuda.layouts import Haloed, c_type, instantiate
from popcnn.backends.cuda.placement import Placement
from popcnn.graph.graph import Node
from popcnn.graph.operations import Add, Affine, Normalize, Threshold, Truncate
from popcnn.graph.tensor import Array, Kind
from popcnn.plan import raw_sums
from popcnn.plan.stage import Plan, Product, Stage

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
    template <class Sums>
    INLINE void apply(const Call& call, Site at, bool first_tap, const Sums& raw) {
      $apply
    }
    INLINE void finish(const Call& call, Site at) {
      $finish
    }
  };""")
_REGISTER_TYPES = {
    Kind.BITS: "Bits<V>",
    Kind.INTEGER: "Numbers<int, V>",
    Kind.FLOAT: "Numbers<float, V>",
}
# `raw - level` must fit 16 signed bits.
_MAX_REACH_IN_PAIRS = 2**15 - 2


def write_epilogue(plan: Plan, stage: Stage, placement: Placement, constants: Constants) -> str:
    return _Writer(plan, stage, placement, constants).write()


class _Writer:
    """Variables are numbered, so that no layer's name reaches the source."""

    def __init__(self, plan: Plan, stage: Stage, placement: Placement, constants: Constants):
        self._types, self._stage = plan.types, stage
        self._placement, self._constants = placement, constants
        self._lines: dict[str, list[str]] = {
            part: [] for part in ("members", "fetch_tables", "fetch_tensors", "apply", "finish")
        }
        self._variables: dict[str, str] = {}

    def write(self) -> str:
        stage, direct = self._stage, self._direct_threshold()
        for name in stage.loads:
            self._define(name, self._load(name))
        if stage.product and not direct:
            self._define(stage.product.name, self._sums(stage.product))
        for node in stage.epilogue:
            self._define(node.name, self._compare_raw(node) if node is direct else self._step(node))
        for node in stage.pools:
            best = self._member(_REGISTER_TYPES[self._types[node.name].kind])
            operand = self._variables[node.operands[0]]
            self._lines["apply"].append(f"pool(first_tap, {best}, {operand});")
            self._store(node.name, best, "finish")
        indent = {part: "\n" + " " * (4 if part == "members" else 6) for part in self._lines}
        return _EPILOGUE.substitute({p: indent[p].join(lines) for p, lines in self._lines.items()})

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
                return f"truncate<{bound}>({x})"
        raise AssertionError(f"no CUDA epilogue for {type(node.operation).__name__}")

    def _sums(self, product: Product) -> str:
        if product.normalize is not None:
            centres = self._table(raw_sums.pixel_centres(product))
            return (
                f"sums_of_pixels(raw, {centres}, {product.normalize.scale.view(np.uint32)[0]:#x})"
            )
        if product.precision is Kind.BITS:
            return f"sums_of_bits(raw, {self._table(_narrow(raw_sums.weight_totals(product)))})"
        return "sums_of_floats(raw)"

    def _direct_threshold(self) -> Node | None:
        product = self._stage.product
        return self._stage.direct_threshold if product and product.precision != Kind.FLOAT else None

    def _compare_raw(self, node: Node) -> str:
        product = self._stage.product
        assert product is not None and isinstance(node.operation, Threshold)
        levels = raw_sums.raw_levels(product, node.operation)
        if raw_sums.raw_reach(product) > _MAX_REACH_IN_PAIRS:
            return f"threshold(raw_sums(raw), {self._table(levels)})"
        return f"threshold_in_pairs(raw, {self._table((0x8000 - levels).astype(np.uint16))})"

    def _load(self, name: str) -> str:
        place = self._placement.tensors[name]
        layout = place.layout
        stored = "Bits<V>" if isinstance(layout, Haloed) else f"Stored<{c_type(layout.dtype)}, V>"
        member = self._member(stored)
        self._lines["fetch_tensors"].append(f"{place}::load(call, at, {member});")
        return f"widen({member})"

    def _table(self, values: Array) -> str:
        """Values by channel, or by border class and channel."""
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
