"""The memory that two processes share. It has no name, so nothing is left when both are gone."""

import errno
import fcntl
import mmap
import os
from typing import Self

from aiocoll_transports.shm.link import SEGMENT_SIZE

# Were the peer able to shrink the file, our next access would be a SIGBUS.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class Segment:
    """A mapped memfd that holds one ring for each direction."""

    def __init__(self, fd: int, *, created_here: bool) -> None:
        self.created_here = created_here
        self._fd = fd
        try:
            if created_here:
                os.ftruncate(fd, SEGMENT_SIZE)
                fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
            elif (
                fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS != _SEALS or os.fstat(fd).st_size != SEGMENT_SIZE
            ):
                raise OSError(errno.EINVAL, "the peer's shared memory is unsealed or of the wrong size")
            self.memory = mmap.mmap(fd, SEGMENT_SIZE)
        except BaseException:
            os.close(fd)
            raise

    @classmethod
    def create(cls) -> Self:
        return cls(os.memfd_create("aiocoll", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), created_here=True)

    @classmethod
    def open(cls, fd: int) -> Self:
        """Map the segment that a peer made. Takes over `fd`."""
        return cls(fd, created_here=False)

    def fileno(self) -> int:
        return self._fd

    def release_descriptor(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def close(self) -> None:
        self.release_descriptor()
        self.memory.close()
