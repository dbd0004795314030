import re
import shlex
from pathlib import Path

from popcnn.cli import app
from tests.support.pretrained import import_timm

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch, capsys):
    """In this process, since importing PyTorch again would take longer than the training."""
    import_timm()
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
    in_table = re.search(r"^int8 +([\d.]+)%", out, re.M)[1]
    assert float(re.search(r"^accuracy ([\d.]+)%", out, re.M)[1]) == float(in_table) >= 85
    assert out.count("int8 x int8") == 20
    assert "sneaker/0.png: sneaker" in out
    assert "trouser/0.png: trouser" in out
    assert "trouser" in out.splitlines()
    assert (tmp_path / "clothes.onnx").stat().st_size
