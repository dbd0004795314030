"""The refusals, with a stand-in for Ray. `test_cluster` fails if the real one changes."""

import os
import sys
from types import SimpleNamespace

import pytest

from popcnn import DeviceError
from popcnn.bulk.loopback import keep_ray_on_loopback

SETTING = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@pytest.fixture
def ray(monkeypatch):
    class Node:
        def start_api_server(self, include_dashboard):
            pytest.fail("the API server was started")

    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    ray = SimpleNamespace(__version__="9.9", util=util, Node=Node)
    for name in ("ray", "ray._private.node"):
        monkeypatch.setitem(sys.modules, name, ray)
    monkeypatch.setenv(SETTING, "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    return ray


def test_nothing_that_asks_a_cloud_is_started(ray):
    assert keep_ray_on_loopback() == {"include_dashboard": False, "resources": {"TPU": 0}}
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    ray.Node().start_api_server(include_dashboard=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda ray: delattr(ray, "Node"),
        lambda ray: delattr(ray.Node, "start_api_server"),
        lambda ray: setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1"),
    ],
)
def test_a_ray_that_has_changed_is_refused(ray, change):
    change(ray)
    with pytest.raises(DeviceError, match=r"cannot keep Ray 9\.9 to this machine"):
        keep_ray_on_loopback()


def test_a_ray_that_was_imported_too_early_is_not_asked_for_its_address(ray, monkeypatch):
    monkeypatch.delenv(SETTING)
    del ray.util
    with pytest.raises(DeviceError, match="imported already"):
        keep_ray_on_loopback()
