"""They compile for every generation. The tests of `popcnn.vision` run them."""

import pytest

from popcnn.backends.cuda import boxes, resizing
from popcnn.backends.cuda.compiler import compile_cubin
from popcnn.backends.cuda.standalone import write_source
from popcnn.backends.cuda.target import Target, choose_path
from popcnn.graph.boxes import without_decoding
from popcnn.graph.images import fitting_of
from popcnn.runtime.model import network_of
from tests.support.detectors import toy_detector


@pytest.mark.parametrize("capability", [75, 80, 90, 120])
def test_the_kernels_for_images_and_boxes_compile(capability, capfd):
    network, target = (
        network_of(toy_detector()),
        Target(capability, 40, 2**16, choose_path(capability, "")),
    )
    for source in (
        write_source(resizing.HEADER, resizing.resize_settings(fitting_of(network))),
        write_source(boxes.HEADER, boxes.box_settings(without_decoding(network)[1])),
    ):
        assert compile_cubin(source, target).startswith(b"\x7fELF")
    assert capfd.readouterr() == ("", "")
