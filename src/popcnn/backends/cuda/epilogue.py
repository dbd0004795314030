"""Writes a stage's epilogue as calls to kernels/epilogue.cuh. Every kernel and path shares it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from popcnn.backends.cuda.constants import Constants, constant, padded_channels
from popcnn.backends.cuda.layouts import Gathered, Planes, c_type, instantiate
from popcnn.backends.cuda.number_filters import Rescaling
from popcnn.backends.cuda.placement import Placement
from popcnn.graph import expressions
from popcnn.graph.graph import Node
from popcnn.graph.operations import (
    Add,
    AsFloat,
    Elementwise,
    IntegerMean,
    MeanPool,
    Quantize,
    Rescale,
    Threshold,
    Truncate,
)
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.plan import raw_sums
from popcnn.plan.convolutions import Convolution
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
    template <class Fetch>
    INLINE void merge(const Epilogue& other, Fetch fetch, bool wanted) {
      $merge
    }
    INLINE void finish(const Call& call, Site at) {
      $finish
    }
  };""")
_PARTS = (
    "members",
    "fetch_tables",
    "fetch_tensors",
    "prefetch_tensors",
    "apply",
    "merge",
    "finish",
)
PRIMITIVES = {
    "negate": "-{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "minimum": "-max_or_nan(-{}, -{})",
    "maximum": "max_or_nan({}, {})",
    "at_most": "-max_or_nan(-{}, -{})",
    "at_least": "max_or_nan({}, {})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "where": "{} ? {} : {}",
    "abs": "fabsf({})",
    "sign": "{0} > 0 ? 1.f : {0} < 0 ? -1.f : {0}",
    "floor": "floorf({})",
    "round": "rintf({})",
    "sqrt": "sqrtf({})",
    "exp": "expf({})",
    "fast_exp": "__expf({})",
    "fast_divide": "__fdividef({}, {})",
    "log": "logf({})",
    "softplus": "fmaxf({0}, 0) + log1pf(expf(-fabsf({0})))",
    "tanh": "tanhf({})",
    "erf": "erff({})",
    "power": "{1} == 2 ? {0} * {0} : powf({0}, {1})",
}
# `raw - level` must fit 16 signed bits.
_MAX_REACH_IN_PAIRS = 2**15 - 2


@dataclass(frozen=True)
class Epilogue:
    source: str
    held_bytes: int  # of registers that each value needs while the product runs
    table_bytes: int  # that each value loads after it


def write_epilogue(
    plan: Plan,
    stage: Stage,
    placement: Placement,
    constants: Constants,
    rescaling: Rescaling | None = None,
) -> Epilogue:
    """`rescaling` is for a product with float filters."""
    return _Writer(plan, stage, placement, constants).write(rescaling)


class _Writer:
    """Variables are numbered, so that no layer's name reaches the source."""

    def __init__(self, plan: Plan, stage: Stage, placement: Placement, constants: Constants):
        self._types, self._stage = plan.types, stage
        self._placement, self._constants = placement, constants
        self._lines: dict[str, list[str]] = {part: [] for part in _PARTS}
        self._variables: dict[str, str] = {}
        self._held_bytes = self._table_bytes = 0
        self._computing, self._fetching = "apply", "fetch_tables"

    def write(self, rescaling: Rescaling | None) -> Epilogue:
        stage, conv = self._stage, self._stage.conv
        for name in stage.loads:
            self._define(name, self._load(name))
        if conv is not None and conv.kernel.weights != BINARY:
            self._define(conv.name, self._sums_of_numbers(conv, rescaling))
        elif conv and (conv.kernel.input == FLOAT32 or not stage.direct_threshold):
            self._define(conv.name, self._sums(conv))
        for node in stage.epilogue:
            self._define(node.name, self._compare_raw(node) or self._step(node))
        for node in stage.pools:
            self._pool(node)
        self._computing = self._fetching = "finish"
        for node in stage.after_pools:
            self._define(node.name, self._step(node))
        indent = {part: "\n" + " " * (4 if part == "members" else 6) for part in _PARTS}
        source = _EPILOGUE.substitute({p: indent[p].join(self._lines[p]) for p in _PARTS})
        return Epilogue(source, self._held_bytes, self._table_bytes)

    def _step(self, node: Node) -> str:
        x, *others = (self._variables[name] for name in node.operands)
        operand = self._types[node.operands[0]]
        match node.operation:
            case Threshold(levels) if operand.format == FLOAT32:
                return f"threshold({x}, {self._table(levels)})"
            case Threshold() as threshold:
                levels = _narrow(raw_sums.integer_levels(threshold, operand))
                return f"threshold({x}, {self._table(levels)})"
            case Add(channels):
                return f"add<{channels}, {operand.channels}>(at, {x}, {others[0]})"
            case Truncate(bound):
                return f"truncate<{bound}, {int(self._magnitude(node.operands[0]) > bound)}>({x})"
            case AsFloat():
                return f"as_float({x})"
            case Quantize(factor, zero):
                return f"quantize<{zero}>({x}, {constant(factor)}())"
            case Rescale() as rescale:
                return self._rescale(rescale, x, operand)
            case Elementwise() as operation:
                return self._expression(operation.expression, [x, *others])
        raise AssertionError(f"no CUDA epilogue for {type(node.operation).__name__}")

    def _expression(self, expression: expressions.Expression, operands: list[str]) -> str:
        lines: list[str] = []

        def define(template: str, *arguments: str) -> str:
            lines.append(f"const auto t{len(lines)} = {template.format(*arguments)};")
            return f"t{len(lines) - 1}"

        result = expressions.interpret(
            expression,
            [f"float({x}[j])" for x in operands],
            lambda value: f"{self._floats(np.atleast_1d(np.float32(value)))}[j]",
            {name: functools.partial(define, template) for name, template in PRIMITIVES.items()},
        )
        return f"for_channels<V>([&](int j) {{ {' '.join(lines)} return {result}; }})"

    def _rescale(self, rescale: Rescale, x: str, operand: TensorType) -> str:
        """A table holds 32 bits, so a bias comes in two halves."""
        are_wide = rescale.needs_64_bits(operand)
        upper = rescale.biases >> 32 if are_wide[0] else np.zeros(1)
        # On Hopper, CUDA 13.0 can lose a negation that feeds a maximum, so it must not see a -1.
        spell = self._table if (rescale.factors == -1).all() else self._integers
        factors = spell(np.resize(rescale.factors, operand.channels))
        tables = ", ".join([factors, *map(self._integers, (upper, rescale.biases))])
        types = ("long long" if is_wide else "int" for is_wide in are_wide)
        function = instantiate("rescale", *types, rescale.shift, rescale.low, rescale.high)
        return f"{function}({x}, {tables})"

    def _sums(self, conv: Convolution) -> str:
        if conv.normalize is not None:
            centres = self._table(raw_sums.pixel_centres(conv))
            return f"sums_of_pixels(raw, {centres}, {conv.normalize.scale.view(np.uint32)[0]:#x})"
        if conv.kernel.input == BINARY:
            return f"sums_of_bits(raw, {self._table(_narrow(raw_sums.weight_totals(conv)))})"
        return "sums_of_floats(raw)"

    def _sums_of_numbers(self, conv: Convolution, rescaling: Rescaling | None) -> str:
        if rescaling:
            scales, biases = map(self._floats, rescaling)
            return f"biased_sums(raw, {scales}, {biases})"
        if conv.zero == 0:
            return "raw_sums(raw)"
        return f"sums_of_bytes(raw, {self._table(raw_sums.byte_centres(conv))})"

    def _magnitude(self, name: str) -> float:
        """A bound on a float value, which is known only for sums of pixels."""
        conv = self._stage.conv
        if (
            (conv is None or conv.kernel.weights != BINARY)
            or conv.name != name
            or not conv.normalize
        ):
            return np.inf
        return conv.fan_in * conv.normalize.pixel_magnitude

    def _compare_raw(self, node: Node) -> str | None:
        """A threshold on sums of bits or pixels, straight from the accumulators."""
        conv = self._stage.conv
        if (conv is None or conv.kernel.weights != BINARY) or conv.kernel.input == FLOAT32:
            return None
        if node.operands != (conv.name,) or not isinstance(node.operation, Threshold):
            return None
        levels = raw_sums.raw_levels(conv, node.operation)
        if raw_sums.raw_reach(conv) > _MAX_REACH_IN_PAIRS:
            return f"threshold(raw_sums(raw), {self._table(levels)})"
        return f"threshold_in_pairs(raw, {self._table((0x8000 - levels).astype(np.uint16))})"

    def _load(self, name: str) -> str:
        place = self._placement.tensors[name]
        member = self._held(None if isinstance(place.layout, Gathered) else place.layout.dtype)
        is_gate = self._types[name].extent != self._stage.domain.extent
        site = "Site{at.image, 0, 0, at.channel}" if is_gate else "at"
        self._lines["fetch_tensors"].append(f"{place}::load(call, {site}, {member});")
        if isinstance(place.layout, Planes) and not is_gate:
            self._lines["prefetch_tensors"].append(f"{place}::prefetch<V>(call, at);")
        return f"widen({member})"

    def _pool(self, node: Node) -> None:
        tensor = self._types[node.name]
        dtype = np.promote_types(tensor.narrowest_dtype, np.int16)
        if isinstance(node.operation, IntegerMean):
            self._held_bytes += 8
            best = self._member("Numbers<long long, V>")
        else:
            best = self._held(None if tensor.format == BINARY else dtype)
        operand = self._variables[node.operands[0]]
        self._lines["merge"].append(f"const auto their_{best} = fetched(other.{best}, fetch);")
        if isinstance(pool := node.operation, MeanPool | IntegerMean):
            self._lines["apply"].append(f"add_up(first_tap, at.repeated, {best}, {operand});")
            self._lines["merge"].append(f"add_up(false, !wanted, {best}, their_{best});")
            self._define(node.name, _mean(pool, best), "finish")
        else:
            self._lines["apply"].append(f"pool(first_tap, {best}, {operand});")
            self._lines["merge"].append(f"if (wanted) pool(false, {best}, their_{best});")
            self._define(node.name, f"widen({best})", "finish")

    def _held(self, dtype: np.dtype[Any] | None) -> str:
        """A member for numbers of this type, or for bits."""
        self._held_bytes += 0 if dtype is None else dtype.itemsize
        return self._member("Bits<V>" if dtype is None else f"Stored<{c_type(dtype)}, V>")

    def _floats(self, values: Array) -> str:
        same = len(np.unique(values.view(np.uint32))) == 1
        return f"{constant(values.flat[0])}()" if same else self._table(values)

    def _integers(self, values: Array) -> str:
        """Their low 32 bits."""
        words = values.astype(np.int32)
        if words.min() == words.max():
            return f"Integer<{words[0]}>()"
        return self._table(_narrow(words))

    def _table(self, values: Array) -> str:
        """Values by channel, or by border class and channel."""
        self._table_bytes += values.itemsize
        offset = self._constants.add_table(values)
        table = instantiate("Table", offset, padded_channels(values.shape[-1]))
        row = "Borders::class_of(at)" if values.ndim > 1 else "0"
        member = self._member(f"Stored<{c_type(values.dtype)}, V>")
        self._lines[self._fetching].append(f"{table}::load(call, at, {row}, {member});")
        return member

    def _member(self, cuda_type: str) -> str:
        member = f"m{len(self._lines['members'])}"
        self._lines["members"].append(f"{cuda_type} {member};")
        return member

    def _define(self, name: str, expression: str, part: str | None = None) -> None:
        lines = self._lines[part or self._computing]
        variable = self._variables[name] = f"v{len(self._variables)}"
        lines.append(f"const auto {variable} = {expression};")
        for store in self._stage.stores:
            if store.value == name:
                place = self._placement.spell_destination(store)
                lines.append(f"{place}::store(call, at, {variable});")


def _mean(pool: MeanPool | IntegerMean, total: str) -> str:
    if isinstance(pool, IntegerMean):
        return f"rounded_mean<{pool.window.taps}>({total})"
    cells = f"{pool.window.taps}.f" if pool.counts_padding else "Domain::cells(at)"
    return f"mean({total}, {cells})"


def _narrow(integers: Array) -> Array:
    """Tables compete with the operands for the cache's bandwidth."""
    fits = -(2**15) < integers.min() <= integers.max() < 2**15
    return integers.astype(np.int16) if fits else integers
