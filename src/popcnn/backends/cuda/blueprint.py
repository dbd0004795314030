"""All that a plan becomes before any GPU is touched: source, constants, and what to launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from popcnn.backends.cuda import cost_model
from popcnn.backends.cuda.constants import Constants
from popcnn.backends.cuda.cost_model import Team
from popcnn.backends.cuda.placement import place_tensors
from popcnn.backends.cuda.steps import Step, make_steps
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import ThreadTile, Tile, WarpgroupTile
from popcnn.errors import ModelError
from popcnn.graph.tensor import Kind
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice

HEADERS = (
    "ptx",
    "values",
    "layouts",
    "epilogue",
    "geometry",
    "barriers",
    "warp_sums",
    "warp_product",
    "warpgroup_product",
    "elementwise",
)
# Kernels use 32-bit offsets.
MAX_ARRAY_BYTES = 2**31


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    uses_caller_arrays: bool
    team: Team | None = None  # set if it runs the whole network


class Blueprint:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.target = target
        self.placement = place_tensors(plan)
        constants = Constants()
        self.steps = list(make_steps(plan, self.placement, constants))
        self.constants = constants.content
        largest = max(self.placement.buffer_bytes + self.placement.caller_bytes)
        if max(largest, len(self.constants)) > MAX_ARRAY_BYTES:
            raise ModelError(
                "on a GPU, one image's tensor, and all weights together, may take at most 2 GiB. "
                "Use a smaller input, or the device cpu"
            )
        self.max_batch = MAX_ARRAY_BYTES // largest
        self.step_tiles = [self._own_kernel_tiles(step) for step in self.steps]
        self.team_tiles = {
            team: [_team_tile(step, team) for step in self.steps]
            for team in cost_model.teams(target)
        }

    def launches(self, batch: int) -> list[Launch]:
        """The fastest way to run a batch: one launch, or one for each step."""
        cycles = {
            team: cost_model.single_launch_cycles(tiles, batch, team)
            for team, tiles in self.team_tiles.items()
        }
        team = min(cycles, key=cycles.__getitem__)
        apart = sum(
            min(cost_model.kernel_cycles(tile, batch, self.target) for tile in tiles)
            for tiles in self.step_tiles
        )
        return [self.single_launch(team)] if cycles[team] <= apart else self.step_launches(batch)

    def single_launch(self, team: Team) -> Launch:
        shared_bytes = max(tile.shared_bytes for tile in self.team_tiles[team])
        return Launch(_team_kernel(team), team.blocks, team.threads, shared_bytes, True, team)

    def step_launches(self, batch: int) -> list[Launch]:
        launches = []
        for index, tiles in enumerate(self.step_tiles):
            cycles = [cost_model.kernel_cycles(tile, batch, self.target) for tile in tiles]
            launches.append(self.step_launch(index, cycles.index(min(cycles)), batch))
        return launches

    def step_launch(self, index: int, variant: int, batch: int) -> Launch:
        tile = self.step_tiles[index][variant]
        shape = (tile.grid(batch, self.target), tile.threads, tile.shared_bytes)
        return Launch(_step_kernel(index, variant), *shape, self.steps[index].uses_caller_arrays)

    def choices(self) -> list[KernelChoice]:
        """A stage's last step is the stage itself."""
        by_stage = {
            step.stage: _choice(tiles[0], self.target)
            for step, tiles in zip(self.steps, self.step_tiles, strict=True)
        }
        return list(by_stage.values())

    def source(self, headers: Sequence[str] = HEADERS) -> str:
        parts = [prelude(self.target, self.placement.slots, headers)]
        parts += [f"struct Step{i} {{\n{step.body}\n}};\n" for i, step in enumerate(self.steps)]
        for index, tiles in enumerate(self.step_tiles):
            for variant, tile in enumerate(tiles):
                lines = ["KernelBoundary barrier;", _run(tile, index)]
                parts.append(_kernel(_step_kernel(index, variant), tile.threads, lines))
        for team, tiles in self.team_tiles.items():
            lines = [f"{'Cluster' if team.is_cluster else 'Grid'}Barrier barrier(call);"]
            for index, tile in enumerate(tiles):
                lines += ["barrier.arrive();"] * (index > 0) + [_run(tile, index)]
            parts.append(_kernel(_team_kernel(team), team.threads, lines))
        return "\n".join(parts)

    def _own_kernel_tiles(self, step: Step) -> list[Tile]:
        if step.work.operand:
            return cost_model.product_tiles(step.work, self.target)
        return [ThreadTile(step.work, step.function, 256, step.items, each=4)]


def prelude(target: Target, slots: int, headers: Sequence[str]) -> str:
    """The headers are pasted in, so that the source alone keys the cache and a dump compiles."""
    folder = resources.files(__package__) / "kernels"
    settings = f"constexpr int POINTERS = {slots}, PATH_NUMBER = {list(Path).index(target.path)};\n"
    return "\n".join([settings, *((folder / f"{name}.cuh").read_text() for name in headers)])


def _team_tile(step: Step, team: Team) -> Tile:
    if step.work.operand:
        return cost_model.latency_tile(step.work, team)
    each = 1 if step.items <= team.blocks * team.threads else 4
    return ThreadTile(step.work, step.function, team.threads, step.items, each)


def _step_kernel(index: int, variant: int) -> str:
    return f"step{index}_{variant}"


def _team_kernel(team: Team) -> str:
    return f"network_on_{team.blocks}x{team.threads}"


def _run(tile: Tile, index: int) -> str:
    return f"{tile.spell(f'Step{index}')}(call, barrier);"


def _kernel(name: str, threads: int, lines: Sequence[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"KERNEL({name}, {threads}) {{\n{body}}}\n"


def _choice(tile: Tile, target: Target) -> KernelChoice:
    if isinstance(tile, ThreadTile):
        return KernelChoice("elementwise")
    assert tile.work.operand is not None
    operand = {Kind.BITS: "b1", Kind.PIXELS: "u8", Kind.FLOAT: "bf16x3"}[tile.work.operand]
    if isinstance(tile, WarpgroupTile):
        return KernelChoice(f"wgmma {operand} 64x{tile.width}")
    shape = f"{tile.rows}x{tile.width}"
    if target.path is Path.POPC:
        return KernelChoice(f"popc {operand} {shape}", "this path has no tensor cores")
    if tile.work.operand is Kind.FLOAT and (target.path is Path.XOR or target.capability < 80):
        return KernelChoice(f"fma {operand} {shape}", "Turing's tensor cores lack bfloat16")
    if target.path is Path.WGMMA:
        reason = "not on wgmma: its filters exceed shared memory, or its epilogue the registers"
        return KernelChoice(f"mma {operand} {shape}", reason)
    path = target.path.value if tile.work.operand is Kind.BITS else "mma"
    return KernelChoice(f"{path} {operand} {shape}")
