"""`timm:NAME`. One model is really downloaded; all else has a stand-in for the hub."""

import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import errors
from PIL import Image

import popcnn
from popcnn import ModelError, PopcnnError
from popcnn.vision import Classifier, read_picture
from tests.support.pretrained import import_timm

RESNET = "resnet18.a1_in1k"
BARE_COMMAND = """
import sys
from popcnn.cli import main
try:
    main()
finally:
    assert not {"torch", "timm", "huggingface_hub"} & set(sys.modules)
"""


@pytest.fixture(scope="module", autouse=True)
def timm():
    return import_timm()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its `answer`, a path or an error, stands in for each download. The cache starts empty."""
    stand_in = SimpleNamespace(answer=AssertionError("nothing should be downloaded"), requests=[])

    def download(*request):
        stand_in.requests.append(request)
        if isinstance(stand_in.answer, Exception):
            raise stand_in.answer
        return str(stand_in.answer)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path / "cache"))
    return stand_in


def assert_scores_as_timm(timm, model, module, paths, **changes):
    settings = timm.data.resolve_model_data_config(module) | changes
    transform = timm.data.create_transform(**settings)
    with torch.no_grad():
        expected = module.eval()(torch.stack([transform(Image.open(path)) for path in paths]))
    found = Classifier(model, top=1000, device="cpu")(paths)
    scores = [[x.score for x in sorted(row, key=lambda x: x.class_id)] for row in found]
    np.testing.assert_allclose(scores, expected, atol=2e-3 * expected.abs().max())


def run_bare(*arguments):
    """A command in a new process, which must import neither PyTorch nor the hub's client."""
    command = [sys.executable, "-c", BARE_COMMAND, *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def test_a_pretrained_resnet_from_its_name_to_its_answers(timm, shared, tmp_path):
    giraffe = shared / "data/darknet/photos/giraffe.jpg"
    # An image of the input's own size is cropped too.
    for name, size in (("n02391049", (224, 224)), ("zebra", (301, 452)), ("tench", (90, 61))):
        (tmp_path / "set" / name).mkdir(parents=True)
        Image.open(giraffe).resize(size).save(tmp_path / f"set/{name}/a.jpg")
    model = popcnn.load(f"timm:{RESNET}")
    module = timm.create_model(RESNET, pretrained=True)
    assert_scores_as_timm(timm, model, module, [giraffe, *tmp_path.glob("set/*/a.jpg")])
    assert (len(model.labels), model.labels[0]) == (1000, "tench, Tinca tinca")
    classify = Classifier(model, device="cpu")
    assert classify(giraffe)[0].label == "zebra"  # ImageNet has no giraffe

    run_bare("convert", f"timm:{RESNET}", saved := tmp_path / "a.popcnn")
    assert popcnn.load(saved).preprocessing == model.preprocessing
    result = json.loads(
        run_bare("eval", saved, "--data", tmp_path / "set", "--json", "--device=cpu")
    )
    expected = np.zeros((1000, 1000), int)
    for folder, truth in (("n02391049", 340), ("zebra", 340), ("tench", 0)):
        expected[truth, classify(tmp_path / f"set/{folder}/a.jpg")[0].class_id] += 1
    np.testing.assert_array_equal(result["confusion"], expected)
    assert result["top5_correct"] == 2


def test_a_transformer_at_another_size(timm, hub, shared, tmp_path):
    torch.manual_seed(0)
    name, hub.answer = "test_vit.r160_in1k", tmp_path / "model.safetensors"
    safetensors.torch.save_file(timm.create_model(name).state_dict(), hub.answer)
    state = torch.get_rng_state()
    model = popcnn.load("TIMM:hf-hub:timm/Test_ViT", input_shape=(3, 48, 48))
    assert torch.equal(torch.get_rng_state(), state)
    assert hub.requests == [(f"timm/{name}", "model.safetensors")]
    weights = {"file": str(hub.answer)}
    module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=weights, img_size=48)
    photos = [shared / "data/darknet/photos/giraffe.jpg"]
    assert_scores_as_timm(timm, model, module, photos, input_size=(3, 48, 48))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18.a1_in1", {}, "no pretrained model .* Did you mean resnet18.a1_in1k or"),
        ("", {}, "no pretrained model of this name. timm.list"),
        ("hf-hub:someone/resnet18", {}, "no pretrained model"),
        ("local-dir:.", {}, "no pretrained model"),
        (RESNET, {"input_shape": (1, 64, 64)}, "3 channels, a height and a width"),
        (RESNET, {"input_shape": (3, 10**6, 10**6)}, "past the limit"),
        (RESNET, {"weights": "a.weights"}, "takes no weight file"),
        ("volo_d4_448", {}, "does not have its resize .*crop_pct 1.15"),
    ],
)
def test_what_is_refused_before_any_download(hub, name, options, message):
    with pytest.raises(ModelError, match=f"^timm:{name}.*{message}"):
        popcnn.load(f"timm:{name}", **options)
    assert not hub.requests


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.LocalEntryNotFoundError(""), "cannot be reached. Check the network"),
        (errors.EntryNotFoundError(""), "not on Hugging Face as safetensors"),
        (OSError("No space left"), f"cannot download timm/{RESNET} .*: No space left"),
    ],
)
def test_a_failed_download_is_explained(hub, error, message):
    hub.answer = error
    with pytest.raises(ModelError, match=f"^timm:{RESNET}: .*{message}"):
        popcnn.load(f"timm:{RESNET}")
    assert len(hub.requests) == 1


def test_weights_are_never_unpickled(hub, tmp_path, monkeypatch):
    hub.answer = tmp_path / "model.safetensors"
    torch.save({"fc.bias": torch.zeros(1000)}, hub.answer)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it unpickles"))
    with pytest.raises(ModelError, match=r"timm cannot load .*model\.safetensors"):
        popcnn.load(f"timm:{RESNET}")


def test_a_missing_or_broken_timm_is_named(hub, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(PopcnnError, match=r"needs timm\. Install popcnn's timm extra"):
        popcnn.load(f"timm:{RESNET}")
    monkeypatch.delitem(sys.modules, "timm")
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match=r"cannot be imported: operator nms .* torchvision"):
        popcnn.load(f"timm:{RESNET}")


def test_a_file_of_such_a_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = popcnn.Builder()
    b.build(b.affine(b.input((1, 2, 3)))).save("timm:a.popcnn")
    assert popcnn.load("timm:a.popcnn").input_shapes == ((1, 2, 3),)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("mode", "fraction"), [("center", 0.875), ("center", 1), ("squash", 0.95)])
def test_a_crop_fraction_gives_the_pixels_of_timms_transform(timm, interpolation, mode, fraction):
    b, random = popcnn.Builder(), np.random.default_rng(0)
    model = b.build(b.affine(b.input((3, 40, 40)))).with_preprocessing(
        scale=1,
        resize="crop" if mode == "center" else "stretch",
        interpolation=interpolation.replace("bilinear", "antialiased"),
        crop_fraction=fraction,
    )
    settings = {"interpolation": interpolation, "crop_mode": mode, "crop_pct": fraction}
    transform = timm.data.create_transform((3, 40, 40), normalize=False, **settings)
    engine = model.compile("reference")
    for size in [(40, 40), (45, 45), (1, 1), (3, 200), *random.integers(20, 200, (20, 2))]:
        image = Image.fromarray(pixels := random.integers(0, 256, (*size, 3), np.uint8))
        expected = transform(image).numpy()
        np.testing.assert_array_equal(engine.run_pictures([pixels])[0], expected)
        np.testing.assert_array_equal(read_picture(image, model).transpose(2, 0, 1), expected)
