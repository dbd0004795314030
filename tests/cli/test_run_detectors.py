import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from benchmarks import coco
from benchmarks.darknet import trained_files
from popcnn.demo.samples import MODEL as CLASSIFIER
from popcnn.vision import Detector, draw_boxes
from tests.support.detectors import CLASSES, random_image, toy_detector

MODEL = toy_detector()
IMAGES = {"7.png": random_image(90, 140), "b.png": random_image(60, 50, seed=1)}


@pytest.fixture
def run(popcnn_command):
    Path("photos").mkdir()
    for name, image in IMAGES.items():
        Image.fromarray(image).save(f"photos/{name}")
    MODEL.save("toy.popcnn")
    return lambda *arguments, model="toy.popcnn": popcnn_command(
        "run", model, "--device=reference", *arguments
    )


def records(result):
    return [json.loads(line) for line in result.out.splitlines()]


def drawings_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*.*")}


def assert_gives(record, detections):
    assert [found["class_id"] for found in record["detections"]] == detections.class_ids.tolist()
    boxes = [found["box"] for found in record["detections"]]
    np.testing.assert_allclose(boxes, detections.boxes, atol=0.006)


def test_boxes_are_printed_for_people(run):
    result = run("photos/7.png", "--threshold=0.6")
    found = Detector(MODEL, threshold=0.6, device="reference")(IMAGES["7.png"])
    title, first, *rest = result.out.splitlines()
    assert (result.status, result.err, len(rest)) == (0, "", len(found) - 1)
    assert title == f"{Path('photos/7.png')}: {len(found)} objects"
    best = f"class {found[0].class_id} {found[0].score:.3f} box"
    assert first.split() == [*best.split(), *(str(round(at)) for at in found[0].box)]
    assert run("photos/7.png", "--threshold=1").out.endswith(": no objects\n")


def test_each_flag_changes_only_what_it_names(run):
    flags = ("--resize=letterbox", "--bgr", "--threshold=0.4", "--iou=0.1", "--distance-iou")
    settings = vars(MODEL.preprocessing) | {"resize": "letterbox", "bgr": True}
    model = MODEL.with_preprocessing(**settings)
    detector = Detector(model, None, 0.4, 0.1, distance_iou=True, device="reference")
    result = run("photos", "--json", *flags)
    for record, image in zip(records(result), IMAGES.values(), strict=True):
        assert (record["height"], record["width"]) == image.shape[:2]
        assert_gives(record, detector(image))

    model.save("bgr.popcnn")
    result = run(
        "photos/7.png", "--json", "--rgb", "--interpolation=ASYMMETRIC", model="bgr.popcnn"
    )
    model = MODEL.with_preprocessing(**settings | {"bgr": False, "interpolation": "asymmetric"})
    assert_gives(*records(result), Detector(model, device="reference")(IMAGES["7.png"]))


def test_arrays_of_any_size_are_images(run):
    image = IMAGES["b.png"]
    np.save("one.npy", image)
    np.save("two.npy", [image, image])
    np.save("floats.npy", np.zeros((1, 3, 8, 12)))
    result = run("floats.npy", "one.npy", "two.npy", "--json", "--draw=out")
    assert (result.status, [record["index"] for record in records(result)]) == (1, [0, 0, 1])
    assert_gives(records(result)[2], Detector(MODEL, device="reference")(image))
    assert "floats.npy holds float64" in result.err
    assert drawings_in("out") == {"one-0.png", "two-0.png", "two-1.png"}


def test_an_unreadable_file_is_reported_and_the_rest_are_drawn(run):
    Path("photos/a.jpg").write_text("not an image")
    Path("photos/more").mkdir()
    Image.fromarray(IMAGES["7.png"]).convert("CMYK").save("photos/more/b.tiff")
    Image.fromarray(IMAGES["7.png"]).save("photos/more/c.JPG")
    for _ in range(2):  # the first run's drawings are not the second's images
        result = run("photos", "--draw=photos/out", "--threshold=0.6", "--overwrite")
        assert (result.status, result.err.count("error"), "a.jpg" in result.err) == (1, 1, True)
        assert drawings_in("photos/out") == {"7.png", "b.png", "more/b.png", "more/c.JPG"}
    found = Detector(MODEL, threshold=0.6, device="reference")(IMAGES["7.png"])
    expected = draw_boxes(IMAGES["7.png"], found)
    np.testing.assert_array_equal(Image.open("photos/out/7.png"), expected)


def test_no_two_inputs_share_a_drawing(run):
    names = ["x/a/f.bmp", "x/a/f.png", "x/a/F.tiff", "x/b/f.png", "y/a/f.png", "y/a/f.jpg"]
    for width, name in enumerate(names, 8):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, 8)).save(name)
    assert run("x", "photos/../y", "--draw=out").status == 0
    drawn = ["x/a/f-2.png", "x/a/f-3.png", "x/a/F.png", *names[3:]]
    assert drawings_in("out") == set(drawn)
    for width, name in enumerate(drawn, 8):
        with Image.open(Path("out", name)) as drawing:
            assert drawing.width == width
    assert run("x/a/f.png", "x/b/f.png", "--draw=files").status == 0
    assert drawings_in("files") == {"a/f.png", "b/f.png"}


def write_two_boxes(keys=""):
    """Each of two cells gives one sure box of 48x16 at its centre, in an input of 64x32."""
    sections = f"""[net] width=64 height=32 channels=3 [maxpool] size=32 stride=32
        [convolutional] filters=6 size=1 activation=linear
        [yolo] mask=0 num=1 classes=1 anchors=48,16 {keys}"""
    Path("two.cfg").write_text("\n".join(sections.split()))
    header, values = np.int32([0, 2, 0, 0, 0]), np.float32([0, 0, 0, 0, 5, 5, *[0] * 18])
    Path("two.weights").write_bytes(header.tobytes() + values.tobytes())
    Image.new("RGB", (128, 64)).save("1.png")
    return "1.png", "--weights=two.weights"


def test_coco_boxes_are_clipped_to_the_image(run):
    run(*write_two_boxes(), "--coco=out.json", "--iou=1", model="two.cfg")
    boxes = sorted(result["bbox"] for result in json.loads(Path("out.json").read_text()))
    assert boxes == [[0, 16, 80, 32], [48, 16, 80, 32]]


@pytest.mark.parametrize(("keys", "own_count"), [("", 1), ("nms_kind=greedynms", 2)])
def test_the_model_chooses_the_suppression_unless_a_flag_does(run, keys, own_count):
    flags = (*write_two_boxes(keys), "--iou=0.15", "--json")  # the boxes overlap by 0.2
    for flag, count in (([], own_count), (["--distance-iou"], 2), (["--no-distance-iou"], 1)):
        (record,) = records(run(*flags, *flag, model="two.cfg"))
        assert len(record["detections"]) == count


def test_no_image_is_overwritten(run):
    before = Path("photos/7.png").read_bytes()
    assert "Give --draw another folder" in run("photos", "--draw=photos/../photos").err
    assert run("--coco", "photos/7.png", "photos/b.png").status == 2
    assert "cannot make the folder" in run("photos", "--draw=toy.popcnn").err
    assert Path("photos/7.png").read_bytes() == before


def test_images_of_one_name_have_different_coco_ids(run):
    Path("photos/more").mkdir()
    Image.fromarray(IMAGES["b.png"]).save("photos/more/7.png")
    run("photos", "--coco=out.json")
    ids = {result["image_id"] for result in json.loads(Path("out.json").read_text())}
    assert ids == {7, "b", "photos/more/7.png"}


def test_other_labels_keep_their_numbers_in_coco_results(run):
    Path("labels.txt").write_text("[bold]\x1b[2J 猫\n" * CLASSES, encoding="utf-8")
    result = run("photos", "--labels=labels.txt", "--coco=out.json", "--draw=out", "--iou=0")
    assert r"[bold]\x1b[2J" in result.out
    assert "category ids in out.json count from 0" in result.err
    results = json.loads(Path("out.json").read_text())
    assert {entry["image_id"] for entry in results} == {7, "b"}
    best = Detector(MODEL, device="reference")(IMAGES["7.png"])[0]
    (x0, y0, x1, y1), first = np.clip(best.box, 0, [140, 90, 140, 90]), results[0]
    assert first["bbox"] == pytest.approx([x0, y0, x1 - x0, y1 - y0], abs=0.006)
    assert (first["category_id"], first["score"]) == (best.class_id, round(best.score, 6))


def test_a_run_that_reads_nothing_keeps_earlier_results(run):
    Path("out.json").write_text("earlier")
    assert run("missing.jpg", "--coco=out.json", "--overwrite").status == 1
    assert Path("out.json").read_text() == "earlier"
    assert "there is no folder" in run("photos", "--coco=missing/out.json").err


def test_bad_usage_is_named(run):
    for flag in ("--threshold=25", "--iou=nan", "--precision=int4", "--input-shape=416"):
        assert run("photos", flag).status == 2
    for flag in ("--threshold=0", "--distance-iou", "--no-distance-iou", "--draw=out"):
        result = run("photos", flag, model=CLASSIFIER)
        assert (result.status, flag.partition("=")[0] in result.err) == (2, True)
    assert run("photos", "--precision=fp16").err.startswith("warning: fp16 is for GPUs")


def test_a_classifier_resizes_on_the_device_too(run):
    flags = ("--json", "--resize=letterbox", "--interpolation=half_pixel")
    (record,) = records(run("photos/7.png", *flags, model=CLASSIFIER))
    model = popcnn.load(CLASSIFIER)
    changes = {"resize": "letterbox", "interpolation": "half_pixel"}
    engine = model.with_preprocessing(**vars(model.preprocessing) | changes).compile("reference")
    grey = np.asarray(Image.open("photos/7.png").convert("L"))
    assert record["outputs"] == engine.run_pictures([grey]).tolist()


def test_pycocotools_scores_the_results_of_darknet_files(popcnn_command, shared):
    """It has COCO's own category ids, and also checks the scorer that the other tests use."""
    dataset, evaluation = map(pytest.importorskip, ("pycocotools.coco", "pycocotools.cocoeval"))
    cfg, weights = trained_files(shared, "yolo-fastest-1.1")
    names, photographs = shared / "data/darknet/coco.names", coco.photographs(shared)
    flags = ("--weights", weights, "--labels", names, f"--threshold={coco.THRESHOLD}")
    result = popcnn_command("run", cfg, *flags, photographs[0].parent, "--coco=out.json")
    assert (result.status, result.err) == (0, "")

    gaps = np.array([11, 24, 26, 26, 40, 60, 61, 61, 62, 73])
    objects = [
        {
            "image_id": int(path.stem),
            "category_id": int(1 + class_id + (gaps <= class_id).sum()),
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "area": (x1 - x0) * (y1 - y0),
            "iscrowd": 0,
        }
        for path in photographs
        for x0, y0, x1, y1, class_id in coco.true_boxes(path)
    ]
    truth = dataset.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": int(path.stem)} for path in photographs],
        "categories": [{"id": number} for number in range(1, 91)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(objects, 1)],
    }
    truth.createIndex()
    scorer = evaluation.COCOeval(truth, truth.loadRes("out.json"), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    found = Detector(popcnn.load(cfg, weights=weights), threshold=coco.THRESHOLD)(photographs)
    for path, detections in zip(photographs, found, strict=True):
        with Image.open(path) as image:
            detections.boxes.clip(0, np.float32(image.size * 2), out=detections.boxes)
    assert coco.mean_average_precision(shared, found) == pytest.approx(
        scorer.stats[1::-1], abs=5e-4
    )
    assert scorer.stats[1] == pytest.approx(coco.recorded_map50(shared), abs=0.02)
