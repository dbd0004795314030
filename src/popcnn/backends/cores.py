"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the type of their file system. No limit is written as -1, or as "max".
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def allowed_cores() -> int:
    """Those that its affinity allows: more threads than this can never run at once."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads(root: Path = Path("/")) -> int:
    """One for each allowed core, within the CPU quota of a Linux container."""
    threads = allowed_cores()
    for folder, version in _control_groups(root):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                threads = min(threads, math.ceil(quota / period))
    return threads


def _control_groups(root: Path) -> Iterator[tuple[Path, str]]:
    """The folders of this process's groups and of their ancestors, as far as they are mounted."""
    try:
        memberships, mounts = (
            os.fsdecode((root / "proc/self" / name).read_bytes()).split("\n")[:-1]
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    groups = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for mount in mounts:
        # A container's mount may show only its own branch of the tree, from `top` down.
        fields = mount.split(" ")
        top, place, version = fields[3], fields[4], fields[fields.index("-") + 1]
        if version in groups:
            is_inside = groups[version].is_relative_to(top)
            below = groups[version].relative_to(top) if is_inside else PurePosixPath()
            yield from ((root / place[1:] / group, version) for group in (below, *below.parents))
