"""Writes a stage's epilogue as calls to kernels/epilogue.cuh. Every kernel and path shares it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from popcnn.backends.cuda.codegen.layouts import Gathered, InRegisters, Planes, Ring
from popcnn.backends.cuda.codegen.level_lines import Lines, fit_lines
from popcnn.backends.cuda.codegen.placement import Placement
from popcnn.backends.cuda.codegen.source import (
    Constants,
    Formula,
    c_type,
    constant,
    instantiate,
    literal_or_table,
    narrowed,
)
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.tiles import WIDEST_TILE
from popcnn.backends.rounding import pad_last
from popcnn.graph import expressions, operations
from popcnn.graph.graph import Node
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.plan import raw_sums
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Plan, Stage, Store

# The methods of the struct, in the order in which a kernel calls them.
_METHODS = {
    "fetch_tables": "INLINE void fetch_tables(const Call& call, Site at)",
    "fetch_border_tables": "INLINE void fetch_border_tables(const Call& call, Site at)",
    "fetch_tensors": "INLINE void fetch_tensors(const Call& call, Site at)",
    "prefetch_tensors": "INLINE void prefetch_tensors(const Call& call, Site at)",
    "take_tensors": "INLINE void take_tensors(const Epilogue& other)",
    "apply": "template <class Sums>"  # for each tap of the pool
    " INLINE void apply(const Call& call, Site at, bool first_tap, const Sums& raw)",
    "merge": "template <class Fetch>"  # where threads share out the pool's taps
    " INLINE void merge(const Epilogue& other, Fetch fetch, bool wanted)",
    "finish": "INLINE void finish(const Call& call, Site at)",  # after the pool
}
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
    "fast_exp": "fast_exp({})",
    "fast_divide": "fast_divide({}, {})",
    "log": "logf({})",
    "softplus": "fmaxf({0}, 0) + log1pf(expf(-fabsf({0})))",
    "tanh": "tanhf({})",
    "erf": "erff({})",
    "sin": "sinf({})",
    "cos": "cosf({})",
    "power": "{1} == 2 ? {0} * {0} : powf({0}, {1})",
}


class Epilogue:
    """Variables are numbered, so that no layer's name reaches the source."""

    def __init__(self, plan: Plan, stage: Stage, placement: Placement, constants: Constants):
        self.held_bytes = 0  # of registers that each value needs while the main loop runs
        self.table_bytes = 0  # that each value loads after it
        self._types, self._stage = plan.types, stage
        self._placement, self._constants = placement, constants
        self._members: list[str] = []
        self._lines: dict[str, list[str]] = defaultdict(list)  # of each method
        self._variables: dict[str, str] = {}
        self._pairs: dict[str, str] = {}  # the values that are at hand as int16, two to a register
        self._planes: dict[str, str] = {}  # and those that are at hand as bit planes
        self._computing, self._fetching = "apply", "fetch_tables"

        for name in stage.loads:
            self._load(name)
        if (conv := stage.conv) and not (kernel_of(conv).threshold and stage.direct_threshold):
            self._sums(conv)
        lines = fit_lines(stage, plan.types)
        folded = {name for each in lines.values() for name in each.steps}
        for node in stage.epilogue:
            if node.name in lines:
                self._levels_on_lines(node.name, lines[node.name])
            elif node.name in folded:
                continue
            elif self._adds_pairs(node) and self._pairs.keys() >= set(node.operands):
                self._define_pairs(node.name, self._step(node, self._pairs))
            else:
                step = self._packed_threshold(node) or self._step(node, self._variables)
                self._define(node.name, step)
        for node in stage.pools:
            self._pool(node)
        self._computing = self._fetching = "finish"
        for node in stage.after_pools:
            self._define(node.name, self._step(node, self._variables))

    def source(self) -> str:
        lines = [*self._members]
        for method, signature in _METHODS.items():
            lines += [f"{signature} {{", *(f"  {line}" for line in self._lines[method]), "}"]
        return "\n    ".join(["template <int V> struct Epilogue {", *lines]) + "\n  };"

    def _sums(self, conv: Convolution) -> None:
        """In the form that their users want."""
        kernel = kernel_of(conv)
        users = [node for node in self._stage.nodes if conv.name in node.operands]
        if any(map(self._adds_pairs, users)) and (formula := kernel.sums_in_pairs(conv)):
            self._define_pairs(conv.name, self._formula(formula))
        elif self._only_as_floats(conv.name) and (formula := kernel.sums_as_floats(conv)):
            self._define(conv.name, self._formula(formula))
        else:
            self._define(conv.name, self._formula(kernel.sums(conv)))

    def _only_as_floats(self, name: str) -> bool:
        """Whether all its users would first convert these integers."""
        users = (node.operation for node in self._stage.nodes if name in node.operands)
        return all(store.value != name for store in self._stage.stores) and all(
            isinstance(user, operations.AsFloat | operations.Elementwise) for user in users
        )

    def _levels_on_lines(self, name: str, lines: Lines) -> None:
        bits, on_top = self._types[name].format.bits, f"t{len(self._variables)}"
        tables = (self._argument(literal_or_table(x)) for x in (lines.slopes, lines.offsets))
        operands = ", ".join([self._variables[lines.source], *tables])
        self._lines["apply"].append(f"const auto {on_top} = on_lines<{lines.limit}>({operands});")
        self._planes[name] = f"to_planes<{bits}, true>({on_top})"
        self._define(name, f"top_bits<{bits}>({on_top})")

    def _as_planes(self, name: str) -> str:
        bits = self._types[name].format.bits
        return self._planes.get(name, f"to_planes<{bits}>({self._variables[name]})")

    def _adds_pairs(self, node: Node) -> bool:
        """Whether it is an addition that 16 bits can hold."""
        add, result = node.operation, self._types[node.name]
        return (
            isinstance(add, operations.Add)
            and result.narrowest_dtype == np.int16
            and (add.channels == result.channels or add.channels % 8 == 0)
        )

    def _packed_threshold(self, node: Node) -> str | None:
        """A threshold straight from the accumulators, or from pairs, where that can be done."""
        conv, operation, name = self._stage.conv, node.operation, node.operands[0]
        if not isinstance(operation, operations.Threshold):
            return None
        if conv and name == conv.name and (threshold := kernel_of(conv).threshold):
            return self._formula(threshold(conv, operation))
        if name in self._pairs and 2 * self._types[name].bound + 1 < 2**15:
            levels = raw_sums.integer_levels(operation, self._types[name]).astype(np.int16)
            return f"threshold_in_pairs({self._pairs[name]}, {self._table(-levels)})"
        return None

    def _step(self, node: Node, variables: Mapping[str, str]) -> str:
        x, *others = (variables[name] for name in node.operands)
        operand = self._types[node.operands[0]]
        match node.operation:
            case operations.Threshold(levels) if operand.format == FLOAT32:
                return f"threshold({x}, {self._argument(literal_or_table(levels))})"
            case operations.Threshold() as threshold:
                levels = narrowed(raw_sums.integer_levels(threshold, operand))
                return f"threshold({x}, {self._table(levels)})"
            case operations.Add(channels):
                if self._types[node.name].format == FLOAT32 != operand.format:
                    x = f"as_float({x})"
                return f"add<{channels}, {operand.channels}>(at, {x}, {others[0]})"
            case operations.Truncate(bound):
                return f"truncate<{bound}, {int(self._bound(node.operands[0]) > bound)}>({x})"
            case operations.AsFloat():
                return f"as_float({x})"
            case operations.Quantize(factor, zero, high):
                return f"quantize<{zero}, {high}>({x}, {constant(factor)}())"
            case operations.Rescale() as rescale:
                return self._rescale(rescale, x, operand)
            case operations.Elementwise() as operation:
                return self._expression(operation.expression, [x, *others])
        raise AssertionError(f"no CUDA epilogue for {type(node.operation).__name__}")

    def _expression(self, expression: expressions.Expression, operands: list[str]) -> str:
        lines: list[str] = []

        def define(template: str, *arguments: str) -> str:
            lines.append(f"const auto t{len(lines)} = {template.format(*arguments)};")
            return f"t{len(lines) - 1}"

        def parameter(value: Any) -> str:
            return f"{self._argument(literal_or_table(np.atleast_1d(np.float32(value))))}[j]"

        result = expressions.interpret(
            expression,
            [f"float({x}[j])" for x in operands],
            parameter,
            {name: functools.partial(define, template) for name, template in PRIMITIVES.items()},
        )
        return f"for_channels<V>([&](int j) {{ {' '.join(lines)} return {result}; }})"

    def _rescale(self, rescale: operations.Rescale, x: str, operand: TensorType) -> str:
        """A table holds 32 bits, so a bias comes in two words."""
        are_wide = rescale.needs_64_bits(operand)
        upper = rescale.biases >> 32 if are_wide[0] else np.zeros(1)
        # On Hopper, CUDA 13.0 can lose a negation that feeds a maximum, so it must not see a -1.
        emit = self._table if (rescale.factors == -1).all() else self._integers
        factors = emit(np.resize(rescale.factors, operand.channels))
        tables = ", ".join([factors, *map(self._integers, (upper, rescale.biases))])
        types = ("long long" if is_wide else "int" for is_wide in are_wide)
        function = instantiate("rescale", *types, rescale.shift, rescale.low, rescale.high)
        return f"{function}({x}, {tables})"

    def _bound(self, name: str) -> float:
        """On the magnitude of a float value. It is known only for some kernels' sums."""
        conv = self._stage.conv
        return kernel_of(conv).bound(conv) if conv and conv.name == name else np.inf

    def _load(self, name: str) -> None:
        place = self._placement.tensors[name]
        dtype = None if isinstance(place.layout, Gathered) else place.layout.dtype
        member = self._held_bits(name) if dtype is None else self._held(dtype)
        is_gate = self._types[name].extent != self._stage.domain.extent
        site = "Site{at.image, 0, 0, at.channel}" if is_gate else "at"
        load = f"{place}::load(call, {site}, {member});"
        if isinstance(place.layout, Ring):  # so near that asking early would only cost registers
            self._lines["apply"].append(load)
        else:
            self._lines["fetch_tensors"].append(load)
            self._lines["take_tensors"].append(f"{member} = other.{member};")
        if isinstance(place.layout, Planes) and not is_gate:
            self._lines["prefetch_tensors"].append(f"{place}::prefetch<V>(call, at);")
        as_floats = name in self._planes and self._only_as_floats(name)
        self._define(name, f"{'as_float' if as_floats else 'widen'}({member})")
        if dtype in (np.int8, np.int16):
            self._pairs[name] = member if dtype == np.int16 else f"in_pairs({member})"

    def _pool(self, node: Node) -> None:
        tensor = self._types[node.name]
        dtype = np.promote_types(tensor.narrowest_dtype, np.int16)
        operand = self._variables[node.operands[0]]
        stores = (store for store in self._stage.stores if store.value == node.name)
        if isinstance(node.operation, operations.IntegerMean):
            self.held_bytes += 8
            best = self._member("Fragment<long long, V>")
        elif tensor.format == BINARY:
            best = self._held_bits(node.name)
        elif any(map(self._placement.stores_planes, stores)):
            best, operand = self._held_bits(node.name), self._as_planes(node.operands[0])
        else:
            best = self._held(dtype)
        self._lines["merge"].append(f"const auto their_{best} = fetched(other.{best}, fetch);")
        if isinstance(pool := node.operation, operations.MeanPool | operations.IntegerMean):
            self._lines["apply"].append(f"add_up(first_tap, at.repeated, {best}, {operand});")
            self._lines["merge"].append(f"add_up(false, !wanted, {best}, their_{best});")
            self._define(node.name, _mean(pool, best), "finish")
        else:
            if tensor.format.is_int32 and dtype == np.int16:
                operand = self._pairs.get(node.operands[0], operand)
                self._pairs[node.name] = best
            self._lines["apply"].append(f"pool(first_tap, {best}, {operand});")
            self._lines["merge"].append(f"if (wanted) pool(false, {best}, their_{best});")
            self._define(node.name, f"widen({best})", "finish")

    def _held(self, dtype: np.dtype[Any]) -> str:
        self.held_bytes += dtype.itemsize
        return self._member(f"Stored<{c_type(dtype)}, V>")

    def _held_bits(self, name: str) -> str:
        """A member for bits or bit planes, which take too few registers to count."""
        if (format := self._types[name].format) == BINARY:
            return self._member("Bits<V>")
        self._planes[name] = self._member(f"BitPlanes<V, {format.bits}>")
        return self._planes[name]

    def _formula(self, formula: Formula) -> str:
        return formula.template.format(*map(self._argument, formula.arguments))

    def _argument(self, argument: str | Array) -> str:
        return argument if isinstance(argument, str) else self._table(argument)

    def _integers(self, values: Array) -> str:
        """Their low 32 bits."""
        words = values.astype(np.int32)
        if words.min() == words.max():
            return f"Integer<{words[0]}>()"
        return self._table(narrowed(words))

    def _table(self, values: Array) -> str:
        """Values by channel, or by border class and channel."""
        self.table_bytes += values.itemsize
        padded = pad_last(values, WIDEST_TILE)
        table = instantiate("Table", self._constants.add(padded), padded.shape[-1])
        row = "Borders::class_of(at)" if values.ndim > 1 else "0"
        member = self._member(f"Stored<{c_type(values.dtype)}, V>")
        for method in [self._fetching, *["fetch_border_tables"] * (values.ndim > 1)]:
            self._lines[method].append(f"{table}::load(call, at, {row}, {member});")
        return member

    def _member(self, cuda_type: str) -> str:
        member = f"m{len(self._members)}"
        self._members.append(f"{cuda_type} {member};")
        return member

    def _define_pairs(self, name: str, expression: str) -> None:
        pairs = self._pairs[name] = f"p{len(self._variables)}"
        self._lines["apply"].append(f"const auto {pairs} = {expression};")
        self._define(name, f"widen({pairs})")

    def _define(self, name: str, expression: str, method: str | None = None) -> None:
        lines = self._lines[method or self._computing]
        variable = self._variables[name] = f"v{len(self._variables)}"
        lines.append(f"const auto {variable} = {expression};")
        lines += [self._store(store) for store in self._stage.stores if store.value == name]

    def _store(self, store: Store) -> str:
        name, layout = store.value, self._placement.destination(store).layout
        value = self._variables[name]
        if isinstance(layout, InRegisters):
            self._members.append("Fragment<float, V> result;")
            return f"result = {value};"
        if self._placement.stores_planes(store):
            value = self._as_planes(name)
        elif isinstance(layout, Planes | Ring) and layout.dtype == np.int16 and not store.part:
            value = self._pairs.get(name, value)
        return f"{self._placement.emit_destination(store)}::store(call, at, {value});"


def _mean(pool: operations.MeanPool | operations.IntegerMean, total: str) -> str:
    if isinstance(pool, operations.IntegerMean):
        return f"rounded_mean<{pool.window.taps}>({total})"
    cells = f"{pool.window.taps}.f" if pool.counts_padding else "Domain::cells(at)"
    return f"mean({total}, {cells})"
