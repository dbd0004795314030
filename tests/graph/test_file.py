import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import popcnn
from popcnn import ModelError
from popcnn.graph.file import _checksum
from popcnn.graph.operations import OPERATIONS
from popcnn.graph.preprocessing import Preprocessing
from popcnn.runtime.model import network_of
from popcnn.vision import Detector
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, assert_matches_reference

SAMPLE = Path(__file__).with_name("samples") / "version1.popcnn"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.popcnn"


def write_edited_sample(path, edit):
    """With a checksum that matches, as a faulty writer would give it."""
    arrays = safetensors.numpy.load_file(SAMPLE)
    with safetensors.safe_open(SAMPLE, "numpy") as file:
        document = json.loads(file.metadata()["popcnn"])
    edit(document)
    document["crc32"] = _checksum(document["network"], arrays)
    safetensors.numpy.save_file(arrays, path, {"popcnn": json.dumps(document)})


@pytest.mark.parametrize("name", HAND_MADE)
def test_a_saved_model_is_the_same_model(name, path):
    case = HAND_MADE[name]()
    case.model.save(path)
    content, loaded = path.read_bytes(), popcnn.load(path)
    for inputs in case.inputs(1):
        assert_matches_reference(loaded.compile("reference"), case.model, inputs)
    loaded.save(path)
    assert path.read_bytes() == content


def test_format_version_1_still_reads():
    model = popcnn.load(SAMPLE)
    assert model.labels == ("cat", 'dög "2"', "猫")
    assert (model.preprocessing.mean, model.preprocessing.resize) == ((125, 123, 114), "crop")
    pixels = (np.arange(90) * 37 % 256).astype(np.uint8).reshape(1, 5, 6, 3)
    assert model.compile("reference")(pixels).tolist() == [[1.75, -10.75, -1.75]]


def test_format_version_2_still_reads():
    model = popcnn.load(SAMPLE.with_name("version2.popcnn"))
    assert model.preprocessing == Preprocessing(
        (128, 120, 99), (1 / 64,), "letterbox", "align_corners", True
    )
    pixels = (np.arange(72) * 37 % 256).astype(np.uint8).reshape(1, 4, 6, 3)
    boxes, shares, sums, chosen, ranks = model.compile("reference")(pixels)
    last_box = [0.831915, 0.753838, 0.427593, 0.231663, 0.634652, 0.624264, 0.375736]
    np.testing.assert_allclose(boxes[0, -1, -1, 0], last_box, atol=1e-6)
    np.testing.assert_allclose(shares, [[0.045741, 0.059695, 0.894564]], atol=1e-6)
    assert sums.tolist() == [[12, 12]]
    assert chosen.tolist() == [[3, 4.5]]
    assert (ranks.tolist(), ranks.dtype) == ([[1, 0]], np.int64)


def test_format_version_3_still_reads():
    model = popcnn.load(SAMPLE.with_name("version3.popcnn"))
    pixels = np.uint8([[[0, 255], [7, 100]]])
    # The mean pixel rounds to 91, and the sums are -37 times 3 and -5.
    assert model.compile("reference")(pixels).tolist() == [[(-111 * 2**30 + 2**40) >> 20, -1000]]


def test_format_version_4_still_reads():
    """Its two boxes have an IoU of 0.75, of which the distance takes 0.43, or 0.08 by greedynms."""
    model, image = popcnn.load(SAMPLE.with_name("version4.popcnn")), np.zeros((1, 2, 3), np.uint8)
    found = Detector(model, device="reference")(image)
    assert found.boxes.tolist() == [[-3, 0.25, 4, 0.75], [-2, 0.25, 5, 0.75]]
    assert len(Detector(model, distance_iou=True, device="reference")(image)) == 1


def test_a_detector_of_an_earlier_version_suppresses_by_plain_overlap():
    assert network_of(popcnn.load(SAMPLE.with_name("version2.popcnn"))).distance_power is None


def test_run_time_positions_of_version_4_still_read():
    model = popcnn.load(SAMPLE.with_name("version4-positions.popcnn"))
    boxes = np.float32([[[0, 0, 5], [0, 0, 5], [2, 2, 6], [2, 3, 6]]])[:, :, None]
    kept, scores, doubled = model.compile("reference")(boxes, np.float32([[[[1, 3, 2]]]]))
    assert (kept.tolist(), scores.tolist()) == ([[[1, 2, -1]]], [[[3, 2, 0]]])
    assert doubled.tolist() == [[[[1, 6, 4]]]]


def test_few_bit_layers_of_version_4_still_read():
    """Its thresholds are 0, 1 and 2, and its weights -1, 0 and 1."""
    model = popcnn.load(SAMPLE.with_name("version4-few-bits.popcnn"))
    assert model.compile("reference")(np.float32([[0.5, 1, 9]])).tolist() == [[-1 + 3]]


def test_the_samples_hold_every_operation():
    graphs = [network_of(popcnn.load(path)).graph for path in SAMPLE.parent.iterdir()]
    assert {type(node.operation) for graph in graphs for node in graph.nodes} == set(OPERATIONS)


@pytest.mark.parametrize("name", [*FLOAT_CASES, *EXACT_CASES])
def test_float_and_int8_models_are_saved_whole(name, path):
    case = (FLOAT_CASES | EXACT_CASES)[name]()
    case.model.save(path)
    assert_matches_reference(popcnn.load(path).compile("reference"), case.model, case.inputs(1)[0])


def test_a_weight_takes_one_bit(path):
    b = popcnn.Builder()
    b.build(b.binary_dense(b.input((1001,)), np.ones((999, 1001)))).save(path)
    assert 0 < path.stat().st_size - 999 * 1001 / 8 < 600


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ModelError, match=r"cannot write .*net.popcnn: No space"):
        popcnn.load(SAMPLE).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_every_truncation_is_named(path):
    content = SAMPLE.read_bytes()
    for length in (*range(0, len(content), 37), len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"net.popcnn is truncated"):
            popcnn.load(path)


def test_no_flipped_bit_changes_the_model(path):
    popcnn.load(SAMPLE).save(path)
    content = path.read_bytes()
    for position in range(0, len(content), 3):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            model = popcnn.load(path)
        except ModelError as error:
            assert "net.popcnn" in str(error)
        else:  # the letter case of a JSON escape
            model.save(path)
            assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a popcnn model"),
        (safetensors.numpy.save({"w": np.ones(3)}), "popcnn did not write it"),
    ],
)
def test_foreign_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ModelError, match=message):
        popcnn.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=5), "version 5.*Upgrade popcnn"),
        (lambda d: d["network"]["nodes"][0].update(operation="eval"), "unknown operation 'eval'"),
        (lambda d: d["network"]["nodes"].reverse(), "no earlier layer gives"),
        (lambda d: d["network"]["nodes"][0].update(fields=[]), "malformed"),
        (lambda d: d["network"]["inputs"][0].update(shape=[3, "5", 6]), "malformed"),
        (lambda d: d["network"]["inputs"][0].update(shape=[3, 10**6, 10**6]), "past the limit"),
        (lambda d: d["network"].update(labels=["one"]), "1 labels for 3 classes"),
        (lambda d: d["network"].update(distance_power=1e39), "must be finite"),
        (lambda d: d["network"].update(distance_power="0.6"), "malformed"),
    ],
)
def test_impossible_contents(path, edit, message):
    write_edited_sample(path, edit)
    with pytest.raises(ModelError, match=message):
        popcnn.load(path)
