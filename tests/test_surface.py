"""What users rely on: names, flags, and files of every version."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import typer.main

import popcnn
from popcnn.cli import app
from popcnn.graph import file as model_file
from popcnn.graph.upgrades import upgrade_entry
from popcnn.training import checkpoint
from tests.surface import listing

TESTS = Path(__file__).parent
COMMANDS = typer.main.get_command(app).commands
HEAVY = {"llvmlite", "numpy", "onnx", "PIL", "pyarrow", "pydantic", "ray", "rich", "torch"}
ROUND_TRIPS = {
    "popcnn": (model_file, lambda old, new: popcnn.load(old).save(new)),
    "checkpoint": (checkpoint, lambda old, new: checkpoint.Checkpoint.read(old).write(new)),
}


def test_the_public_names_and_flags_are_those_listed():
    """Add a new line to the listing. A line that goes or changes breaks somebody's program."""
    assert list(listing()) == (TESTS / "surface.txt").read_text().splitlines()


def test_the_manual_names_every_flag():
    manual = "".join(page.read_text() for page in (TESTS.parent / "docs").glob("*.md"))
    flags = {flag for each in COMMANDS.values() for x in each.params for flag in x.opts}
    assert not {flag for flag in flags if flag.startswith("--") and flag not in manual}


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        (document,) = map(json.loads, file.metadata().values())
        return document, {key: file.get_tensor(key).tobytes() for key in file.offset_keys()}


def holds(new, old):
    """Whether all of `old` is in `new`, to which a later version may have added fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("suffix", ROUND_TRIPS)
def test_a_sample_of_every_format_version_is_kept_and_opens_whole(suffix, tmp_path):
    module, rewrite = ROUND_TRIPS[suffix]
    for version in range(1, module.FORMAT_VERSION + 1):
        (sample,) = TESTS.glob(f"*/samples/version{version}.{suffix}")
        rewrite(sample, copy := tmp_path / sample.name)
        (old, old_arrays), (new, new_arrays) = contents(sample), contents(copy)
        assert old.pop("version") == version
        del old["crc32"]
        if suffix == "popcnn" and version < 4:
            arrays, nodes = safetensors.numpy.load_file(sample), old["network"]["nodes"]
            nodes[:] = [upgrade_entry(node, arrays) for node in nodes]
        assert holds(new, old)
        assert new_arrays == old_arrays


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_importing_loads_almost_nothing_and_yet_lists_every_name():
    modules = modules_after("import popcnn; assert set(popcnn.__all__) <= set(dir(popcnn))")
    own = {name for name in modules if "popcnn" in name}
    assert own == {"popcnn", "popcnn.errors", "popcnn.source_digest"}
    assert "numpy" not in modules
    with pytest.raises(AttributeError, match="no attribute 'lode'"):
        _ = popcnn.lode


def test_help_loads_no_heavy_library():
    calls = [["--help"], *([name, "--help"] for name in COMMANDS)]
    modules = modules_after(
        f"from popcnn.cli import app\nfor call in {calls}: app(call, standalone_mode=False)"
    )
    assert not modules & HEAVY
