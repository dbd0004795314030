import numpy as np
import pytest

from popcnn.backends.cuda.filters import load_unit, pack_filters
from popcnn.backends.cuda.layouts import Haloed
from popcnn.graph.bits import Signs
from popcnn.graph.tensor import Kind, TensorType
from popcnn.graph.window import Window
from popcnn.plan.products import SignProduct


def unpack_weight(packed, unit, pixel_words, out, tap, channel):
    """One weight, found by the diagrams in filters.py and layouts.py."""
    group = np.gcd(pixel_words, 4)
    word, lane = divmod(channel // 8, 4)
    byte = (tap * pixel_words + word // group * group) * 4 + lane * group + word % group
    block, place = divmod(byte // 4, 16)
    column = out // 32 * 32 + out % 8 // 2 * 8 + out % 32 // 8 * 2 + out % 2
    value = packed[block, column, place // unit % 4, place // (4 * unit) * unit + place % unit]
    return bool(value >> (byte % 4 * 8 + channel % 8) & 1)


@pytest.mark.parametrize(("channels", "unit"), [(20, 1), (64, 2), (130, 2), (256, 4)])
def test_unpacking_gives_the_weights_back(channels, unit):
    positive = np.random.default_rng(channels).random((37, 2, 3, channels)) < 0.5
    tensor = TensorType(Kind.BITS, (channels, 5, 5))
    product = SignProduct("sums", "x", tensor, Signs.from_positive(positive), Window((2, 3)))
    layout = Haloed.serving(Kind.BITS, tensor, [product])
    packed = pack_filters(product, layout)
    assert load_unit(product, layout) == unit
    indices = np.ndindex(37, 6, channels)
    unpacked = [unpack_weight(packed, unit, layout.pixel_words, *index) for index in indices]
    assert unpacked == positive.ravel().tolist()
    assert np.bitwise_count(packed).sum() == positive.sum()
