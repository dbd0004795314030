"""No route to an ONNX file reads outside the model's folder, wherever its tensors stand."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import popcnn
from popcnn.runtime.source_runtimes import open_runtime
from tests.formats.onnx.graphs import Sketch, imported

VALUES = np.float32([1, 2, 3, 4])
OUTSIDE = "outside the model's folder"
COMMANDS = [
    ("check", "--against-source", "--device=reference"),
    ("check", "--device=reference"),
    ("summary", "--device=reference"),
    ("bench", "--device=reference"),
    ("run", "x.npy", "--device=reference"),
    ("eval", "--data", "data.npz", "--device=reference"),
    ("convert", "out.popcnn"),
    ("export", "out.onnx"),
]


@pytest.fixture
def path(tmp_path):
    """The working folder, beside the model's, has a file of the same name as the model's data."""
    for name in ("models", "models-too"):
        (tmp_path / name).mkdir()
    for folder in (tmp_path, tmp_path / "models", tmp_path / "models-too"):
        (folder / "data").write_bytes((VALUES * (1 if folder.name == "models" else 9)).tobytes())
    (tmp_path / "models/link").symlink_to(tmp_path / "data")
    (tmp_path / "models/linked").symlink_to(tmp_path)
    (tmp_path / "models/loop").symlink_to("loop")
    os.mkfifo(tmp_path / "models/pipe")
    return tmp_path / "models/net.onnx"


def external(location, name="far", dims=(4,), **entries):
    tensor = onnx.TensorProto(name=name, dims=dims, data_type=1, data_location=1)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(tensor):
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4)), [4])


def holding(tensor):
    return helper.make_graph([], "inner", [], [], [tensor])


def unread(model, value):
    model.graph.node.append(helper.make_node("Constant", [], ["unread"], value=value))


PLACES = {
    "initializer": lambda model, x: model.graph.initializer.append(x),
    "sparse initializer": lambda model, x: model.graph.sparse_initializer.append(sparse(x)),
    "attribute": unread,
    "list of tensors": lambda model, x: unread(model, [x]),
    "sparse attribute": lambda model, x: unread(model, sparse(x)),
    "subgraph": lambda model, x: unread(model, holding(x)),
    "list of subgraphs": lambda model, x: unread(model, [holding(x)]),
    "function": lambda model, x: model.functions.add().node.add().attribute.add(t=x),
    "function's default": lambda model, x: model.functions.add().attribute_proto.add(t=x),
    "training": lambda model, x: model.training_info.add(initialization=holding(x)),
}


def written(path, *tensors, place="initializer", reads="far"):
    s = Sketch()
    model = s.model(s.Add(s.input(1, 4), reads))
    for tensor in tensors:
        PLACES[place](model, tensor)
    path.write_bytes(model.SerializeToString())
    return model


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../data", {}, OUTSIDE),
        ("../missing", {}, OUTSIDE),  # so an error does not tell what exists there
        ("../models-too/data", {}, OUTSIDE),
        ("sub/../../data", {}, OUTSIDE),
        ("{root}/data", {}, OUTSIDE),
        ("link", {}, OUTSIDE),
        ("linked/data", {}, OUTSIDE),
        ("loop", {}, "cannot be read|is missing"),
        ("pipe", {}, "not a plain file"),
        ("", {}, "not a plain file"),
        ("da\0ta", {}, "cannot be read"),
        ("data", {"offset": 17}, "it has 16 bytes"),
        ("data", {"offset": -4, "length": 16}, "it has 16 bytes"),
        ("data", {"offset": 4, "length": 16}, "it has 16 bytes"),
        ("data", {"length": -1}, "it has 16 bytes"),
        ("data", {"length": 2**70}, "it has 16 bytes"),
        ("data", {"length": "all"}, "cannot be read"),
    ],
)
def test_locations(location, entries, message, path, tmp_path):
    written(path, external(location.format(root=tmp_path), **entries))
    with pytest.raises(popcnn.ModelError, match=f"net.onnx: the weights 'far' .*({message})"):
        popcnn.load(path)


@pytest.mark.parametrize("place", PLACES)
def test_tensors_that_popcnn_itself_never_reads(place, path):
    loaded = imported(written(path, reads=1.0))
    written(path, external("../data"), place=place, reads=1.0)
    for route in (popcnn.load, lambda path: open_runtime(path, loaded)):
        with pytest.raises(popcnn.ModelError, match=OUTSIDE):
            route(path)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_commands(command, path, popcnn_command):
    np.save("x.npy", np.zeros((1, 4), np.float32))
    written(path, external("../data"))
    result = popcnn_command(command[0], path, *command[1:])
    assert result.status == 1
    assert OUTSIDE in " ".join(result.err.split())


@pytest.mark.parametrize("place", ["initializer", "sparse initializer"])
def test_the_sources_runtime_reads_the_models_folder_not_the_working_one(place, path, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    written(path, external("data"), place=place)
    model, x = popcnn.load(path), np.zeros((1, 4), np.float32)
    (found,) = open_runtime(path, model).run([x]).values()
    np.testing.assert_array_equal([found, model.compile("reference")(x)], [[VALUES]] * 2)


def test_a_model_in_memory_has_no_folder(path):
    with pytest.raises(popcnn.ModelError, match="external data of 'far' is not loaded"):
        imported(written(path, external("data")))


def test_the_same_bytes_named_many_times(path):
    path.with_name("data").write_bytes(bytes(2**18))
    written(path, *(external("data", f"far{number}", [2**16]) for number in range(9999)))
    with pytest.raises(popcnn.ModelError, match="its external data is past the limit"):
        popcnn.load(path)
