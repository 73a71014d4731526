"""Files in memory, and their seals.

`os` and `fcntl` lack these in a Python that was built against an old glibc, as conda-forge's is.
"""

import ctypes
import errno
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4
_FIXED_SIZE = _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    if not hasattr(_libc, "memfd_create"):
        raise OSError(errno.ENOSYS, "memfd_create needs glibc 2.27 or later")
    fd: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def create_fixed(name: str, size: int) -> int:
    """Were a peer able to shrink a file that we have mapped, our next access would be a SIGBUS."""
    fd = create(name)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _ADD_SEALS, _FIXED_SIZE)
    except BaseException:
        os.close(fd)
        raise
    return fd


def has_fixed_size(fd: int) -> bool:
    return fcntl.fcntl(fd, _GET_SEALS) & _FIXED_SIZE == _FIXED_SIZE
