"""`Model.with_head`, on small files of the form of each family's exports."""

import json
import pickle

import numpy as np
import onnx
import pytest
from PIL import Image

import popcnn
from popcnn import InputError, ModelError
from popcnn.formats.onnx.export import write_onnx
from popcnn.graph.families import Family
from popcnn.graph.operations import Conv, Quantize
from popcnn.graph.rewriter import ancestors
from popcnn.runtime.model import network_of
from popcnn.vision import Detector, read_picture
from tests.support.detectors import assert_same_boxes, random_image, rows_of, toy_detector
from tests.support.families import CLASSES, FORMS, HEIGHT, WIDTH, published_boxes, write_export

IMAGES = [random_image(29, 71), random_image(23, 80, seed=1), random_image(50, 130, seed=2)]
LABELS = tuple(f"thing '{number}'" for number in range(CLASSES))
NAMES = {"stride": 32, "names": dict(enumerate(LABELS))}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {form: popcnn.load(write_export(folder, form)) for form in FORMS}


@pytest.fixture(scope="module")
def models(plain):
    return {form: model.with_head(FORMS[form]) for form, model in plain.items()}


def expected_boxes(form, model, image, threshold, iou=None):
    outputs = model.compile("reference").run_pictures([image])
    outputs = [y[0] for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    return published_boxes(form, outputs, image.shape[:2], threshold, iou)


def boxes_of(model, **settings):
    return rows_of(Detector(model, device="reference", **settings)(IMAGES[0]))


def assert_published(form, model, device):
    detector = Detector(model, device=device)
    for threshold in (0.4, 0.0):  # at 0, NanoDet overflows a GPU's first buffers
        for image, found in zip(IMAGES, detector(IMAGES, threshold=threshold), strict=True):
            expected = expected_boxes(form, model, image, threshold)
            assert len(expected) >= 3
            assert_same_boxes(found, expected, pixels=0.01, score=1e-4)
    assert detector(np.stack([IMAGES[0]] * 2), threshold=1) == [[], []]


@pytest.mark.parametrize("form", ["yolov5", "yolov8", "final", "yolox", "nanodet_by_stride"])
def test_each_head_gives_its_familys_boxes(device, models, form):
    assert_published(form, models[form], device)


@pytest.mark.parametrize(
    "form", ["yolov8_pose", "final_top_k", "yolox_p6", "yolox_decoded", "nanodet", "nanodet_plus"]
)
def test_variants_are_told_from_the_graph(models, form):
    assert network_of(models[form]).classes == (0 if FORMS[form] == "final" else CLASSES)
    assert_published(form, models[form], "reference")


@pytest.mark.parametrize(("form", "iou"), [("final", 0.3), ("yolox", 1), ("yolov8", 0.2)])
def test_iou_replaces_the_familys(models, form, iou):
    found = Detector(models[form], iou=iou, device="reference")(IMAGES[0])
    assert_same_boxes(found, expected_boxes(form, models[form], IMAGES[0], 0.25, iou), 0.01)
    assert len(found) != len(boxes_of(models[form]))


def giving(rows, head, extent=(32, 32)):
    """A model whose output is `rows`, whatever the image."""
    rows, b = np.float32(rows), popcnn.Builder()
    zeros = b.dense(b.global_pool(b.input((3, *extent))), np.zeros((rows.size, 3)))
    # Builders refuse constants that are not finite, so those come from an overflow.
    huge = b.affine(b.affine(zeros, 1, np.where(np.isfinite(rows), 0, 1e30).ravel()), 1e30)
    values = b.affine(huge, np.isinf(rows).ravel(), np.where(np.isfinite(rows), rows, 0).ravel())
    return b.build(b.reshape(values, rows.shape)).with_head(head)


def test_yolox_suppresses_across_classes_in_a_long_list(device):
    """Of 336 cells, each pair of neighbours has one box, in two classes."""
    cells, rows = np.arange(256), np.zeros((336, 7))
    rows[:256, 0], rows[:256, 2:4], rows[:, 4] = -(cells % 2), -1, 1
    rows[cells, 5 + cells % 2] = 0.5 + cells / 1000
    rows[256:, 0], rows[256:, 5] = -1000 * np.arange(1, 81), 0.3
    found = Detector(giving(rows, "yolox", (128, 128)), device=device)(random_image(128, 128))
    assert found.class_ids.tolist() == [1] * 128 + [0] * 80


def test_yolox_counts_both_ends_of_a_side_in_the_images_pixels(device):
    """Two 4 x 4 boxes, 1.6 apart: IoU 0.43; as 5 x 5, 0.52; at ten times the size, 0.44."""
    rows = np.zeros((21, 6))
    rows[:2] = [[1, 1, *np.log([0.5] * 2), 1, 0.9], [0.2, 1, *np.log([0.5] * 2), 1, 0.8]]
    detector = Detector(giving(rows, "yolox"), device=device)
    assert list(map(len, detector([random_image(32, 32), random_image(320, 320)]))) == [1, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_are_no_boxes_are_dropped(device):
    good = [1, 2, 3, 4, 0.5, 7]
    bad = [(0, np.nan), (2, np.inf), (4, np.nan), (4, np.inf), (5, np.nan), (5, -1), (5, 1e9)]
    rows = [[0] * 6, *([*good[:at], x, *good[at + 1 :]] for at, x in bad), good]
    model = giving(rows, "final")
    assert rows_of(Detector(model, threshold=0, device=device)(random_image(32, 32))).tolist() == [
        good
    ]
    with pytest.raises(ModelError, match="found class 7, but there are only 5 labels"):
        Detector(model, LABELS, device=device)(random_image(32, 32))


@pytest.mark.parametrize(
    ("form", "size", "rows", "columns", "grey", "colour"),
    [
        ("yolov8", (20, 43), (0, 32), (13, 82), [114 / 255] * 3, [10 / 255, 20 / 255, 30 / 255]),
        ("final", (35, 200), (7, 24), (0, 96), [114 / 255] * 3, [10 / 255, 20 / 255, 30 / 255]),
        ("yolox", (20, 43), (0, 32), (0, 68), [114] * 3, [30, 20, 10]),
        ("yolox", (49, 49), (0, 31), (0, 31), [114] * 3, [30, 20, 10]),  # 49 * (32 / 49) < 32
        ("nanodet", (20, 43), (0, 32), (14, 82), [-1.8044, -2.0357, -2.1179],
         [-1.2816, -1.6856, -1.9467]),
    ],
)  # fmt: skip
def test_each_family_has_its_own_letterbox(device, models, form, size, rows, columns, grey, colour):
    b = popcnn.Builder()
    echo = b.build(b.affine(b.input((3, HEIGHT, WIDTH))))
    echo = echo.with_preprocessing(**vars(models[form].preprocessing))
    expected = np.full((HEIGHT, WIDTH, 3), grey, np.float32)
    expected[slice(*rows), slice(*columns)] = colour
    (found,) = echo.compile(device).run_pictures([np.full((*size, 3), (10, 20, 30), np.uint8)])
    np.testing.assert_allclose(found.transpose(1, 2, 0), expected, atol=1e-4)


def test_the_antialiased_letterbox_has_the_fill_too(plain, tmp_path):
    Image.new("RGB", (5, 5), (9, 9, 9)).save(tmp_path / "a.png")
    model = plain["yolox"].with_preprocessing(resize="corner_letterbox", fill=114)
    assert read_picture(tmp_path / "a.png", model)[0, :, 0].tolist() == [9] * 32 + [114] * 64
    with pytest.raises(ModelError, match="fill is a pixel's value, from 0 to 255, not 256"):
        model.with_preprocessing(fill=256)


def test_a_models_own_preprocessing_stays(plain):
    model = plain["yolox"].with_preprocessing(mean=3, resize="crop")
    assert model.with_head(" YOLOX ").preprocessing == model.preprocessing


@pytest.mark.parametrize("form", FORMS)
def test_files_keep_the_head(models, form, tmp_path):
    model = models[form].with_labels(LABELS)
    model.save(tmp_path / "a.popcnn")
    write_onnx(network_of(model), tmp_path / "a.onnx")
    for copy in (*map(popcnn.load, tmp_path.iterdir()), pickle.loads(pickle.dumps(model))):
        assert (copy.labels, copy.preprocessing) == (LABELS, model.preprocessing)
        np.testing.assert_allclose(boxes_of(copy), boxes_of(model), atol=1e-3)


@pytest.mark.parametrize("form", ["yolov8", "yolox", "nanodet_by_stride"])
def test_int8_keeps_the_head(models, form):
    pixels = np.stack([random_image(HEIGHT, WIDTH, seed=seed) for seed in range(4)])
    result = popcnn.quantize(models[form], pixels, device="reference", max_noise=1)
    assert result.int8_layers
    best, float_best = (boxes_of(model, iou=1)[:10, 4] for model in (result.model, models[form]))
    np.testing.assert_allclose(best, float_best, atol=0.02)
    assert_published(form, result.model, "reference")


@pytest.mark.parametrize("form", ["final", "final_top_k"])
def test_int8_rounds_no_coordinate_or_index(models, form):
    pixels = np.stack([random_image(HEIGHT, WIDTH, seed=seed) for seed in range(4)])
    result = popcnn.quantize(models[form], pixels, device="reference", max_noise=1)
    graph = network_of(result.model).graph
    convs, rounded = (
        [node.name for node in graph.nodes if isinstance(node.operation, kind)]
        for kind in (Conv, Quantize)
    )
    assert rounded
    own = network_of(models[form]).graph.types.keys()  # recognition finds an exact one in Floor
    assert set(rounded) - own <= ancestors(graph.producers, convs)


@pytest.mark.parametrize("form", FORMS)
def test_another_familys_head_is_refused(plain, form):
    for head in set(FORMS.values()) - {FORMS[form]}:
        with pytest.raises(ModelError, match=f"the head {head} reads .* the head {FORMS[form]}$"):
            plain[form].with_head(head)


def test_errors_name_the_flag(plain):
    model, advice = plain["yolox"], r"--head yolox \(in Python, model.with_head\('yolox'\)\)"
    with pytest.raises(InputError, match=advice):
        Detector(model)
    with pytest.raises(ModelError, match=advice):
        Detector(model, LABELS)
    with pytest.raises(ModelError, match=r"not 'yolo11'\. For YOLO11 use yolov8"):
        model.with_head("yolo11")
    with pytest.raises(ModelError, match="decodes its own boxes"):
        toy_detector().with_head("yolox")
    with pytest.raises(ModelError, match="4 labels for 5 classes"):
        model.with_head("yolox").with_labels(LABELS[:4])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [-1, 10**6])
def test_a_stored_family_cannot_read_past_the_outputs(models, form, classes):
    network = network_of(models[form])
    if (FORMS[form], classes) != ("final", 10**6):  # which reads no score for each
        with pytest.raises(ModelError, match="outputs are not those of"):
            Family(network.family.name, classes).tables(network.graph)


@pytest.mark.parametrize(
    ("form", "metadata"),
    [
        ("yolov5", NAMES),
        ("yolov5", NAMES | {"names": list(LABELS)}),
        ("yolov8", NAMES | {"task": "detect", "args": {"nms": False}}),
        ("final", NAMES | {"task": "detect", "args": {"nms": True}}),
        ("final", NAMES | {"task": "detect", "end2end": True}),
        ("final", NAMES | {"task": "detect"}),
    ],
)
def test_ultralytics_metadata_gives_the_head_and_labels(models, form, metadata, tmp_path):
    model = popcnn.load(write_export(tmp_path, form, **metadata))
    assert model.labels == LABELS
    np.testing.assert_array_equal(boxes_of(model), boxes_of(models[form]))


@pytest.mark.parametrize(
    ("form", "metadata"),
    [
        ("yolov8_pose", NAMES | {"task": "pose"}),
        ("final", NAMES | {"task": "detect", "head": "RTDETRDecoder"}),
        ("yolov8", NAMES | {"task": "detect", "names": ["too few"]}),
        ("yolov8", NAMES | {"task": "detect", "names": "{0: open('x', 'w')"}),
        ("yolov8", NAMES | {"task": "detect", "names": "[str(x) for x in range(5)]"}),
        ("yolov8", {"popcnn.family": json.dumps({"name": "yolox", "classes": 5})}),
    ],
)
def test_metadata_that_does_not_suit_gives_no_head(form, metadata, tmp_path):
    model = popcnn.load(write_export(tmp_path, form, **metadata))
    assert (network_of(model).heads, model.labels, model.preprocessing) == ((), None, None)


def test_a_dynamic_input_takes_the_exported_size(tmp_path):
    path = write_export(tmp_path, "yolov8", **NAMES, task="detect", imgsz=[HEIGHT, WIDTH])
    proto = onnx.load(path)
    for axis, name in {0: "batch", 2: "height", 3: "width"}.items():
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(proto, path)
    model = popcnn.load(path)
    assert (model.input_shapes, model.labels) == (((3, HEIGHT, WIDTH),), LABELS)
