import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from popcnn import InputError
from popcnn.data import evaluate_detector
from popcnn.demo.samples import MODEL as CLASSIFIER
from popcnn.vision import Detector
from tests.support.box_sets import write, write_coco, write_voc, write_yolo
from tests.support.detectors import CLASSES, random_image, toy_detector

NAMES = [f"thing {n}" for n in range(CLASSES)]
MODEL = toy_detector().with_labels(NAMES)
WIDTH, HEIGHT = 96, 64
IMAGES = [random_image(HEIGHT, WIDTH, seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def found():
    return Detector(MODEL, threshold=0.001, device="reference")(IMAGES)


@pytest.fixture
def truths(found, tmp_path, monkeypatch):
    """For each image, (name, x0, y0, x1, y1) near some of the detector's boxes. One has none."""
    monkeypatch.chdir(tmp_path)
    random, truths = np.random.default_rng(0), []
    Path("set/images").mkdir(parents=True)
    for number, (image, detections) in enumerate(zip(IMAGES, found, strict=True)):
        Image.fromarray(image).save(f"set/images/{number}.png")
        some = detections[:40:3] if number else detections[:0]
        boxes = (some.boxes + random.normal(0, 2, some.boxes.shape)).clip(0, (WIDTH, HEIGHT) * 2)
        truths.append(
            [(x.label, *box) for x, box in zip(some, boxes.astype(int).tolist(), strict=True)]
        )
    return truths


def write_labels(kind, truths, names=NAMES):
    if kind == "COCO":
        images = {f"{n}.png": boxes for n, boxes in enumerate(truths)}
        write_coco("set/labels.json", images, names, (WIDTH, HEIGHT))
    for number, boxes in enumerate(truths):
        if kind == "VOC":
            write_voc(f"set/annotations/{number}.xml", boxes, (WIDTH, HEIGHT))
        elif kind == "YOLO" and boxes:
            write_yolo(f"set/labels/{number}.txt", boxes, names, (WIDTH, HEIGHT))
            write("set/classes.txt", "\n".join(names))


def pycocotools_precisions(path, found):
    """By overlap, recall and class."""
    results = [
        {"image_id": n, "category_id": x.class_id + 1, "score": x.score}
        | {"bbox": [x0, y0, x1 - x0, y1 - y0]}
        for n, detections in enumerate(found)
        for x in detections
        for x0, y0, x1, y1 in [np.clip(x.box, 0, (WIDTH, HEIGHT) * 2).tolist()]
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(path)
        scorer = COCOeval(labels, labels.loadRes(results), "bbox")
        scorer.params.areaRng = scorer.params.areaRng[:1]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][..., 0, -1]


def score(model=MODEL, data="set", **options):
    return evaluate_detector(model, data, device="reference", **options)


@pytest.mark.parametrize("kind", ["COCO", "VOC", "YOLO"])
def test_the_scores_are_those_of_pycocotools(popcnn_command, found, truths, kind):
    write_coco("oracle.json", {f"{n}.png": x for n, x in enumerate(truths)}, NAMES, (WIDTH, HEIGHT))
    wanted = pycocotools_precisions("oracle.json", found)
    present = np.flatnonzero(wanted[0, 0] >= 0)
    write_labels(kind, truths, NAMES[::-1])
    MODEL.save("toy.popcnn")
    result = popcnn_command("eval", "toy.popcnn", "--data=set", "--device=reference", "--json")
    scores = json.loads(result.out)
    assert (result.status, result.err) == (0, "")
    assert 0.05 < scores["map"] < scores["map50"] < 1
    assert scores["map"] == pytest.approx(wanted[..., present].mean(), abs=1e-12)
    assert scores["map50"] == pytest.approx(wanted[0][:, present].mean(), abs=1e-12)
    assert [(x["class_id"], x["label"], x["map"], x["map50"]) for x in scores["classes"]] == [
        (n, NAMES[n], pytest.approx(wanted[..., n].mean()), pytest.approx(wanted[0, :, n].mean()))
        for n in present
    ]
    counts = {"format": kind, "images": 4, "empty": 1, "boxes": 42, "ignored": 0}
    assert counts.items() <= scores["data"].items()
    assert score().as_dict() == scores


def test_crowds_are_ignored_as_by_pycocotools(found, truths):
    write_labels("COCO", truths)
    plain, labels = score().map, json.loads(Path("set/labels.json").read_text())
    for entry in labels["annotations"][::3]:
        entry |= {"iscrowd": 1, "bbox": [0, 0, 70, 50]}
    write("set/labels.json", json.dumps(labels))
    wanted = pycocotools_precisions("set/labels.json", found)
    assert plain != score().map == pytest.approx(wanted[wanted >= 0].mean())


def test_a_difficult_object_excuses_only_a_box_that_finds_it(found, truths):
    name = found[1][0].label
    best, second = [np.clip(x.box, 0, (WIDTH, HEIGHT) * 2) for x in found[1] if x.label == name][:2]
    for difficult, precision in ((best, 1), ((0, 0, 999, 999), 0.5)):
        write_voc("set/annotations/1.xml", [(name, *second), (name, *difficult, "difficult")])
        scores = score(on_error=lambda message: None)
        assert (scores.map50, scores.data["ignored"]) == (pytest.approx(precision), 1)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_may_be_those_of_the_upright_or_the_stored_image(truths, orientation):
    write_labels("VOC", truths)
    wanted, turn = score(), Image.Transpose
    stores = {5: turn.TRANSPOSE, 6: turn.ROTATE_90, 7: turn.TRANSVERSE, 8: turn.ROTATE_270}
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(IMAGES[1]).transpose(stores[orientation]).save("set/images/1.png", exif=exif)
    assert score() == wanted

    def stored(box):
        (mask := Image.new("1", (WIDTH, HEIGHT))).paste(1, box)
        return mask.transpose(stores[orientation]).getbbox()

    boxes = [(name, *stored(box)) for name, *box in truths[1]]
    write_voc("set/annotations/1.xml", boxes, (HEIGHT, WIDTH))
    assert score() == wanted


def test_bad_images_are_reported_and_left_out(popcnn_command, truths):
    write_labels("VOC", truths)
    Path("set/images/1.png").write_text("text")
    Image.new("RGB", (48, 32)).save("set/images/2.png")
    MODEL.save("toy.popcnn")
    result = popcnn_command("eval", "toy.popcnn", "--data=set", "--device=reference")
    assert result.status == 1 and "1.png is not an image" in result.err
    assert "2.png is 48x32, but its labels are for an image of 96x64" in result.err
    assert result.out.startswith("mAP 0.") and "2 images (1 without objects) and 14" in result.out


def test_classes_are_matched_by_name_or_else_by_number(truths):
    write_labels("COCO", truths)
    wanted, first = score().map, NAMES.index(truths[1][0][0])
    assert score(labels=[x.upper().replace(" ", "_") for x in NAMES]).map == wanted
    assert score(toy_detector()).map == wanted
    with pytest.raises(InputError, match=r"the model, with .* lacks.*--labels"):
        score(labels=[f"other {n}" for n in range(CLASSES)])
    with pytest.warns(UserWarning, match=rf"\['thing {first}'\]. Each scores 0"):
        last = score(labels=[*NAMES[:first], "other", *NAMES[first + 1 :]]).classes[-1]
    assert (last.label, last.class_id, last.map) == (NAMES[first], None, 0)
    write(
        "set/labels.json",
        Path("set/labels.json").read_text().replace(f'"{NAMES[first]}"', '"couch"'),
    )
    assert score(labels=[*NAMES[:first], "sofa", *NAMES[first + 1 :]]).map == wanted

    Path("set/labels.json").unlink()
    write_labels("YOLO", truths)
    Path("set/classes.txt").unlink()
    assert score().map == pytest.approx(wanted)
    write("set/labels/0.txt", "35 .5 .5 .1 .1")
    with pytest.raises(InputError, match=r"has the class 35, but .* from 0 to 34"):
        score()


@pytest.mark.parametrize("kind", ["COCO", "VOC", "YOLO"])
def test_train_says_that_it_trains_only_classifiers(popcnn_command, truths, kind):
    write_labels(kind, truths)
    Path("set/SegmentationClass").mkdir()  # with it, the folders would pass for two classes
    Image.fromarray(IMAGES[0]).save("set/SegmentationClass/0.png")
    for data in ("set", "set/labels.json" if kind == "COCO" else "set/images"):
        result = popcnn_command("train", "--integer", "--data", data, "--out=a.popcnn")
        assert result.status == 1
        assert f"has {kind} labels" in result.err and "trains only classifiers" in result.err


def test_a_classifier_takes_no_flag_of_detectors(popcnn_command):
    result = popcnn_command("eval", CLASSIFIER, "--data=set", "--split=val")
    assert result.status == 2 and "--split: it is for detectors" in result.err
