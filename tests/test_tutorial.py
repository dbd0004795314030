import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
INTERPRETERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}


def test_the_tutorial_runs_as_it_is_written(tmp_path):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    settings = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)
    out = "".join(
        subprocess.check_output([*INTERPRETERS[language], code], **settings)
        for language, code in blocks
    )
    assert "PyTorch's label on 60 of 60 images" in out
    assert float(re.search(r"^accuracy ([\d.]+)%", out, re.M)[1]) >= 85
    assert out.count("bits x bits") == 6
    assert "sneaker/0.png: sneaker" in out
    assert "trouser" in out.splitlines()
    assert (tmp_path / "clothes.onnx").stat().st_size
