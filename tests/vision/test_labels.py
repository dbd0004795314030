import pytest

from popcnn.vision.labels import read_labels


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca tinca\ndög\n",
        "\ufeffcat\r\ntench, Tinca tinca\r\ndög",
        "cat\rtench, Tinca tinca\rdög\r",
        "\n  cat\t\n\ntench, Tinca tinca \n \ndög\n\n",
        "# pets\r\ncat  # a comment\r\n  ; fish\r\ntench, Tinca tinca\t#\r\n#bird\r\ndög\r\n",
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == ["cat", "tench, Tinca tinca", "dög"]


def test_a_class_may_look_like_a_comment(tmp_path):
    names = ["C#", "#", ";", "#tag", "room #5"]
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt", classes=5) == names
