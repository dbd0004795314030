"""Networks by name, untrained. The table of their names is at the end."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from popcnn.errors import ModelError, naming
from popcnn.formats.sbnn import NAMED_NETWORKS
from popcnn.formats.sbnn.architecture import Architecture, Layer, Output, read_architecture
from popcnn.graph.arguments import integers
from popcnn.graph.window import Window
from popcnn.nn.layers import BinaryConv2d, BinaryLinear, RPReLU, RSign, Sign
from popcnn.nn.quantizing import BitsLike, quantized
from popcnn.nn.signs import with_gradient_of

__all__ = ["NAMES", "build", "default_input_shape"]

_FITTED_IMAGES = 8  # of noise, which batch norms bring to the range of any images
_Shape = tuple[int, ...]
_Entry = tuple[Callable[[_Shape, int], nn.Module], _Shape, int]


def build(
    name: str,
    classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    bits: BitsLike | None = None,
) -> nn.Module:
    """A new network from (N, C, H, W) floats to a score a class. The defaults are its paper's.

    `bits` makes a float network's layers low-bit, except for the first and the last.
    """
    make, usual_shape, usual_classes = _entry(name)
    shape = usual_shape if input_shape is None else integers(input_shape, "input_shape")
    if len(shape) != 3 or min(shape) < 1:
        raise ModelError(f"input_shape is (channels, height, width), not {shape}")
    if classes is not None and classes < 1:
        raise ModelError(f"a network needs at least one class, not {classes}")
    with naming(f"{name} cannot take images of shape {shape}"):
        module = make(shape, usual_classes if classes is None else classes)
    if bits is None:
        return module
    if any(isinstance(layer, BinaryConv2d | BinaryLinear) for layer in module.modules()):
        raise ModelError(f"{name} is binary, so it takes no bits. A resnet11 or resnet13 takes any")
    return quantized(module, bits, torch.randn(_FITTED_IMAGES, *shape))


def default_input_shape(name: str) -> tuple[int, ...]:
    """The (C, H, W) that the network was designed for."""
    return _entry(name)[1]


def _entry(name: str) -> _Entry:
    if name not in _NETWORKS:
        raise ModelError(f"there is no network {name!r}. The networks are {', '.join(NAMES)}")
    return _NETWORKS[name]


# Parts that several networks share.


def chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total


def halving_pool() -> nn.Module:
    """It rounds an odd size up, as the strided convolution beside it does."""
    return nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)


def classifier(channels: int, classes: int) -> nn.Module:
    return chain(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), dense=nn.Linear(channels, classes)
    )


def halving_max_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


# Networks for images of about 32x32. Their layers are all 3x3 with a stride of 1, which the
# low-bit kernels run best.

_RESNET_STEM = 32
# Layers with shortcuts of their own, by their channels. Lookups are slow with few filters, and
# layers of many take most of the bytes.
_RESNET13_DEPTHS = {64: 1, 128: 5, 256: 2}
# In standard deviations of a channel. A third would take the widest layers past a megabyte.
_THRESHOLDS, _WIDEST_THRESHOLDS = (-0.6, 0.2, 1.0), (-0.3, 0.7)


def resnet11(width: int, input_shape: _Shape, classes: int) -> nn.Module:
    def block(channels: int) -> nn.Module:
        return Residual(nn.Sequential(*(_convolution(channels, channels) for _ in range(2))))

    widths = [_RESNET_STEM, width, 2 * width, 4 * width]
    groups = [
        chain(down=_convolution(inputs, outputs, pool=halving_max_pool()), block=block(outputs))
        for inputs, outputs in pairwise(widths)
    ]
    return chain(
        stem=_convolution(input_shape[0], widths[0]),
        groups=nn.Sequential(*groups),
        head=classifier(widths[-1], classes),
    )


def resnet13(input_shape: _Shape, classes: int) -> nn.Module:
    return _resnet13(_convolution(input_shape[0], _RESNET_STEM), _convolution, classes)


def binary_resnet13(input_shape: _Shape, classes: int) -> nn.Module:
    stem = nn.Conv2d(input_shape[0], _RESNET_STEM, 3, padding=1, bias=False)
    return _resnet13(stem, _binary_convolution, classes)


def _resnet13(stem: nn.Module, layer: Callable[..., nn.Module], classes: int) -> nn.Module:
    blocks = []
    for inputs, outputs in pairwise([_RESNET_STEM, *_RESNET13_DEPTHS]):
        blocks.append(layer(inputs, outputs, pool=halving_max_pool()))
        blocks += [Residual(layer(outputs, outputs)) for _ in range(_RESNET13_DEPTHS[outputs])]
    return chain(stem=stem, blocks=nn.Sequential(*blocks), head=classifier(outputs, classes))


def _convolution(inputs: int, outputs: int, **pool: nn.Module) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return chain(conv=conv, **pool, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU())


def _binary_convolution(inputs: int, outputs: int, **pool: nn.Module) -> nn.Module:
    thresholds = _WIDEST_THRESHOLDS if inputs == max(_RESNET13_DEPTHS) else _THRESHOLDS
    conv = BinaryConv2d(len(thresholds) * inputs, outputs, 3, padding=1, bias=False)
    signs = ThermometerCode(inputs, thresholds)
    return chain(signs=signs, conv=conv, **pool, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU())


class ThermometerCode(nn.Module):
    """A binary copy of the normalised channels for each threshold, which each channel learns.

    For the same products, several signs of a channel gain more accuracy than more channels do.
    """

    def __init__(self, channels: int, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        signs = [RSign(channels) for _ in thresholds]
        for sign, threshold in zip(signs, thresholds, strict=True):
            nn.init.constant_(sign.threshold, threshold)
        self.signs = nn.ModuleList(signs)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        return torch.cat([sign(normalized) for sign in self.signs], dim=1)


# ReActNet-A (Liu et al., ECCV 2020), and small networks of the same blocks. Every convolution but
# the first is binary.

_REACTNET_WIDTHS = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]


class ReActBlock(nn.Module):
    """One that doubles the channels adds its shortcut to both halves."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, scaled: bool) -> None:
        super().__init__()
        self.sign = RSign(inputs)
        self.conv = BinaryConv2d(
            inputs, outputs, kernel, stride, kernel // 2, bias=False, scaled=scaled
        )
        self.norm = nn.BatchNorm2d(outputs)
        self.pool = halving_pool() if stride == 2 else nn.Identity()
        self.activation = RPReLU(outputs)
        self.doubles = outputs == 2 * inputs

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.pool(x)
        if self.doubles:
            shortcut = torch.cat([shortcut, shortcut], dim=1)
        result: Tensor = self.activation(self.norm(self.conv(self.sign(x))) + shortcut)
        return result


def reactnet_a(input_shape: _Shape, classes: int) -> nn.Module:
    blocks = []
    for inputs, outputs in pairwise(_REACTNET_WIDTHS):
        stride = 2 if outputs > inputs > _REACTNET_WIDTHS[0] else 1
        blocks.append(ReActBlock(inputs, inputs, 3, stride, scaled=True))
        blocks.append(ReActBlock(inputs, outputs, 1, 1, scaled=True))
    return _reactnet(input_shape[0], 2, blocks, classes)


def small_reactnet(width: int, input_shape: _Shape, classes: int) -> nn.Module:
    """For images of about 32x32: six 3x3 blocks, at a half and a quarter of that size."""
    widths = [width, *[2 * width] * 3, *[4 * width] * 3]
    # Before a batch norm a scale changes nothing that the network can learn, and it costs time.
    blocks = [ReActBlock(a, b, 3, stride=b // a, scaled=False) for a, b in pairwise(widths)]
    return _reactnet(input_shape[0], 1, blocks, classes)


def _reactnet(channels: int, stride: int, blocks: Sequence[ReActBlock], classes: int) -> nn.Module:
    conv = nn.Conv2d(channels, blocks[0].conv.in_channels, 3, stride, padding=1, bias=False)
    return chain(
        stem=chain(conv=conv, norm=nn.BatchNorm2d(conv.out_channels)),
        blocks=nn.Sequential(*blocks),
        head=classifier(blocks[-1].conv.out_channels, classes),
    )


# Bi-Real 18 (Liu et al., ECCV 2018): a ResNet-18 with a float shortcut around each convolution.

_BIREAL_WIDTHS = [width for width in (64, 128, 256, 512) for _ in range(4)]


def bireal18(input_shape: _Shape, classes: int) -> nn.Module:
    stem = chain(
        conv=nn.Conv2d(input_shape[0], _BIREAL_WIDTHS[0], 7, stride=2, padding=3, bias=False),
        norm=nn.BatchNorm2d(_BIREAL_WIDTHS[0]),
        pool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    blocks = [_bireal_block(*pair) for pair in pairwise([_BIREAL_WIDTHS[0], *_BIREAL_WIDTHS])]
    return chain(
        stem=stem, blocks=nn.Sequential(*blocks), head=classifier(_BIREAL_WIDTHS[-1], classes)
    )


def _bireal_block(inputs: int, outputs: int) -> nn.Module:
    stride = 1 if inputs == outputs else 2
    branch = chain(
        sign=Sign("polynomial"),
        conv=BinaryConv2d(inputs, outputs, 3, stride, padding=1, bias=False, scaled=True),
        norm=nn.BatchNorm2d(outputs),
    )
    if stride == 1:
        return Residual(branch)
    widen = nn.Conv2d(inputs, outputs, 1, bias=False)
    return Residual(branch, chain(pool=halving_pool(), conv=widen, norm=nn.BatchNorm2d(outputs)))


# QuickNet (Bannink et al., MLSys 2021), as in version 1.0 of Larq Zoo, without the softmax.

_QUICKNET_WIDTHS, _BLOCKS_A_SECTION = (64, 128, 256, 512), 4
_GRADIENT_LIMIT = 1.25
_STEM_EPSILON = 1e-3  # Keras's default, which only the stem keeps


class HalvingConv(nn.Conv2d):
    """3x3 with a stride of 2 and TensorFlow's "same" padding, which depends on the size."""

    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride=2, groups=groups, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        return super().forward(nn.functional.pad(input, (width % 2, 1, height % 2, 1)))


class BlurPool(nn.Module):
    """A 2x2 maximum at every pixel, then a fixed blur that halves the size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.blur = HalvingConv(channels, channels, groups=channels).requires_grad_(False)
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.blur.weight.copy_(torch.outer(taps, taps))

    def forward(self, x: Tensor) -> Tensor:
        window = [min(length, 2) for length in x.shape[-2:]]  # small images get down to a pixel
        blurred: Tensor = self.blur(nn.functional.max_pool2d(x, window, stride=1))
        return blurred


def quicknet(input_shape: _Shape, classes: int) -> nn.Module:
    blocks = []
    for section, width in enumerate(_QUICKNET_WIDTHS):
        if section:
            blocks.append(_quicknet_transition(_QUICKNET_WIDTHS[section - 1], width))
        blocks += [_quicknet_block(width) for _ in range(_BLOCKS_A_SECTION)]
    return chain(
        stem=_quicknet_stem(input_shape[0], _QUICKNET_WIDTHS[0]),
        blocks=nn.Sequential(*blocks),
        relu=nn.ReLU(),
        head=classifier(_QUICKNET_WIDTHS[-1], classes),
    )


def _quicknet_stem(channels: int, width: int) -> nn.Module:
    narrow = width // 4
    return chain(
        conv=HalvingConv(channels, narrow),
        norm1=nn.BatchNorm2d(narrow, _STEM_EPSILON),
        relu=nn.ReLU(),
        depthwise=HalvingConv(narrow, narrow, groups=narrow),
        norm2=nn.BatchNorm2d(narrow, _STEM_EPSILON, affine=False),
        pointwise=nn.Conv2d(narrow, width, 1, bias=False),
        norm3=nn.BatchNorm2d(width, _STEM_EPSILON),
    )


def _quicknet_block(width: int) -> nn.Module:
    branch = chain(
        sign=Sign(nn.Hardtanh(-_GRADIENT_LIMIT, _GRADIENT_LIMIT)),
        conv=BinaryConv2d(width, width, 3, padding=1, bias=False, pad_value=1),
        relu=nn.ReLU(),
        norm=nn.BatchNorm2d(width),
    )
    return Residual(branch)


def _quicknet_transition(inputs: int, outputs: int) -> nn.Module:
    return chain(
        relu=nn.ReLU(),
        pool=BlurPool(inputs),
        conv=nn.Conv2d(inputs, outputs, 1, bias=False),
        norm=nn.BatchNorm2d(outputs),
    )


# SBNN's networks in trainable form: a batch norm and a sign stand for each threshold.


class SbnnNetwork(nn.Module):
    def __init__(self, paper: Architecture, input_shape: _Shape, classes: int) -> None:
        super().__init__()
        options = (*paper.options[:-1], replace(paper.options[-1], channels=classes))
        layers = Architecture(input_shape, options).layers
        self.input = nn.Identity() if layers[0].window else Sign()
        self.layers = nn.ModuleDict(
            {layer.name: SbnnLayer(layer, is_first=layer is layers[0]) for layer in layers}
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.input(x)
        saved = None
        for layer in self.layers.values():
            y, saved = layer(y, saved)
        return y


class SbnnLayer(nn.Module):
    """From the last layer's result and the last shortcut saved, to the same for the next."""

    def __init__(self, layer: Layer, is_first: bool) -> None:
        super().__init__()
        self.product = _sbnn_convolution(layer)
        self.shortcut_pool = _sbnn_pool(layer.shortcut.pool if layer.shortcut else None)
        self.norm = (nn.BatchNorm2d if layer.window else nn.BatchNorm1d)(layer.channels)
        # The sign of a maximum is the OR of the signs, and this order passes a better gradient.
        self.pool = _sbnn_pool(layer.pool)
        self.sign = nn.Identity() if isinstance(layer.options, Output) else Sign()
        self.shortcut_channels = layer.shortcut.channels if layer.shortcut else 0
        self.saves, self.is_first = layer.saves_shortcut, is_first

    def forward(self, x: Tensor, saved: Tensor | None) -> tuple[Tensor, Tensor | None]:
        sums = self.product(x)
        if self.shortcut_channels:
            added = self.shortcut_pool(saved)[:, : self.shortcut_channels]
            if missing := sums.shape[1] - self.shortcut_channels:
                added = nn.functional.pad(added, (0, 0, 0, 0, 0, missing))
            sums = sums + added
        if self.saves:
            saved = with_gradient_of(sums.detach().trunc(), sums) if self.is_first else sums
        return self.sign(self.pool(self.norm(sums))), saved


def _sbnn_convolution(layer: Layer) -> nn.Module:
    window, inputs = layer.window, layer.input_shape[0]
    if window is None:
        dense = BinaryLinear(layer.fan_in, layer.channels, bias=False)
        return chain(flatten=nn.Flatten(), dense=dense)
    (top, left), (bottom, right) = window.pad_before, window.pad_after
    # Padding that no window reaches changes nothing, and even padding needs no copy.
    even = replace(window, pad_after=window.pad_before)
    if even.output_extent((layer.input_shape[1], layer.input_shape[2])) == layer.sums_shape[1:]:
        pad, padding = {}, (top, left)
    else:
        pad, padding = {"pad": nn.ZeroPad2d((left, right, top, bottom))}, (0, 0)
    conv = BinaryConv2d(inputs, layer.channels, window.size, window.stride, padding, bias=False)
    return chain(**pad, conv=conv)


def _sbnn_pool(window: Window | None) -> nn.Module:
    return nn.MaxPool2d(window.size, ceil_mode=True) if window else nn.Identity()


_IMAGENET, _CIFAR = ((3, 224, 224), 1000), ((3, 32, 32), 10)
# Each network's maker, and the input shape and class count that it was designed for.
_NETWORKS: Mapping[str, _Entry] = {
    "reactnet-tiny": (partial(small_reactnet, 32), *_CIFAR),
    "reactnet-small": (partial(small_reactnet, 64), *_CIFAR),
    **{f"resnet11-w{width}": (partial(resnet11, width), *_CIFAR) for width in (32, 40, 64, 128)},
    "resnet13": (resnet13, *_CIFAR),
    "resnet13-binary": (binary_resnet13, *_CIFAR),
    "reactnet-a": (reactnet_a, *_IMAGENET),
    "bireal18": (bireal18, *_IMAGENET),
    "quicknet": (quicknet, *_IMAGENET),
    **{
        name: (partial(SbnnNetwork, paper), paper.input_shape, paper.layers[-1].channels)
        for name, path in NAMED_NETWORKS.items()
        for paper in [read_architecture(path)]
    },
}
NAMES = tuple(_NETWORKS)
