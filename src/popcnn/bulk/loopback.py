"""Starts Ray so that it contacts nothing but this machine's loopback address.

This module alone uses a private name of Ray's. A head node always starts an API server, which asks
three clouds' metadata services where it runs, even with the dashboard and the usage statistics off.
Ray has no option for that, and Ray Data needs no server, so the method that starts it is replaced.
"""

from __future__ import annotations

import ipaddress
import os
import sys
from typing import Any

from popcnn.errors import DeviceError

# Despite its name, it counts on Linux too. Unless it is 0, each process finds its address by
# connecting a socket to a public name server, and listens there. Ray reads it when it is imported.
_ALLOW_OTHER_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def keep_ray_on_loopback() -> dict[str, Any]:
    """Holds for the rest of this process. Gives the options to start each node with."""
    if "ray" in sys.modules and os.environ.get(_ALLOW_OTHER_NODES) != "0":
        raise _refusal("Ray, which is imported already,")
    os.environ.update({_ALLOW_OTHER_NODES: "0", "RAY_USAGE_STATS_ENABLED": "0"})
    import ray

    try:
        from ray._private.node import Node
    except ImportError:
        Node = None
    address = ipaddress.ip_address(ray.util.get_node_ip_address())
    if not (address.is_loopback and hasattr(Node, "start_api_server")):
        raise _refusal(f"Ray {ray.__version__}")
    Node.start_api_server = lambda *arguments, **options: None
    # A TPU that Ray finds would have it ask a metadata service too.
    return {"include_dashboard": False, "resources": {"TPU": 0}}


def _refusal(ray: str) -> DeviceError:
    return DeviceError(
        f"popcnn cannot keep {ray} to this machine. "
        f"Start a cluster yourself, and give --ray its address"
    )
