"""Random changes to a batch of normalised images, (N, C, H, W), on its own device.

They draw from PyTorch's generator and read nothing on the host, so a CUDA graph can hold them.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

_LEAST_AREA = 0.4  # of a crop, as a share of the image
_MOST_STRETCH = 4 / 3
_OVERHANG = 0.1  # how far a crop may pass the image's edge, as a share of half its size
_CONTRAST, _BRIGHTNESS = 0.25, 0.25  # the second in standard deviations of the images


def augmented(images: Tensor, flip: bool) -> Tensor:
    """Each is cropped, enlarged to its former size, perhaps mirrored, and lit differently."""
    draws = torch.rand(7, len(images), device=images.device) * 2 - 1
    area, stretch, across, down, mirror, contrast, brightness = draws
    side = (1 - (1 - _LEAST_AREA) * area.abs()).sqrt()
    stretch = (stretch * (math.log(_MOST_STRETCH) / 2)).exp()
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    across, down = across * (1 + _OVERHANG - width), down * (1 + _OVERHANG - height)
    width = width.copysign(mirror) if flip else width
    rows, columns = (_centres(length, images.device) for length in images.shape[2:])
    x, y = columns * width[:, None] + across[:, None], rows * height[:, None] + down[:, None]
    grid = torch.stack([z.expand_as(images[:, 0]) for z in (x[:, None, :], y[:, :, None])], dim=3)
    crops = nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    gain = 1 + _CONTRAST * contrast.reshape(-1, 1, 1, 1)
    lit = torch.addcmul(_BRIGHTNESS * images.std() * brightness.reshape(-1, 1, 1, 1), crops, gain)
    return lit.contiguous(memory_format=torch.channels_last)


def mixed(images: Tensor) -> Tensor:
    """New images for a teacher to label: each gets a box from another, or is blended with it."""
    draws = torch.rand(5, len(images), 1, 1, 1, device=images.device)
    kind, area, across, down, blend = draws
    rows, columns = (_centres(length, images.device) for length in images.shape[2:])
    reach = area.sqrt()
    inside = ((rows[:, None] - 2 * down + 1).abs() < reach) & (
        (columns - 2 * across + 1).abs() < reach
    )
    shares = torch.where(kind < 0.5, inside, (kind < 0.75) * blend / 2)
    return images.lerp(images.roll(1, 0), shares).contiguous(memory_format=torch.channels_last)


def _centres(length: int, device: torch.device) -> Tensor:
    """Of the pixels along an axis that runs from -1 to 1."""
    return (torch.arange(length, device=device) * 2 + 1) / length - 1
