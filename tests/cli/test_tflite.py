import json

import numpy as np
import pytest
from PIL import Image

from tests.support import tflite_files as files


def written(tmp_path, form):
    """The flags that give a file LiteRT's bytes from an image, and LiteRT's scores for that."""
    (tmp_path / "net.tflite").write_bytes(content := files.classifier(form))
    (x,) = files.random_inputs(content)
    grid, lowest = (
        files.unpacked(content).subgraphs[0].tensors[0].quantization,
        np.iinfo(x.dtype).min,
    )
    pixels = np.uint8(x.astype(int) - lowest)
    scores = (files.run_litert(content, [x])[0][0].astype(int) - lowest) / 256
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "data.npz", x_test=pixels, y_test=[scores.argmax()])
    Image.fromarray(pixels[0]).save(tmp_path / "x.png")
    flags = f"--mean={grid.zeroPoint[0] - lowest}", f"--scale={grid.scale[0]}"
    return flags, pytest.approx(scores, abs=1.01 / 256)


@pytest.fixture
def record(popcnn_command):
    def run(command, *arguments):
        result = popcnn_command(command, "net.tflite", *arguments, "--device=reference", "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def test_an_int8_model_asks_how_to_scale_images(popcnn_command, record, tmp_path):
    flags, scores = written(tmp_path, "int8")
    result = popcnn_command("run", "net.tflite", "x.png", "--device=reference")
    assert result.status and "--mean and --scale" in result.err
    assert record("run", "x.png", *flags)["outputs"][0] == scores
    assert record("run", "x.npy")["outputs"][0] == scores
    assert record("eval", "--data=data.npz", *flags)["accuracy"] == 1


def test_a_uint8_model_takes_images_as_they_are(record, tmp_path):
    _, scores = written(tmp_path, "uint8")
    assert record("run", "x.png")["outputs"][0] == scores
