import pytest

import popcnn
from benchmarks.networks import NAMES
from popcnn.formats.sbnn import NAMED_NETWORKS


def test_the_six_networks_ship():
    assert set(NAMED_NETWORKS) == set(NAMES)


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        ("cifar10-vg", "w.csv", "no file cifar10-vg.*cifar10-vgg"),
        ("x" * 5000, None, "no file"),
        (".", None, "no file"),
        ("CIFAR10-VGG", None, "--weights"),
        ("mnist-mlp", "missing.csv", "cannot read missing.csv"),
        ("mnist-mlp", ".", "cannot read"),
        (__file__, "w.csv", "takes no weight file"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_errors_say_what_to_give(source, weights, message):
    with pytest.raises(popcnn.ModelError, match=message):
        popcnn.load(source, weights=weights)
