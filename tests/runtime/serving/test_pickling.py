import copy
import pickle

import numpy as np
import pytest

import popcnn
from popcnn.backends import cores
from popcnn.backends.cuda import driver
from tests.support import HAND_MADE
from tests.support.served import call_all, services

COPIES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.fixture(scope="module")
def case():
    return HAND_MADE["dense_on_pixels"]()


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_model_travels_as_its_file(case, duplicate, tmp_path):
    model = case.model.with_labels(range(10))
    model.save(tmp_path / "first.popcnn")
    duplicate(model).save(tmp_path / "second.popcnn")
    content = (tmp_path / "first.popcnn").read_bytes()
    assert (tmp_path / "second.popcnn").read_bytes() == content
    assert content in pickle.dumps(model)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_copy_of_a_used_engine_gives_the_same(case, device, duplicate):
    engine, pixels = case.model.compile(device, 1), case.pixels(5)
    expected, twin = engine(pixels), duplicate(engine)
    assert repr(twin) == repr(engine)
    del engine
    np.testing.assert_array_equal(duplicate(twin)(pixels), expected, strict=True)


def test_a_copy_chooses_for_its_own_hardware(case, monkeypatch):
    monkeypatch.setattr(driver, "has_visible_driver", lambda: False)
    monkeypatch.setattr(cores, "default_threads", lambda: 1)
    content = pickle.dumps(case.model.compile())
    monkeypatch.setattr(cores, "default_threads", lambda: 5)
    monkeypatch.setattr(cores, "allowed_cores", lambda: 8)
    monkeypatch.setenv("POPCNN_ISA", "generic")
    assert "generic, 5 threads" in repr(pickle.loads(content))

    def refuse(*arguments):
        raise popcnn.DeviceError("it chose the GPU")

    monkeypatch.setattr(driver, "require_gpu", lambda index: 1)
    monkeypatch.setattr("popcnn.backends.cuda.backend.CudaBackend", refuse)
    with pytest.raises(popcnn.DeviceError, match="it chose the GPU"):
        pickle.loads(content)


def test_classifiers_and_detectors_keep_their_settings_in_a_copy():
    call_all(copy.deepcopy(services()))
