"""Single binary layers of many shapes, from bits to bits, against the core's ceiling."""

from __future__ import annotations

import numpy as np

import popcnn

# Input channels, filters, kernel, stride, and the input's side.
_SHAPES = (
    (256, 256, 3, 1, 28),
    (128, 128, 3, 1, 28),
    (64, 64, 3, 1, 56),
    (32, 32, 3, 1, 56),
    (512, 512, 3, 1, 7),
    (128, 256, 3, 2, 28),
    (128, 128, 5, 1, 28),
    (512, 512, 1, 1, 14),
    (256, 256, 1, 1, 28),
    (64, 128, 1, 1, 56),
    (128, 256, 1, 2, 28),
    (48, 96, 3, 1, 27),
    (130, 130, 3, 1, 27),
    (33, 33, 3, 1, 27),
)


def report(rounds: int) -> None:
    engines = [_checked_engine(*shape) for shape in _SHAPES]
    turns = [[engine.profile(x)[1] for engine, x in engines] for _ in range(rounds)]
    print("| Channels | Kernel | Input | GMAC/s | Share of ceiling |\n|---|---|---|---|---|")
    for (inputs, filters, size, stride, side), *profiles in zip(_SHAPES, *turns, strict=True):
        rate = max(profile.macs_per_second for profile in profiles)
        ceiling = max(profile.macs_per_second / profile.share_of_ceiling for profile in profiles)
        shape = f"{inputs} to {filters} | {size}x{size}, stride {stride} | {side}x{side}"
        print(f"| {shape} | {rate / 1e9:.0f} | {rate / ceiling:.0%} |")


def _checked_engine(inputs: int, filters: int, size: int, stride: int, side: int):
    random, builder = np.random.default_rng(0), popcnn.Builder()
    x = builder.sign(builder.input((inputs, side, side)))
    weights = random.normal(size=(filters, inputs, size, size))
    x = builder.sign(builder.binary_conv(x, weights, stride=stride, padding=size // 2))
    model = builder.build(builder.binary_dense(x, random.normal(size=(4, np.prod(x.shape)))))
    engine = model.compile("cpu", threads=1)
    floats = random.standard_normal((1, inputs, side, side), np.float32)
    np.testing.assert_array_equal(engine(floats), model.compile("reference")(floats))
    return engine, floats
