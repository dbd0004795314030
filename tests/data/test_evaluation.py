import numpy as np
import pytest

import popcnn
from popcnn.data.evaluation import open_test_set
from tests.support.datasets import write_cifar


@pytest.mark.parametrize("spelling", [str, str.upper])
def test_named_classes_are_matched_with_the_models_labels_in_any_case(tmp_path, spelling):
    names, b = [f"thing {letter}" for letter in "abcdefghij"], popcnn.Builder()
    _, classes = write_cifar(tmp_path, names)
    model = b.build(b.dense(b.input((3, 32, 32)), np.ones((10, 3072)))).with_preprocessing()
    examples, _ = open_test_set(
        tmp_path, model.with_labels(map(spelling, names[::-1])), pytest.fail
    )
    assert examples.classes.tolist() == (9 - classes[40:]).tolist()
