import itertools

import numpy as np

from popcnn.graph.tensor import BINARY, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import border_classes


def test_each_position_has_the_class_of_its_taps():
    for length, size, stride in itertools.product(range(1, 9), range(1, 6), range(1, 4)):
        for before, after in itertools.product(range(size), repeat=2):
            if length + before + after < size:
                continue
            window = Window((size, 1), (stride, 1), (before, 0), (after, 0))
            weights = Weights.of(np.ones((1, size, 1, 1), bool))
            source = TensorType(BINARY, (1, length, 3))
            rows, columns = border_classes(Convolution("sums", "x", source, None, weights, window))
            assert columns.count == 1
            for row in range(window.output_extent(source.extent)[0]):
                inside = [0 <= row * stride - before + tap < length for tap in range(size)]
                assert rows.inside[rows.class_of(row)].tolist() == inside
