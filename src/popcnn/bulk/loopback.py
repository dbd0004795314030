"""Starting Ray so that it contacts nothing but this machine's loopback address."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from popcnn.errors import DeviceError

_ENVIRONMENT = {
    # Despite its name, it counts on Linux too. Without it, each process finds its address by
    # connecting a socket to a public name server, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def loopback_only() -> Iterator[dict[str, Any]]:
    """Gives the options for `ray.init`, or for any other node that is started within."""
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        import ray
        from ray._private import node, ray_constants

        if not hasattr(node.Node, "start_api_server") or not hasattr(
            ray_constants, "ENABLE_RAY_CLUSTER"
        ):
            raise DeviceError(
                f"popcnn cannot keep Ray {ray.__version__} to this machine. "
                f"Start a cluster yourself, and give --ray its address"
            )
        # Even with no dashboard and no usage statistics, the API server asks three clouds'
        # metadata services where it runs. Ray has no option for that, and Ray Data needs no server.
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # if imported earlier
        ):
            # A TPU that Ray finds would have it ask a metadata service too.
            yield {"include_dashboard": False, "resources": {"TPU": 0}}
