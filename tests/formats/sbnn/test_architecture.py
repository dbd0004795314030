import pytest

from popcnn import ModelError
from popcnn.formats.sbnn.architecture import Conv, Dense, Output, read_architecture
from popcnn.graph.preprocessing import Preprocessing

CLEAN = """\
input = [3, 11, 8]
labels = ["cat", "dög"]

[preprocess]
mean = [125.3, 123, 113.9]
scale = 0.016

[[layer]]
type = "conv"
channels = 16
kernel = [3, 5]
save_shortcut = true

[[layer]]
type = "conv"
channels = 24
kernel = 3
stride = 2
padding = "same"
add_shortcut = true

[[layer]]
type = "dense"
channels = 7

[[layer]]
type = "output"
channels = 2
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "net.toml").write_bytes(text.encode(encoding))
        return read_architecture(tmp_path / "net.toml")

    return read


def test_a_file_with_defaults(read):
    architecture = read(CLEAN)
    assert architecture.options == (
        Conv(16, (3, 5), save_shortcut=True),
        Conv(24, (3, 3), (2, 2), add_shortcut=True),
        Dense(7),
        Output(2, scale_bias=True),
    )
    assert architecture.labels == ("cat", "dög")
    assert architecture.preprocessing == Preprocessing((125.3, 123, 113.9), (0.016,))
    second = architecture.layers[1]
    assert (second.name, second.sums_shape, second.window.pad_before) == (
        "conv2",
        (24, 6, 4),
        (1, 1),
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace('"conv"', '"Conv"').replace("same", "SAME"),
    ],
    ids=["mark", "crlf", "cr", "spaces", "case"],
)
def test_other_ways_of_saving_read_the_same(read, text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride = 2", "strides = 2", "layer 2: unknown key 'strides'. Did you mean 'stride'"),
        ('type = "dense"', 'Type = "dense"', "layer 3: unknown key 'Type'. Did you mean 'type'"),
        ("channels = 7", "channels = 7\npool = 2", "layer 3: unknown key 'pool'.*type, channels"),
        ("scale = 0.016", "std = 62", r"\[preprocess\]: unknown key 'std'"),
        ("channels = 2\n", 'channels = 2\nlabels = ["a", "b"]', "Move it above"),
        ("kernel = 3\n", "", "layer 2: the key 'kernel' is missing"),
        ('type = "dense"\n', "", "layer 3: the key 'type' is missing"),
        ("input = [3, 11, 8]", "", "'input' is missing"),
        ("[3, 11, 8]", "[11, 8]", r"\[channels, height, width\]"),
        ("[3, 11, 8]", "[3, 100000, 100000]", "past the limit"),
        ("channels = 16", "channels = 100000000", r"layer 1 \(conv1\).*past the limit"),
        ("channels = 16", "channels = 0", "at least 1, not 0"),
        ("channels = 16", "channels = true", "whole number"),
        ("[3, 5]", "[3, 5, 7]", "vertical, horizontal"),
        ("add_shortcut = true", 'add_shortcut = "false"', "true or false"),
        ('"dense"', '"linear"', '"conv" or "dense" or "output"'),
        ('"dense"', '"output"', "only the last layer"),
        ('"output"', '"dense"', "no output layer"),
        ('"output"', '"conv"\nkernel = 1', r"layer 4 \(conv3\): a convolution needs a map"),
        ("kernel = 3\nstride = 2", "kernel = 1\nstride = 3", '"same" padding would be -1'),
        ("[3, 5]", '9\npadding = "valid"', "9x9 window is larger than its 11x8 input"),
        ("save_shortcut = true", "", "no earlier layer has save_shortcut"),
        ("add_shortcut = true", "shortcut_channels = 4", "need add_shortcut"),
        ("channels = 24", "channels = 8", "shortcut_channels to at most 8"),
        ("stride = 2", "stride = 2\nshortcut_pool = false", "sums are 6x4.*conv1 is 11x8"),
        ("stride = 2", "stride = 3", r"sums are 4x3.*\(6x4 when pooled\)"),
        (', "dög"', "", "1 labels for 2 classes"),
        ('["cat", "dög"]', '"labels.txt"', "a list of names"),
        (", 113.9", "", "mean has 2 values"),
        ("0.016", '"1/64"', "scale is one number"),
        ("0.016", "0,016", "not valid TOML.*line 6"),
        ('[[layer]]\ntype = "dense"', '[layer]\ntype = "dense"', "not valid TOML"),
    ],
)
def test_errors_name_the_file_and_the_cause(read, old, new, message):
    assert old in CLEAN
    with pytest.raises(ModelError, match=rf"net\.toml.*{message}"):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(read, encoding):
    with pytest.raises(ModelError, match="not UTF-8"):
        read(CLEAN, encoding)


def test_limits(read):
    with pytest.raises(ModelError, match="past the limit of 1,000"):
        read(CLEAN + '[[layer]]\ntype = "dense"\nchannels = 1\n' * 1000)
    with pytest.raises(ModelError, match="past the limit of 4,194,304 characters"):
        read("#" * 2**23)
