"""How much main memory this process may use."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

OWN_GROUPS = Path("/proc/self/cgroup")
ALL_GROUPS = Path("/sys/fs/cgroup")


def allowed_memory() -> int:
    """In bytes: the machine's, or less under a ulimit or in a container, where going over is fatal."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ulimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in (machine, *ulimits, *_group_limits()) if limit > 0)


def _group_limits() -> Iterator[int]:
    """Those of the process's control group and of each group above it, in version 2 or version 1."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int((ALL_GROUPS / controllers / folder / file).read_text())
