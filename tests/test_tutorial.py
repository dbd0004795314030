import re
import shlex
from pathlib import Path

from popcnn.cli import app

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch, capsys):
    """In this process, since importing PyTorch again would take longer than the training."""
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(
        r"^```(sh|python)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S
    ):
        if language == "python":
            exec(code, {})
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert program == "popcnn"
            assert not app(arguments, standalone_mode=False)
    out = capsys.readouterr().out
    assert "PyTorch's label on 60 of 60 images" in out
    assert float(re.search(r"^accuracy ([\d.]+)%", out, re.M)[1]) >= 85
    assert out.count("bits x bits") == 6
    assert "sneaker/0.png: sneaker" in out
    assert "trouser" in out.splitlines()
    assert (tmp_path / "clothes.onnx").stat().st_size
