"""Follows staircases through the graph, and hands their bits and bytes to the products."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import BINARY, FLOAT32, Array
from popcnn.transforms.recognize import stairs
from popcnn.transforms.recognize.codes import Code, code_after_move
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.encoding import code_from_source, code_from_values
from popcnn.transforms.recognize.overwriting import Overwriting
from popcnn.transforms.recognize.padding import behind_pads
from popcnn.transforms.recognize.products import Layer, lower_on_code, lower_on_floats
from popcnn.transforms.recognize.reach import ancestry, without_unreachable_levels
from popcnn.transforms.recognize.stairs import Stair
from popcnn.transforms.recognize.steps import (
    COMPARISONS,
    ROUNDINGS,
    constant_of,
    is_step,
    narrowed,
    tabulate,
)

_MOST_NAMED = 4


def lower_to_codes(graph: Graph, zero_sign: int | None) -> Graph:
    lowering = _Lowering(Draft(graph), zero_sign)
    for node in lowering.draft.visit():
        lowering.visit(node)
    for name in graph.outputs:
        lowering.code_of(name)
    if lowering.not_binary:
        _warn_of_zeros(lowering.not_binary)
    return lowering.draft.finish()


class _Lowering:
    def __init__(self, draft: Draft, zero_sign: int | None) -> None:
        self.draft = draft
        self.not_binary: dict[str, str] = {}  # products, with the bare signs that they read
        self._zero_sign = zero_sign
        self._constants: dict[str, Array] = {}
        self._stairs: dict[str, Stair] = {}
        self._codes: dict[str, Code | None] = {}
        self._overwriting = Overwriting(self._stairs, self._constants)

    def visit(self, node: Node) -> None:
        if is_step(node, self.draft.types):
            self._visit_step(node)
            return
        codes = [code for name in node.operands if (code := self.code_of(name))]
        if ops.is_conv(node.operation, FLOAT32):
            self._visit_product(node, node.operation)
        elif len(codes) == len(node.operands):
            self._record(node.name, code_after_move(self.draft, node, codes))

    def code_of(self, name: str) -> Code | None:
        """A staircase gets its code once something reads it that does not continue it."""
        stair = self._stairs.get(name)
        if stair and not stair.open and len(stair.edges) and name not in self._codes:
            self._encode(name, stair)
        return self._codes.get(name)

    def _visit_step(self, node: Node) -> None:
        name, step = node.name, node.operation
        if (constant := constant_of(step)) is not None:
            self._constants[name] = narrowed(constant)[None]
            return
        varying = [x for x in node.operands if x not in self._constants]
        if not varying:
            self._constants[name] = tabulate(step, *(self._constants[x] for x in node.operands))
            return
        # A second quantiser starts afresh, since it may give fewer levels that are not even.
        rounds = isinstance(step, ops.Activation) and step.function in ROUNDINGS
        if not rounds and all(x in self._stairs for x in varying):
            operands = [self._stairs.get(x) or self._constants[x] for x in node.operands]
            if stair := stairs.after_step(step, operands):
                self._stairs[name] = stair
                return
        if code := self._code_after_step(node, varying):
            self._record(name, code)
        elif stair := self._overwriting.stair_of(node) or self._first_stair(node):
            self._stairs[name] = stair

    def _code_after_step(self, node: Node, varying: list[str]) -> Code | None:
        codes = {name: code for name in varying if (code := self.code_of(name))}
        if len(codes) < len(set(varying)) or len({code.name for code in codes.values()}) > 1:
            return None
        tables = (codes[x].values if x in codes else self._constants[x] for x in node.operands)
        code = replace(codes[varying[0]], values=narrowed(tabulate(node.operation, *tables)))
        return code if code.is_even else None

    def _first_stair(self, node: Node) -> Stair | None:
        source = node.operands[0]
        match node.operation:
            case ops.WithConstant(function) as comparison if function in COMPARISONS:
                return stairs.of_comparison(source, comparison)
            case ops.Activation("sign"):
                return stairs.of_sign(source)
            case ops.Activation(function) if function in ROUNDINGS:
                if function != "round":  # its whole numbers are their own nearest
                    source = self.draft.add(f"{node.name}.whole", node.operation, source)
                low, high = ancestry(self.draft, source).limits()
                return stairs.of_rounding(source, float(np.min(low)), float(np.max(high)))
        return None

    def _encode(self, name: str, stair: Stair) -> None:
        draft = self.draft
        stair = without_unreachable_levels(draft, stair)
        overrides_zero = self._zero_sign is not None and stair.is_bare_sign
        if overrides_zero:
            stair = stair.joining(1, 2 if self._zero_sign == 1 else 0)
        code = code_from_source(draft, name, stair) if len(stair.edges) else None
        if code is None:
            self._codes[name] = code_from_values(draft, name, stair)
        elif overrides_zero:
            self._codes[name] = code
            draft.define_chain(name, code.decoder(draft), code.name)
        elif draft.nodes[name].operands == (stair.source,):
            self._codes[name] = code  # one step is the shortest way to the floats
        else:
            self._record(name, code)

    def _record(self, name: str, code: Code | None) -> None:
        """Floats come from the code too, unless they would then differ."""
        self._codes[name] = code
        if code and code.decodes_exactly(self.draft):
            self.draft.define_chain(name, code.decoder(self.draft), code.name)

    def _visit_product(self, node: Node, product: ops.Conv) -> None:
        source, window, fill = behind_pads(self.draft, node.operands[0], product.window)
        layer = Layer(node.name, replace(product, window=window), fill)
        code = self.code_of(source)
        if code and (weights := lower_on_code(self.draft, layer, code)):
            if code.bare_sign and weights == BINARY:
                self.not_binary[node.name] = code.bare_sign
        elif fill == 0:
            lower_on_floats(self.draft, layer, source)
        else:
            lower_on_floats(self.draft, Layer(node.name, product), node.operands[0])


def _warn_of_zeros(signs: dict[str, str]) -> None:
    named = [f"{product!r} (after {sign!r})" for product, sign in signs.items()]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    warnings.warn(
        f"a Sign that can give 0, which one bit cannot hold, keeps these layers on int8 kernels: "
        f"{', '.join(named[:_MOST_NAMED])}{more}. Their answers are exact. To run them binary, "
        f"say what the sign of 0 is with zero_sign=+1 or zero_sign=-1 (--zero-sign)",
        stacklevel=2,
    )
