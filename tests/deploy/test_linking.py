"""What an export's two files promise to a compiler and a linker."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.export.platforms import PLATFORMS
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.demo.samples import MODEL, read_samples
from popcnn.errors import InputError
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.runtime.model import network_of
from tests.deploy.machines import STRICT, require_tools
from tests.support.detectors import toy_detector
from tests.support.few_bits import mixed_layers

LABELS = ['"); exit(1); /*', "*/", "a\\", "??/", "two\nlines", "é1", "猫", "%s", "", "\x01" + "7"]


@pytest.fixture(scope="module")
def demo():
    return popcnn.load(MODEL)


def run(folder, *command, **options):
    require_tools(command[0])
    return subprocess.check_output(command, cwd=folder, **options)


@pytest.mark.parametrize("target", ["native", "x86-64-v3", "x86-64-v4"])
def test_calls_with_their_own_workspaces_run_at_once(target, demo, tmp_path):
    result = demo.export(tmp_path / "net.o", target)
    run(tmp_path, "gcc", "-shared", "-nostdlib", "-Wl,-z,defs,-z,text", "net.o", "-o", "net.so")
    symbols = [line.split()[1:] for line in run(tmp_path, "nm", "net.o", text=True).splitlines()]
    assert [x for x in symbols if x[0] not in "tr"] == [["T", "net_run"]]  # the rest is read-only
    loaded, *writable = map(int, run(tmp_path, "size", "net.o").splitlines()[1].split()[:3])
    assert (result.flash_bytes, writable) == (loaded, [0, 0])
    if target != "native" and not PLATFORMS[target].target.features <= host_target().features:
        return

    function, pixels = ctypes.CDLL(tmp_path / "net.so").net_run, read_samples()[0][:400]
    scores = np.zeros((len(pixels), 10), np.float32)

    def work(first):
        workspace = memory.allocate(result.workspace_bytes)
        for image, output in zip(pixels[first::4], scores[first::4], strict=True):
            function(image.ctypes, output.ctypes, workspace.ctypes)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    np.testing.assert_array_equal(scores, demo.compile("cpu")(pixels))


@pytest.mark.parametrize("compiler", [("gcc", "-std=c11"), ("g++", "-std=c++11")], ids=" ".join)
def test_two_models_link_together_and_their_text_stays_text(compiler, demo, tmp_path):
    b = popcnn.Builder()
    b.build(b.affine(b.input((2,)), [2, 3], [0, 1], name=LABELS[0])).export(tmp_path / "2 x.v1.o")
    demo.with_labels(LABELS).export(tmp_path / "my-net.o")
    (tmp_path / "main.c").write_text("""
        #include <stdalign.h>
        #include <stdio.h>
        #include "2 x.v1.h"
        #include "my-net.h"
        #include "my-net.h"
        alignas(64) static char workspace[MY_NET_WORKSPACE_BYTES + NET_2_X_V1_WORKSPACE_BYTES];
        static uint8_t pixels[MY_NET_INPUT_SIZE];
        int main(void) {
            const char *const labels[MY_NET_CLASSES] = MY_NET_LABELS;
            float x[] = {5, 7}, y[NET_2_X_V1_OUTPUT_SIZE], scores[MY_NET_OUTPUT_SIZE];
            my_net_run(pixels, scores, workspace);
            net_2_x_v1_run(x, y, workspace);
            for (int i = 0; i < MY_NET_CLASSES; i++) printf("%s|", labels[i]);
            printf("%s|%g %g %.9g", NET_2_X_V1_OUTPUT_NAME, y[0], y[1], scores[0]);
        }
    """)
    run(tmp_path, *compiler, *STRICT, "main.c", "2 x.v1.o", "my-net.o")
    score = demo.compile("reference")(np.zeros((1, 28, 28, 1), np.uint8))[0, 0]
    printed = run(tmp_path, tmp_path / "a.out").decode().split("|")
    assert printed == [*LABELS, LABELS[0], f"10 22 {score:.9g}"]


@pytest.mark.parametrize("target", [x for x in PLATFORMS if x.endswith(("macos", "windows"))])
def test_objects_for_macos_and_windows_link_with_no_library(target, demo, tmp_path):
    toy_detector().export(tmp_path / "a.o", target)
    demo.export(tmp_path / "b.o", target)
    names = ["a_run", "a_detect", "b_run"]
    if target.endswith("windows"):
        flags = ["link", "/dll", "/noentry", "/nodefaultlib", "/WX", "/out:both"]
        flags += [f"/export:{name}" for name in names]
    else:
        flags = ["darwin", "-dylib", "-arch", "arm64" if "aarch64" in target else "x86_64"]
        flags += ["-platform_version", "macos", "11", "11", "-fatal_warnings", "-o", "both"]
    run(tmp_path, "lld", "-flavor", *flags, "a.o", "b.o")
    assert all(name.encode() in (tmp_path / "both").read_bytes() for name in names)


def test_an_export_has_the_engines_kernels(tmp_path):
    model = mixed_layers("2", "2").model
    summaries = model.export(tmp_path / "net.o").summary, model.compile("cpu", 1).summary()
    exported, compiled = ([stage.kernel for stage in each.stages] for each in summaries)
    assert exported == compiled


def test_the_header_says_how_to_prepare_an_image(tmp_path):
    model = toy_detector()
    for settings, words in [
        ({"resize": "letterbox", "fill": 114}, "centre it between bars of the value 114."),
        ({"resize": "crop", "crop_fraction": 0.875}, "cover that size divided by 0.875"),
        ({"bgr": True}, "12 wide and 8 high"),
    ]:
        header = model.with_preprocessing(**settings).export(tmp_path / "net.o").header
        text = " ".join(header.read_text().split())
        assert words in text
        assert "red, green, blue" in text
        assert "#define NET_INPUT_SHAPE {8, 12, 3}" in text


def test_the_header_gives_the_meaning_of_a_quantised_input(tmp_path):
    b = popcnn.Builder()
    graph = network_of(b.build(b.relu(b.input((6,))))).graph
    interface = Interface((Port((1, 2, 3), "int8", 0.5, 3),), (Port((1, 6), "float32"),))
    text = (
        popcnn.Model(Network(graph, interface=interface))
        .export(tmp_path / "a.o")
        .header.read_text()
    )
    assert "#define A_INPUT_SCALE 5.00000000e-01f\n#define A_INPUT_ZERO_POINT (3)" in text
    assert "a_run(const int8_t *input, float *output, " in text
    assert "#define A_INPUT_SHAPE {2, 3}" in text


def test_a_failed_write_leaves_the_earlier_files(demo, tmp_path, monkeypatch):
    earlier = {"net.o": "object", "net.h": "header"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    synced = []

    def fail_the_second(file):
        if synced:
            raise OSError(28, "No space left on device")
        synced.append(file)

    monkeypatch.setattr(os, "fsync", fail_the_second)
    with pytest.raises(InputError, match=r"cannot write .*net\.o: No space left"):
        demo.export(tmp_path / "net.o")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_the_c_example(demo, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "c"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run(tmp_path, "cmake", "-S", example, "-B", ".", env=os.environ | {"PATH": path})
    run(tmp_path, "cmake", "--build", ".")
    pixels = read_samples()[0][:2]
    Image.fromarray(pixels[0, ..., 0]).save(tmp_path / "a.pgm")
    (tmp_path / "b.pgm").write_bytes(b"P5\n# from an editor\n#\n28 28\n255\n" + pixels[1].tobytes())
    Image.new("L", (28, 27)).save(tmp_path / "c.pgm")
    command = [tmp_path / "classify", "a.pgm", "c.pgm", "b.pgm"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        f"{name}.pgm: {demo.labels[scores.argmax()]} (score {scores.max():.3f})"
        for name, scores in zip("ab", demo.compile("cpu")(pixels), strict=True)
    ]
    assert (result.returncode, result.stderr[:10]) == (1, "c.pgm: not")
    assert (tmp_path / "classify").stat().st_size < 250_000
