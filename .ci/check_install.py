"""Installs popcnn as a stranger would, and uses it outside the clone with no compiler on the PATH.

    python .ci/check_install.py [PYTHON]

First from a wheel, which is built from the sdist; then from the last commit, by its git URL.
PYTHON is the interpreter to install for; by default, this one.
"""

import json
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# It finds each 8x8 cell that holds a red pixel.
CFG = """
[net]
width=32
height=32
channels=3
[maxpool]
size=8
stride=8
[convolutional]
filters=6
size=1
activation=linear
[yolo]
mask=0
anchors=8,8
num=1
classes=1
"""
BIASES = [0, 0, 0, 0, -10, 10]  # x, y, width, height, objectness and the class
FILTERS = [*[0] * 12, 20, -20, -20, 0, 0, 0]
RED_PIXEL, ITS_CELL = (19, 12), [16, 8, 24, 16]

TRAINING_SET = """
import numpy
from popcnn.demo.samples import read_samples
pixels, classes = read_samples()
numpy.savez("data.npz", x_train=pixels, y_train=classes)
"""


def run(*command, **options):
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def require_equal(found, wanted, what):
    if found != wanted:
        sys.exit(f"{what}: found {found}, not {wanted}")


def build(folder):
    """Gives the wheel, once both archives are seen to hold the project's files and no others."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    files = {name for name in listed.splitlines() if (ROOT / name).exists()}
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    require_equal(names ^ files, {"PKG-INFO"}, "files of only the sdist or only the clone")
    with zipfile.ZipFile(wheel) as archive:
        names = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}
    source = {name for name in files if name.startswith("src/")}
    require_equal(names ^ source, set(), "files of only the wheel or only src/")
    return wheel


def write_detector(folder):
    (folder / "red.cfg").write_text(CFG)
    (folder / "red.weights").write_bytes(struct.pack("<3iQ24f", 0, 2, 0, 0, *BIASES, *FILTERS))
    pixels = bytearray(32 * 32 * 3)
    pixels[3 * (RED_PIXEL[1] * 32 + RED_PIXEL[0])] = 255
    (folder / "red.ppm").write_bytes(b"P6 32 32 255\n" + pixels)


def use(programs, folder):
    """The environment has the virtual one's programs, an empty kernel cache, and nothing else."""
    folder.mkdir()

    def user(*command):
        return run(*command, cwd=folder, env={"PATH": str(programs), "HOME": str(folder)})

    demo = user("python", "-m", "popcnn.demo", "--device", "cpu")
    require_equal("Accuracy  91.5%" in demo and str(programs.parent) in demo, True, demo)

    write_detector(folder)
    found = user("popcnn", "run", "red.cfg", "red.ppm", "--weights", "red.weights", "--json")
    require_equal([each["box"] for each in json.loads(found)["detections"]], [ITS_CELL], "boxes")

    user("python", "-c", TRAINING_SET)
    flags = "--integer --net mlp --epochs 2 --data data.npz --out mlp.popcnn --json"
    trained = json.loads(user("popcnn", "train", *flags.split()).splitlines()[-1])
    require_equal(trained["accuracy"] > 0.5 and trained["agreement"] == 1, True, trained)
    return f"{user('popcnn', '--version').strip()} on {user('python', '--version').strip()}"


def main(python=sys.executable):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        programs = folder / "venv/bin"
        run(python, "-m", "venv", "--without-pip", programs.parent)
        pip = [sys.executable, "-m", "pip", "--python", programs / "python", "--quiet"]
        for name, source in {"wheel": build(folder), "git": f"git+{ROOT.as_uri()}"}.items():
            run(*pip, "install", "--disable-pip-version-check", "--no-compile", source)
            print(f"{use(programs, folder / name)} works, installed from {name}")
            run(*pip, "uninstall", "--yes", "popcnn")  # its dependencies stay for the next


if __name__ == "__main__":
    main(*sys.argv[1:])
