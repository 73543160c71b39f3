"""Read the CPU quota of this process's control group, as set by Docker, Kubernetes or systemd."""

import contextlib
import functools
import math
from pathlib import Path, PurePosixPath


@functools.cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the lowest quota of the cgroup and its ancestors in CPUs, rounded up, or infinity."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # v1 or v2
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            path = PurePosixPath(group.lstrip("/"))
            for directory in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" means no quota, as does -1
                    text = " ".join((mount / directory / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas)
