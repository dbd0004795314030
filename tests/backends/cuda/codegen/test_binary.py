import numpy as np
import pytest

from popcnn.backends.cuda.codegen import binary
from popcnn.backends.cuda.codegen.layouts import Haloed, Place
from popcnn.backends.cuda.codegen.source import Constants
from popcnn.backends.cuda.codegen.tiles import Shape
from popcnn.graph.tensor import BINARY, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from tests.backends.cuda.launch_plans import H100


def unpack_weight(packed, unit, pixel_words, out, tap, channel):
    """One weight, found by the diagrams in binary.py and layouts.py."""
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
    tensor = TensorType(BINARY, (channels, 5, 5))
    conv = Convolution("sums", "x", tensor, None, Weights.of(positive), Window((2, 3)))
    layout = Haloed.serving(BINARY, tensor, [conv])
    constants, shape = Constants(), Shape(target=H100, channels=37, extent=(4, 3))
    start = len(Constants().assemble())
    binary.describe(conv, conv.weights.tap_bytes(), Place(layout, 2), shape, constants)
    packed = np.frombuffer(constants.assemble()[start:], np.uint32).reshape(-1, 128, 4, 4)
    indices = np.ndindex(37, 6, channels)
    unpacked = [unpack_weight(packed, unit, layout.pixel_words, *index) for index in indices]
    assert unpacked == positive.ravel().tolist()
    assert np.bitwise_count(packed).sum() == positive.sum()
