"""Files as people write them, and files that are wrong."""

import re
from pathlib import Path

import numpy as np
import pytest

import popcnn
from benchmarks import darknet
from popcnn.formats.darknet.cfg import LAYERS
from popcnn.formats.darknet.layers import RULES
from popcnn.runtime.model import network_of

CFG = """[net]
channels=3
height=8
width=6
[convolutional]
batch_normalize=1
filters=12
size=3
pad=1
activation=leaky
[yolo]
classes=1
num=2
anchors=1.5,2,3,4
"""


@pytest.fixture
def saved(tmp_path):
    """The bytes of the model that a cfg's text gives."""
    cfg, weights, model = (tmp_path / name for name in ("a.CFG", "a.weights", "a.popcnn"))
    cfg.write_text(CFG)
    weights.write_bytes(darknet.seeded_weights(cfg))

    def save(text):
        cfg.write_bytes(text.encode())
        popcnn.load(cfg, weights=weights).save(model)
        return model.read_bytes()

    return save


def test_every_known_section_has_a_rule():
    assert set(RULES) == set(LAYERS)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CFG.replace("\n", "\r\n"),
        CFG.replace("\n", "\r"),
        CFG.upper(),
        CFG.replace("\n", " \t\n\n  ").replace("=", " = ").replace(",", " ,\xa0"),
        "# Größe\n; note\n" + CFG.replace("\n", " # [x], y=1\n").replace("pad=1", "pad=1 ; z"),
        CFG.replace("[net]", "[ network ]\nmomentum=.9\nsteps=1,2").replace("olutional", ""),
        CFG.replace("size=3", "size=3.0\nsize=5\nstopbackward=1\nbinary=0") + "jitter=.3",
        CFG + "uc_normalizer=0.07\nbeta1=0.6",
    ],
    ids=["windows", "mac", "capitals", "spaces", "comments", "synonyms", "extra keys", "loss keys"],
)
def test_other_spellings_read_the_same(saved, text):
    assert saved(text) == saved(CFG)


def test_no_slip_in_a_cfg_gives_a_traceback(saved):
    slips = ["", "0", "-1", "1e9", "1e99", "nan", "1,5", "x", "[", "=", "\0", "9" * 5000]
    refused = 0
    for word in re.finditer(r"[\w.]+|\W", CFG):
        for slip in slips:
            try:
                saved(CFG[: word.start()] + slip + CFG[word.end() :])
            except popcnn.ModelError as error:
                assert "a.CFG" in str(error)
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("", "has no layers"),
        ("[lstm]", r"line 5: popcnn has no layer '\[lstm\]'"),
        ("[maxpol]", "Did you mean maxpool"),
        ("[net]", r"line 5: a cfg has one \[net\]"),
        ("[maxpool] size", "line 6: expected a .section. or key=value, but found 'size'"),
        ("[maxpool] strid=2", "line 6.*'strid' is unknown. Did you mean stride"),
        ("[maxpool] antialiasing=1", "line 6.*changes the result.*only antialiasing=0"),
        ("[softmax] tree=9k.tree", "line 6.*only layers without tree"),
        ("[maxpool] size=2.5", "line 6.*size takes a whole number of at least 1, not '2.5'"),
        ("[upsample] stride=-2", "line 6.*at least 1"),
        ("[upsample] scale=0,5", "line 6.*a point as the decimal mark"),
        ("[upsample] stride=100000", "line 5.*past the limit"),
        ("[activation] activation=prelu", "line 6.*no activation 'prelu'"),
        ("[route]", "line 5.*layers is missing"),
        ("[empty] [route] layers=-2", "line 7.*layer 1 reads layer -1"),
        ("[empty] [route] layers=1", "line 7.*not an earlier one"),
        ("[empty] [route] layers=0 groups=3", "line 8.*do not divide 2 channels"),
        ("[empty] [route] layers=0 group_id=1", "line 8.*below 1"),
        ("[empty] [max] stride=4 [upsample] [route] layers=0,2", r"\(2, 4, 6\).*\(2, 2, 4\)"),
        ("[empty] [max] stride=4 [shortcut] from=0", r"line 8.*\(2, 4, 6\).*\(2, 1, 2\)"),
        ("[reorg] stride=2", "line 5.*multiple of 4"),
        ("[crop] crop_width=7", "cannot cut 1x7 pixels from 4x6"),
        ("[conv] filters=4 groups=4", "line 7.*4 groups do not divide 2 input channels"),
        ("[conv] size=3 dilation=2", "line 7.*with pad=1"),
        ("[conv]", r"layer 0 \(\[convolutional\], line 5 of net.cfg\) needs weights.*--weights"),
        ("[yolo] classes=2 num=3 anchors=1,1", "line 6.*need filters=21.*which has 2"),
        ("[empty] [route] layers=0,0,0 [yolo] classes=1 mask=1 anchors=1,1", "line 11.*num is 1"),
        ("[empty] [route] layers=0,0,0 [yolo] classes=1 anchors=1,1 [max]", "boxes of layer 2"),
        ("[empty] " * 2001, "limit of 2,000 layers"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_cfg_is_explained(load_text, layers, message):
    with pytest.raises(popcnn.ModelError, match=message) as caught:
        load_text(layers)
    assert str(caught.value).count("net.cfg") == 1


NORMED = "[conv] [conv] batch_normalize=1"


@pytest.mark.parametrize(
    ("layers", "values", "message"),
    [
        (
            NORMED,
            np.ones(5),
            r"12 bytes too few for layer 1 \(\[convolutional\], line 6 of net.cfg",
        ),
        (NORMED, np.ones(1000), "3,968 bytes left over"),
        (NORMED, -np.ones(9), "4 bytes left over"),
        (NORMED, -np.ones(8), "a negative variance for layer 1"),
        ("[conv]", [0, np.nan, 0], "holds NaN.*layer 0"),
        ("[conv] filters=2000000000 size=99999", [0], "bytes too few for layer 0"),
        ("[avgpool]", [0], "4 bytes left over"),
    ],
)
def test_weights_that_do_not_match_are_explained(load_text, layers, values, message):
    with pytest.raises(popcnn.ModelError, match=f"^net.weights.*{message}"):
        load_text(layers, [values])


@pytest.mark.parametrize("start", [b"", darknet.HEADER[:18], b"version https://git-lfs.github.com"])
def test_a_file_that_holds_no_weights_is_explained(load_text, start):
    with pytest.raises(popcnn.ModelError, match="does not start as Darknet's weights do"):
        load_text("[conv]", [], header=start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (3, 99999, 99999)}, r"line 1, in \[net\].*past the limit"),
        ({"shape": (3, 0, 4)}, "line 3.*height takes a whole number"),
        ({"input_shape": (4, 6)}, r"\(channels, height, width\), not \(4, 6\)"),
        ({"input_shape": "big"}, "input_shape must be whole numbers"),
        ({"pad_value": 1}, "-1 or 0, not 1"),
    ],
)
def test_wrong_sizes_and_options_are_explained(load_text, options, message):
    with pytest.raises(popcnn.ModelError, match=message):
        load_text("[avgpool]", **options)


def test_only_a_cfg_takes_another_size_or_pad_value(load_text):
    load_text("[conv]", [[0, 1, 1]], input_shape=(2, 9, 7)).save("net.popcnn")
    assert popcnn.load("net.popcnn", input_shape=[2, 9, 7]).output_shapes == ((1, 9, 7),)
    with pytest.raises(popcnn.ModelError, match=r"takes \(2, 9, 7\), not \(2, 4, 6\)"):
        popcnn.load("net.popcnn", input_shape=(2, 4, 6))
    with pytest.raises(popcnn.ModelError, match="only for a Darknet"):
        popcnn.load("net.popcnn", pad_value=0)


def test_files_in_the_wrong_place_are_explained(load_text):
    load_text("[conv]", [[0, 1, 1]])
    with pytest.raises(popcnn.ModelError, match=r"holds only weights\. Name its \.cfg"):
        popcnn.load("net.weights")
    with pytest.raises(popcnn.ModelError, match=r"cannot read gone\.weights"):
        popcnn.load("net.cfg", weights="gone.weights")
    Path("net.cfg").write_text("[net]", "utf-16")
    with pytest.raises(popcnn.ModelError, match="Save it with the encoding UTF-8"):
        popcnn.load("net.cfg")


YOLO = "[route] layers=0 [yolo] classes=1 anchors=1,1"
REGION = YOLO.replace("yolo", "region")


@pytest.mark.parametrize(
    ("heads", "power"),
    [
        (YOLO, None),
        (f"{YOLO} beta_nms=0.2", None),
        (f"{YOLO} nms_kind=default", None),
        (f"{YOLO} nms_kind=cornersnms", None),
        (f"{YOLO} nms_kind=greedynms beta_nms=0.2", 0.6),
        (f"{YOLO} nms_kind=diounms", 0.6),
        (f"{YOLO} nms_kind=DIoUNMS beta_nms=0.2", 0.2),
        (f"{YOLO} nms_kind=diounms beta_nms=0", 0),
        (f"{YOLO} nms_kind=greedynms {YOLO}", None),
        (f"{YOLO} nms_kind=greedynms {YOLO} nms_kind=diounms beta_nms=1", 1),
        (f"{YOLO} nms_kind=greedynms {REGION} nms_kind=greedynms", None),
    ],
)
def test_the_last_head_says_how_boxes_are_suppressed(load_text, heads, power):
    assert network_of(load_text(f"[empty] {heads}", shape=(6, 1, 1))).distance_power == power
