"""Describes each stage to the kernel templates, as a C++ struct of constants and an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from popcnn.backends.cuda import filters
from popcnn.backends.cuda.constants import Constants, padded_channels
from popcnn.backends.cuda.epilogue import write_epilogue
from popcnn.backends.cuda.layouts import Gathered, Haloed, instantiate
from popcnn.backends.cuda.placement import Place, Placement
from popcnn.backends.cuda.tiles import Work
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Kind, TensorType
from popcnn.graph.window import Window
from popcnn.plan.borders import border_classes
from popcnn.plan.products import SignProduct
from popcnn.plan.stage import Plan

_NO_POOL = Window((1, 1))


@dataclass(frozen=True)
class Step:
    """A stage, or the copy that stages its pixels or floats. One barrier parts it from the next."""

    stage: int
    body: str  # of its struct
    work: Work
    caller_slots: tuple[int, ...]  # of the inputs and outputs that it touches
    function: str = ""  # its template, if it has no product
    items: int = 0  # that this template hands to threads, for one image


def make_steps(plan: Plan, placement: Placement, constants: Constants) -> Iterator[Step]:
    written_backwards: dict[int, bool] = {}
    for index, stage in enumerate(plan.stages):
        if stage.product and stage in placement.staged:
            yield _staging(index, stage.product, placement.staged[stage], placement)
        # A stage starts where the writer of its largest input ended: that part is still in L2.
        largest = max(placement.reads(stage), key=lambda place: place.layout.image_bytes)
        backwards = bool(stage.product) and not written_backwards.get(largest.slot)
        written_backwards.update({placement.destination(s).slot: backwards for s in stage.stores})
        yield _stage(index, plan, placement, constants, backwards)


def _staging(index: int, product: SignProduct, staged: Place, placement: Placement) -> Step:
    tensor, source = product.source_type, placement.tensors[product.source]
    assert isinstance(staged.layout, Haloed)
    lines = [
        f"  static constexpr Operand KIND = Operand::{product.precision.name};",
        f"  using Domain = {_domain(tensor, _NO_POOL)};",
        f"  using From = {source};",
        f"  using To = {staged};",
    ]
    pixels = tensor.size // tensor.channels
    traffic = source.layout.image_bytes + staged.layout.image_bytes
    work = Work(tensor.channels, pixels, traffic_bytes=traffic)
    caller_slots = placement.caller_slots([source])
    if staged.layout.kind is Kind.PIXELS and tensor.channels <= 4 and tensor.extent[1] % 4 == 0:
        return Step(index, "\n".join(lines), work, caller_slots, "stage_pictures", pixels // 4)
    words = pixels * staged.layout.pixel_words
    return Step(index, "\n".join(lines), work, caller_slots, "stage_input", words)


def _stage(
    index: int, plan: Plan, placement: Placement, constants: Constants, backwards: bool
) -> Step:
    stage = plan.stages[index]
    pool = stage.pool or _NO_POOL
    lines = [f"  using Domain = {_domain(stage.domain, pool)};"]
    lines.append(f"  static constexpr bool BACKWARDS = {str(backwards).lower()};")
    touched = placement.reads(stage) + [placement.destination(store) for store in stage.stores]
    steps = 0
    if stage.product:
        source = placement.source_of(stage)
        assert isinstance(source.layout, Gathered)
        lines.append(f"  using Product = {_product(stage.product, source, constants)};")
        steps = divide_up(filters.window_words(stage.product, source.layout), filters.STEP_WORDS)
    epilogue = write_epilogue(plan, stage, placement, constants)
    lines.append(epilogue.source)
    rows, columns = map(min, pool.size, stage.domain.extent)
    work = Work(
        channels=stage.domain.channels,
        pixels=stage.pooled_extent[0] * stage.pooled_extent[1],
        taps=rows * columns,
        operand=stage.product.precision if stage.product else None,
        steps=steps,
        held_bytes=epilogue.held_bytes,
        table_bytes=epilogue.table_bytes,
        traffic_bytes=sum(place.layout.image_bytes for place in touched),
    )
    caller_slots = placement.caller_slots(touched)
    if stage.product:
        return Step(index, "\n".join(lines), work, caller_slots)
    items = work.pixels * divide_up(work.channels, 8)
    return Step(index, "\n".join(lines), work, caller_slots, "elementwise", items)


def _slide(window: Window, axis: int) -> str:
    return instantiate("Slide", window.size[axis], window.stride[axis], window.pad_before[axis])


def _domain(tensor: TensorType, pool: Window) -> str:
    pooled = pool.output_extent(tensor.extent)
    axes = [instantiate("Axis", tensor.extent[i], pooled[i], _slide(pool, i)) for i in (0, 1)]
    return instantiate("::Domain", tensor.channels, *axes)


def _product(product: SignProduct, source: Place, constants: Constants) -> str:
    assert isinstance(source.layout, Gathered)
    return instantiate(
        "::Product",
        f"Operand::{product.precision.name}",
        source,
        *(_slide(filters.gathered_window(product, source.layout), axis) for axis in (0, 1)),
        *(
            instantiate("Classes", axis.first_inner, axis.last_inner, axis.count)
            for axis in border_classes(product)
        ),
        filters.load_unit(product, source.layout),
        constants.add(filters.pack_filters(product, source.layout)),
        padded_channels(product.weights.shape[0]),
    )
