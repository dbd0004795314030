from importlib import metadata

import pytest

from popcnn import PopcnnError
from popcnn.errors import how_to_install, require_extra


def test_the_command_names_the_packages_of_that_extra_alone(monkeypatch):
    lines = [
        "numpy>=2.0",
        "tomli>=2; python_version < '3.11'",
        "onnxscript>=0.7; extra == 'train'",
        'ray[data]>=2; extra == "ray"',
        'torch>=2.11 ; extra == "train"',
    ]
    monkeypatch.setattr(metadata, "requires", lambda name: lines)
    assert how_to_install("train").endswith('pip install "onnxscript>=0.7" "torch>=2.11"')
    require_extra("ray", "json", "--ray")
    with pytest.raises(PopcnnError, match=r'--ray needs absent\..* install "ray\[data]>=2"$'):
        require_extra("ray", "absent", "--ray")


def test_a_clone_that_is_not_installed_gets_its_own_path(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("not-installed"))
    assert how_to_install("plot").endswith('pip install ".[plot]"')
