from pathlib import Path

import pytest

from popcnn import InputError
from popcnn.data.box_sets import open_boxes, require_no_boxes
from tests.support.box_sets import write, write_coco, write_voc

BOX = ("dog", 1, 2, 3, 4)
NAMES = "names: [cat, dog]"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(files, texts=()):
    """Every file of labels has one dog, and a COCO file has it in a.jpg."""
    for name in files.split():
        if name.endswith(".json"):
            write_coco(name, {"a.jpg": [BOX]}, ["cat", "dog"])
        elif name.endswith(".xml"):
            write_voc(name, [BOX])
        else:
            write(name, "1 0.5 0.5 0.5 0.25")
    for name, text in dict(texts).items():
        write(name, text)


def read(path=".", split=None, images=None):
    return open_boxes(Path(path), split, images and Path(images), pytest.fail)


def contents(data):
    return {x.path.as_posix(): [box.name for box in x.boxes] for x in data.images}


ULTRALYTICS = "images/train/a.jpg labels/train/a.txt images/val/a.jpg labels/val/a.txt"
ROBOFLOW = "train/images/a.jpg train/labels/a.txt valid/images/a.jpg valid/labels/a.txt"
COCO = (
    "train2017/a.jpg val2017/a.jpg test2017/a.jpg annotations/instances_train2017.json "
    "annotations/instances_val2017.json annotations/person_keypoints_val2017.json"
)
VOC = "V/JPEGImages/a.jpg V/JPEGImages/b.jpg V/Annotations/a.xml V/Annotations/b.xml V/Masks/a.png"
LAYOUTS = [  # the files; those with their own text; the paths that may be named; the image
    (COCO, {}, ". annotations/instances_val2017.json", "val2017/a.jpg"),
    ("train/a.jpg train/_a.coco.json valid/a.jpg valid/_a.coco.json", {}, ". valid", "valid/a.jpg"),
    ("data/a.jpg labels.json", {}, ". labels.json", "data/a.jpg"),
    (
        ULTRALYTICS,
        {"d.yaml": "path: /gone\nval: images/val\ntest:\nnames:\n 0: no\n 1: dog"},
        ". d.yaml images/val labels/val",
        "images/val/a.jpg",
    ),
    (ULTRALYTICS, {"classes.txt": "cat\ndog"}, ". images labels", "images/val/a.jpg"),
    (
        ROBOFLOW,
        {"data.yaml": f"val: ../valid/images\ntest: ../test/images\n{NAMES}"},
        ". data.yaml valid",
        "valid/images/a.jpg",
    ),
    (ROBOFLOW, {"data.yaml": f"val: C:\\set\\valid\\images\n{NAMES}"}, ".", "valid/images/a.jpg"),
    (
        ULTRALYTICS,
        {"data.yaml": f"val: some.txt\n{NAMES}", "some.txt": "./images/val/a.jpg\n\n"},
        ".",
        "images/val/a.jpg",
    ),
    (
        "obj/a.jpg obj/a.txt obj/b.jpg obj/b.txt",
        {"obj.names": "cat\ndog", "train.txt": "data/obj/b.jpg", "valid.txt": "data/obj/a.jpg"},
        ".",
        "obj/a.jpg",
    ),
    ("test.JPG test.TXT", {"classes.txt": "cat\ndog"}, ".", "test.JPG"),
    (
        VOC,
        {
            f"V/ImageSets/Main/{k}.txt": v
            for k, v in {"val": "a", "train": "b", "dog_test": "b 1"}.items()
        },
        ". V",
        "V/JPEGImages/a.jpg",
    ),
    ("images/a.jpg annotations/a.xml", {}, ". images annotations", "images/a.jpg"),
    ("train/a.jpg train/a.xml val/a.jpg val/a.xml test/a.jpg", {}, ". val", "val/a.jpg"),
]


@pytest.mark.parametrize(("files", "texts", "paths", "image"), LAYOUTS)
def test_layouts(files, texts, paths, image):
    make(files, texts)
    for path in paths.split():
        data = read(path)
        assert (contents(data), list(data.skipped)) == ({image: ["dog"]}, []), path


def test_a_split_can_be_named():
    make(f"{ROBOFLOW} test/images/a.jpg test/labels/a.txt")
    origins = [Path(read(split=split).origin).parts[0] for split in (None, "VAL", "train")]
    assert origins == ["test", "valid", "train"] and len(read().unused) == 2
    with pytest.raises(InputError, match=r"no split 'dev'.*: test, valid, train"):
        read(split="dev")


def test_images_without_labels_are_background_only_for_yolo():
    make("y/images/a.jpg y/images/b.jpg y/labels/a.txt y/labels/c.txt y/drawn/a.jpg")
    assert contents(read("y")) == {"y/images/a.jpg": ["1"], "y/images/b.jpg": []}
    assert "1 file(s) of labels have no image" in read("y").skipped[0]
    make("v/a.jpg v/b.jpg v/a.xml")
    assert contents(read("v")) == {"v/a.jpg": ["dog"]}
    assert "1 image(s) have no XML file" in read("v").skipped[0]


def test_a_coco_files_images_are_never_guessed():
    make("set/labels.json set/day/a.jpg set/night/a.jpg")
    with pytest.raises(InputError, match=r"day and .*night\. Choose with --images"):
        read("set")
    assert contents(read("set", images="set/day")) == {"set/day/a.jpg": ["dog"]}


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("\ufeff1.0\t0,5  0,5 0,5 0,25 \r\n\r\n", ""),
        ("1 0.25 0.5 0.5 0.375 0.75 0.5 0.5 0.625", ""),
        ("1 0.5 0.5 0.5 0.25 0.9 0.9 2 0.1 0.1 2", "kpt_shape: [2, 3]"),
    ],
)
def test_yolo_lines_hold_boxes_polygons_or_keypoints(line, settings):
    make("a.jpg", {"a.txt": line, "data.yaml": f"val: .\n{NAMES}\n{settings}"})
    (box,) = read().images[0].boxes
    assert (box.name, box.corners) == ("dog", (0.25, 0.375, 0.75, 0.625))


def test_vocs_parts_are_not_objects():
    make("a.jpg a.xml")
    part = "<part><name>head</name><bndbox><xmin>9</xmin></bndbox></part>"
    write("a.xml", Path("a.xml").read_text().replace("<object>", f"<object>{part}"))
    assert [(x.name, *x.corners) for x in read().images[0].boxes] == [BOX]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n0 .5 .5 .1", "a.txt, line 2: it has 4 value"),
        ("a.txt", "0 50 50 10 10", "not fractions"),
        ("a.txt", "0 nan .5 .1 .1", "not fractions"),
        ("a.txt", "2 .5 .5 .1 .1", "no class 2 among 2"),
        ("a.txt", "0 .5 .5 -.1 .1", "a box is -0.1 wide"),
        ("a.xml", "<annotation><object>", "cannot read a.xml as VOC XML"),
        ("a.xml", "<annotation><object/></annotation>", "has no bndbox/xmin"),
        ("a.json", '{"categories": [], "bbox": 0}', "a.json: it lacks 'images'"),
        ("a.json", '{"categories": "bbox"', "a.json is not JSON"),
        ("a.yaml", "names: [", "a.yaml is not YAML"),
        ("a.yaml", f"val: absent\n{NAMES}", "the val set of a.yaml is absent, which does not"),
        ("b.txt", "", "has no images with labelled boxes"),
    ],
)
def test_bad_labels_are_named(name, text, message):
    make("a.jpg", {"classes.txt": "cat\ndog"} | {name: text})
    with pytest.raises(InputError, match=message):
        read()


def test_an_empty_list_of_names_is_not_taken_for_none():
    make("a.jpg a.txt", {"classes.txt": ""})
    with pytest.raises(InputError, match=r"classes\.txt is empty"):
        read()


def test_class_folders_with_boxes_beside_their_images_are_still_classes():
    make("cat/a.jpg cat/a.xml dog/a.jpg dog/a.xml")
    require_no_boxes(Path(), ["cat", "dog"])
    with pytest.raises(InputError, match="trains only classifiers"):
        require_no_boxes(Path("cat"))
