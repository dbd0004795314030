import numpy as np
import pytest

from popcnn.vision import Detection, draw_boxes


def ink(*detections, size=(200, 300), channels=3):
    return np.asarray(draw_boxes(np.zeros((*size, channels), np.uint8), detections)).any(axis=2)


def test_an_outline_lies_on_its_box_with_a_caption_above():
    drawn = ink(Detection((50, 60, 150, 180), 0.9, 3, "cat"))
    assert np.flatnonzero(drawn[120]).tolist() == [50, 150]
    assert np.flatnonzero(drawn[:, 140]).tolist() == [60, 180]
    assert drawn[55, 50]


def test_captions_of_one_place_do_not_hide_each_other():
    detection = Detection((50, 60, 150, 180), 0.9, 3, "cat")
    areas = [ink(*[detection] * count).sum() for count in (1, 2, 3)]
    assert min(np.diff(areas)) > 300


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (200, 300)])
@pytest.mark.parametrize("box", [(-1e9, -1e9, 1e9, 1e9), (900, 900, 950, 950), (9, 9, 2, 2)])
def test_any_box_is_drawn_inside_any_image(size, box):
    assert ink(Detection(box, 0.5, 0, None), size=size, channels=1).any()
