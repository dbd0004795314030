"""An export of a quantised TFLite file takes and gives the file's own arrays."""

import numpy as np
import pytest

import popcnn
from tests.deploy.machines import MACHINES
from tests.support import tflite_files as files


def two_maps(form):
    s = files.Sketch()
    wide, other = s.input(3, 5, 7), s.input(3, 5, 2)
    total = s.add("ADD", s.conv(wide, (2, 3, 3, 7)), other, options="Add")
    return s.file([s.add("TANH", total), total], form)


def image_read_last(form):
    """Its input must outlive the first layers."""
    s = files.Sketch()
    x = s.input(9, 7, 3)
    y = s.conv(s.conv(s.conv(x, (3, 3, 3, 3)), (3, 3, 3, 3)), (3, 1, 1, 3))
    return s.file(s.add("ADD", x, y, options="Add"), form)


@pytest.mark.parametrize(
    ("make", "form", "target"),
    [
        (files.classifier, "int8", "cortex-m4"),
        (files.autoencoder, "int8", "native"),
        (image_read_last, "int8", "native"),
        (image_read_last, "int8", "wasm32"),
        (two_maps, "int8", "native"),
        (two_maps, "uint8", "native"),
    ],
)
def test_its_arrays_are_the_files(make, form, target, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(content := make(form))
    model, machine, inputs = popcnn.load(path), MACHINES[target], files.random_inputs(content)
    outputs = model.compile("reference")(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    export = model.export(tmp_path / "net.o", target)

    found = [np.zeros_like(y) for y in outputs]
    machine.run(tmp_path, inputs, found)
    assert {x.dtype.name for x in (*inputs, *found)} == {form}
    np.testing.assert_equal(found, list(outputs))
    own = export.ram_bytes - export.workspace_bytes - (export.stack_bytes or 0)
    assert own == sum(x.size for x in (*inputs, *outputs))


def test_with_preprocessing_it_gives_real_values(tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(files.classifier("uint8"))
    text = popcnn.load(path).export(tmp_path / "net.o").header.read_text()
    assert "(const uint8_t *pixels, float *output, " in text
    assert "has the uint8 q, this has the float (q - 0) * 0.00390625." in text
