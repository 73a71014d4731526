"""Reads the limits on processor time that Linux's control groups put on this process."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def cpu_quotas() -> dict[int, float]:
    """The processors' worth of time that this process's group, and each visible one above it, may use.

    The keys are inode numbers, which unlike paths are the same in every container of a kernel.
    """
    quotas = {}
    with contextlib.suppress(OSError, ValueError):  # A sandbox may have no /proc, or an imitation.
        for group in _groups():
            with contextlib.suppress(OSError, ValueError):  # No controller at this level, or no limit.
                allowed, period = map(int, _read_limit(group))
                if allowed > 0 and period > 0:
                    quotas[group.stat().st_ino] = allowed / period
    return quotas


def _groups() -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, in the hierarchy that controls processors."""
    paths: dict[str, PurePosixPath] = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # Version 2 names no controller, and has those that no hierarchy of version 1 has taken.
    wanted, own = ("cgroup", paths["cpu"]) if "cpu" in paths else ("cgroup2", paths.get(""))
    if own is None or ".." in own.parts:  # The process has been moved out of its namespace's view.
        return
    for line in _lines("mountinfo"):
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind == wanted and (kind == "cgroup2" or "cpu" in options.split(",")):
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
