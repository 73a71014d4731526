"""How many file descriptors a process has left, and what to say when they are too few."""

import os
import resource


def _in_use(limit: int) -> int:
    try:
        return len(os.listdir("/proc/self/fd")) - 1
    except FileNotFoundError:
        return 0
    except OSError:
        return limit


def are_plentiful() -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit == resource.RLIM_INFINITY or 2 * _in_use(limit) < limit


def shortage(more: int) -> str | None:
    """Why the process cannot open `more` descriptors, or None if it can."""
    limit, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    need = (used := _in_use(limit)) + more
    if limit == resource.RLIM_INFINITY or need <= limit:
        return None
    hard = f" (the hard limit, {ceiling}, must be raised too)" if 0 <= ceiling < need else ""
    return (
        f"it needs {need} file descriptors, with the {used} that are open, and the limit is {limit}; "
        f"run `ulimit -n {1 << need.bit_length()}` first{hard}"
    )
