"""The bytes that a step's forward pass saves for its backward pass."""

from __future__ import annotations

import torch

from benchmarks.integer.twin import Twin
from popcnn.integer import Network, Trainer
from popcnn.integer.lowering.context import Mode
from popcnn.integer.program.values import Region


def saved_by_popcnn(trainer: Trainer) -> int:
    """All scratch that is written before the loss and read after it, rounded weights included."""
    runner = trainer._runner
    lives = runner.arena(Mode[trainer.recipe.exponents.upper()]).lifetimes
    loss = lives[runner._data.classes].start
    crossing = (buffer for buffer, life in lives.items() if life.start < loss < life[-1])
    return sum(buffer.size for buffer in crossing if buffer.region is Region.SCRATCH)


def saved_by_pytorch(network: Network, batch: int) -> int:
    """In float32. A storage counts once, and parameters and running statistics do not."""
    twin, sizes = Twin(network, 0), {}

    def note(x: torch.Tensor) -> torch.Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        twin(torch.zeros(batch, network.input.channels, *network.input.extent))
    own = {x.data_ptr() for x in twin.state_dict().values()}
    return sum(size for address, size in sizes.items() if address not in own)
