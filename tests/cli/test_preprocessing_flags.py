import popcnn
from popcnn.demo.samples import MODEL


def test_a_crop_fraction_is_kept_until_the_resize_changes(popcnn_command):
    flags = ("--resize=crop", "--crop-fraction=0.875", "--interpolation=bicubic")
    popcnn_command("export", MODEL, "a.onnx", *flags)
    for resize, fraction in (("crop", 0.875), ("letterbox", None)):
        popcnn_command("convert", "a.onnx", f"{resize}.popcnn", f"--resize={resize}")
        settings = popcnn.load(f"{resize}.popcnn").preprocessing
        assert (settings.crop_fraction, settings.interpolation) == (fraction, "bicubic")
