"""Reads the limits on processor time and memory that Linux's control groups put on this process."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
MEMINFO = Path("/proc/meminfo")
# For versions 2 and 1: the limit, the use, and the prefix of the counts that include the groups below.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quotas() -> dict[int, float]:
    """The processors' worth of time that this process's group, and each visible one above it, may use.

    The keys are inode numbers, which unlike paths are the same in every container of a kernel.
    """
    quotas = {}
    with contextlib.suppress(OSError, ValueError):  # A sandbox may have no /proc, or an imitation.
        for group in _groups("cpu"):
            with contextlib.suppress(OSError, ValueError):  # No controller at this level, or no limit.
                allowed, period = map(int, _read_limit(group))
                if allowed > 0 and period > 0:
                    quotas[group.stat().st_ino] = allowed / period
    return quotas


def memory_left() -> float:
    """Bytes that this process can take before the kernel must kill one, by the host and by its groups."""
    left = [math.inf]
    with contextlib.suppress(OSError, ValueError, KeyError):
        host = _read_counts(MEMINFO)
        left.append(1024 * (host["MemAvailable:"] + host["SwapFree:"]))
    with contextlib.suppress(OSError, ValueError):
        for group in _groups("memory"):
            for limit, used, prefix in _MEMORY_FILES:
                with contextlib.suppress(OSError, ValueError, KeyError):  # The other version, or no limit.
                    room = int((group / limit).read_text()) - int((group / used).read_text())
                    counts = _read_counts(group / "memory.stat")
                    left.append(room + counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"])
    return max(0, min(left))


def _read_counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, in the hierarchy that has `controller`."""
    paths: dict[str, PurePosixPath] = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # Version 2 names no controller, and has those that no hierarchy of version 1 has taken.
    wanted, own = ("cgroup", paths[controller]) if controller in paths else ("cgroup2", paths.get(""))
    if own is None or ".." in own.parts:  # The process has been moved out of its namespace's view.
        return
    for line in _lines("mountinfo"):
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind == wanted and (kind == "cgroup2" or controller in options.split(",")):
            root, folder = map(_unescape, mount.split(" ")[3:5])
            if own.is_relative_to(root):
                below = own.relative_to(root)
                yield from (Path(folder, level) for level in (below, *below.parents))


def _read_limit(group: Path) -> list[str]:
    """Microseconds of processor time, and the period in which they may be used."""
    if (both := group / "cpu.max").exists():
        return both.read_text().split()
    return [(group / name).read_text() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def _lines(name: str) -> list[str]:
    return [os.fsdecode(line) for line in (PROC / name).read_bytes().splitlines()]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
