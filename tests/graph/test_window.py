import pytest

from popcnn.graph.window import Window


@pytest.mark.parametrize(
    ("window", "is_padded", "always_overlaps"),
    [
        (Window((3, 2)), False, True),
        (Window((3, 2), pad_before=(2, 0), pad_after=(0, 1)), True, True),
        (Window((3, 2), pad_after=(0, 2)), True, False),
        (Window((3, 2), pad_before=(3, 0)), True, False),
        (Window((3, 2), pad_before=(4, 2), dilation=(2, 2)), True, True),
    ],
)
def test_padding_counts_on_every_side(window, is_padded, always_overlaps):
    assert (window.is_padded, window.always_overlaps) == (is_padded, always_overlaps)
