"""Muon for the hidden convolutions' filters, and Adam for all else. A CUDA graph can hold a step.

A dense layer gets Adam, since orthogonalising its weights would cost more than its products do.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from popcnn.nn.layers import BinaryConv2d, BinaryLinear, clip_weights

_MOMENTUM = 0.9
# Of the odd polynomial that moves singular values towards 1, from Keller Jordan's Muon.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4
_BINARY_GAIN = 5  # the weights of binary layers span +-1, and those of others far less
_FIRST_WITH_BFLOAT16 = (8, 0)  # a compute capability


class Optimizer:
    """Updates `network`, which must already be on its device. All rates are those at the peak.

    `muon_rate` is the root mean square of a filter's step. With 0, Adam takes the filters too.
    `decay` is the share that a filter loses each step. Binary layers are clipped instead.
    """

    def __init__(
        self, network: nn.Module, adam_rate: float, muon_rate: float = 0.0, decay: float = 0.0
    ) -> None:
        self._network, self._adam_rate, self._muon_rate = network, adam_rate, muon_rate
        self._learnt: dict[str, Tensor] = {
            name: p for name, p in network.named_parameters() if p.requires_grad
        }
        device = next(iter(self._learnt.values())).device
        self._share, self._rate = torch.ones((), device=device), torch.ones((), device=device)
        self._precision = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        self.set_rate(1)

        layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        decays: dict[Tensor, float] = {
            layer.weight: 0 if isinstance(layer, BinaryConv2d | BinaryLinear) else decay
            for layer in layers
        }
        # Filters of one shape are orthogonalised as one batch.
        self._alike: dict[tuple[torch.Size, float, float], list[Tensor]] = defaultdict(list)
        self._momenta: dict[Tensor, Tensor] = {}
        for layer in layers[1:-1] if muon_rate else ():
            weight = layer.weight
            is_new = weight.requires_grad and weight not in self._momenta
            if is_new and isinstance(layer, nn.Conv2d) and layer.groups == 1:
                gain = _BINARY_GAIN if isinstance(layer, BinaryConv2d) else 1
                self._alike[weight.shape, gain, decays[weight]].append(weight)
                self._momenta[weight] = torch.zeros_like(weight)

        rest: dict[float, list[Tensor]] = defaultdict(list)
        for parameter in self._learnt.values():
            if parameter not in self._momenta:
                rest[decays.get(parameter, 0) / adam_rate].append(parameter)
        groups = [{"params": members, "weight_decay": key} for key, members in rest.items()]
        self._adam = torch.optim.AdamW(
            groups, self._rate, fused=True, capturable=device.type == "cuda"
        )
        for members in rest.values():  # now, so that a checkpoint can be copied in
            for parameter in members:
                self._adam.state[parameter].update(
                    step=parameter.new_zeros(()),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )

    def set_rate(self, share: float) -> None:
        """As a share of the peak. It is kept on the device, where a replayed step reads it."""
        self._share.fill_(share)
        self._rate.fill_(min(share * self._adam_rate, torch.finfo().max))

    @torch.no_grad()
    def step(self) -> None:
        """Uses the gradients, and then drops them."""
        self._adam.step()
        for (_, gain, decay), weights in self._alike.items():
            if used := [weight for weight in weights if weight.grad is not None]:
                self._muon_step(used, self._share * (gain * self._muon_rate), self._share * decay)
        clip_weights(self._network)
        self._network.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        state = {}
        for name, parameter in self._learnt.items():
            if parameter in self._momenta:
                state[f"muon.{name}"] = self._momenta[parameter]
            else:
                moments = self._adam.state[parameter]
                state |= {f"adam.{name}.{key}": tensor for key, tensor in moments.items()}
        return state

    def _muon_step(self, weights: list[Tensor], rate: Tensor, decay: Tensor) -> None:
        directions = []
        for weight in weights:
            assert weight.grad is not None
            momentum = self._momenta[weight].lerp_(weight.grad, 1 - _MOMENTUM)
            directions.append(weight.grad.lerp(momentum, _MOMENTUM))  # Nesterov's
        stacked = torch.stack(directions)
        matrices = orthogonalized(stacked.flatten(2), self._precision).float()
        steps = matrices.mul_(rate * math.sqrt(max(matrices.shape[1:]))).reshape(stacked.shape)
        for weight, step in zip(weights, steps, strict=True):
            weight.sub_(step.addcmul_(weight, decay))


def orthogonalized(matrices: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """A batch of matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, precision).mT
    a, b, c = _NEWTON_SCHULZ
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x: Tensor = (matrices / norms.clamp(min=1e-20)).to(precision)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def has_fast_bfloat16(device: torch.device) -> bool:
    on_gpu = device.type == "cuda"
    return on_gpu and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16
