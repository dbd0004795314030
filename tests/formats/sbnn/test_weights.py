import tracemalloc

import numpy as np
import pytest

import popcnn
from benchmarks.networks import seeded_network
from popcnn import ModelError
from popcnn.formats.sbnn import weights
from popcnn.formats.sbnn.architecture import Architecture, Dense, Output
from popcnn.runtime.model import network_of
from tests.support.sbnn_files import write_toml, write_weights

SMALL = Architecture((3,), (Dense(2), Output(1)))
# Six weights, two thresholds; two weights, a scale and a bias.
CLEAN = "1 -1\n-1 -1\n1 1\n0.5 -2\n-1\n1\n0.25\n3\n"


@pytest.fixture(params=[1, 5, 2**17], ids="blocks-of-{}".format)
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_BYTES", request.param)

    def read(text, encoding="utf-8"):
        (tmp_path / "w.csv").write_bytes(text.encode(encoding))
        return [
            (own.filters.values().ravel().tolist(), [x.tolist() for x in own.vectors.values()])
            for own in weights.read_parameters(SMALL.layers, tmp_path / "w.csv")
        ]

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.strip(),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", ").replace("\n", ",\n"),
        CLEAN.replace(" ", ";"),
        CLEAN.replace(" ", "\t"),
        ",".join(f'"{word}"' for word in CLEAN.split()),
        " ".join(f"{float(word):.18e}" for word in CLEAN.split()),
        " ".join(f"{float(word):+E}" for word in CLEAN.split()),
        "0 -3e-9 -.5 -inf -0.0 7. 5e-1 -2 -1 1 .25 3",
    ],
)
def test_every_spelling_reads_the_same(read, text):
    assert read(text) == [([1, -1, 1, -1, -1, 1], [[0.5, -2]]), ([-1, 1], [[0.25], [3]])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 numbers.*needs 12.*weights of the layer dense1"),
        ("1 " * 7, "has 7 numbers.*needs 12.*thresholds of the layer dense1"),
        ("1 " * 11, "has 11 numbers.*needs 12.*biases of the layer output"),
        ("1 " * 40, "has 40 numbers.*needs 12: 28 are left"),
        (CLEAN.replace(".", ","), "write 0.5, not 0,5"),
        ("weights\n" + CLEAN, "line 1 has 'weights', which is not a number"),
        (CLEAN.replace("-2", "2-"), "line 4 has '2-'"),
        (CLEAN.replace("-2", "--2"), "line 4 has '--2'"),
        ("1 1 -\n" + CLEAN, "line 1 has '-'"),
        (CLEAN.replace("1 1", "1 NaN"), "number 6, in the weights of the layer dense1, is nan"),
        (CLEAN.replace("0.5", "nan"), "thresholds of the layer dense1, is nan"),
        (CLEAN.replace("0.25", "1e39"), "scales of the layer output, is inf"),
        ("1" * 200_000, "line 1 has '111"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_place(read, text, message):
    with pytest.raises(ModelError, match=rf"w\.csv: .*{message}"):
        read(text)


def test_utf_16_is_named(read):
    with pytest.raises(ModelError, match="UTF-8"):
        read(CLEAN, "utf-16")


def test_the_shortcut_for_a_repeated_number_agrees_with_float():
    random = np.random.default_rng(0)
    words = ["1", "-1", "11", "1.0", "-1.0", "1e-1", "-1e-1", "1e1", "-0", "10", "01", "1-", "-"]
    for _ in range(3000):
        chosen = random.choice(random.choice(words, 2), 4).tolist()
        text = " ".join(chosen).encode()
        if {"1-", "-"} & set(chosen):
            with pytest.raises(ValueError, match="float"):
                weights._parse(text)
        else:
            assert weights._parse(text).tolist() == [np.float32(word) for word in chosen]


def test_a_large_file_is_read_in_little_memory_with_progress(tmp_path):
    network = seeded_network(Architecture((1, 1, 4001), (Dense(8), Dense(4001), Output(4001))))
    text = write_weights(tmp_path / "w.csv", network)
    toml, reports = write_toml(tmp_path / "net.toml", network.architecture), []
    tracemalloc.start()
    try:
        model = popcnn.load(toml, weights=text, progress=lambda *report: reports.append(report))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4001**2  # less than one byte a weight
    assert len(reports) > 10
    assert reports == sorted(reports)
    assert reports[-1] == (text.stat().st_size,) * 2
    filters = network_of(model).graph.producers["output.sums"].operation.weights.values()
    assert np.array_equal(filters[:, 0, 0], network.arrays[-1].rows.T)
