import json

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from tests.support.datasets import write_folders, write_npz


def test_a_crop_fraction_is_kept_until_the_resize_changes(popcnn_command):
    flags = ("--resize=crop", "--crop-fraction=0.875", "--interpolation=bicubic")
    popcnn_command("export", MODEL, "a.onnx", *flags)
    for resize, fraction in (("crop", 0.875), ("letterbox", None)):
        popcnn_command("convert", "a.onnx", f"{resize}.popcnn", f"--resize={resize}")
        settings = popcnn.load(f"{resize}.popcnn").preprocessing
        assert (settings.crop_fraction, settings.interpolation) == (fraction, "bicubic")


def test_eval_crops_arrays_of_the_inputs_size_as_it_does_files(popcnn_command, tmp_path):
    pixels, classes = (array[:40] for array in read_samples())
    write_npz(tmp_path / "a.npz", x_test=pixels, y_test=classes)
    write_folders(tmp_path / "set", pixels[..., 0], classes, "0123456789")

    def confusion(*flags):
        return json.loads(popcnn_command("eval", MODEL, "--json", *flags).out)["confusion"]

    cropped = confusion("--data=a.npz", "--crop-fraction=0.5")
    assert cropped == confusion("--data=set", "--crop-fraction=0.5") != confusion("--data=a.npz")
