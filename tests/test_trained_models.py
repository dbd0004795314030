import numpy as np
import pytest

import popcnn
from popcnn.loading import trained_models
from popcnn.runtime.check import FLOAT_TOLERANCE, ReferenceComparison

# The precision of each model's hidden convolutions, and how many have it.
LAYERS = {
    "zoo:cifar10-binary": ("bits x bits", 11),
    "zoo:cifar10-int8": ("int8 x int8", 10),
    "zoo:cifar10-lowbit": ("uint3 x bits", 11),
}


def test_the_package_has_these_models_each_under_a_megabyte():
    files = trained_models()
    assert list(files) == list(LAYERS)
    assert max(file.stat().st_size for file in files.values()) < 10**6


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_has_its_precision_and_labels_and_matches_the_reference(name):
    model, (precision, count) = popcnn.load(name.upper()), LAYERS[name]
    assert (model.labels[0], model.labels[-1], len(model.labels)) == ("airplane", "truck", 10)
    stages = model.compile("reference").summary().stages  # a CPU may widen some layers
    assert [stage.precision for stage in stages].count(precision) == count
    comparison = ReferenceComparison(model, model.compile("cpu", threads=1), FLOAT_TOLERANCE)
    comparison.include([np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)])
    assert comparison.difference is None


@pytest.mark.parametrize("name", ["zoo:cifar10", "zoo:../demo/fashion"])
def test_another_name_gets_the_list(name):
    with pytest.raises(popcnn.ModelError, match="The trained models are zoo:cifar10-"):
        popcnn.load(name)
