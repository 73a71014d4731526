"""Two of the engine's means that Python cannot reach."""

from aiocoll_transports.engine.reactor cimport Reactor


cdef extern from "copy.h":
    void copy_past_caches(char* to, const char* source, size_t size) noexcept nogil


def stand_by(Reactor reactor not None):
    """Say that a task has only let the loop turn, so that the reactor does not spend the turn spinning."""
    reactor.task_stands_by = True


def write_through(unsigned char[::1] target, const unsigned char[::1] source):
    """Copy to memory that this processor will not read soon. That saves fetching it first."""
    if target.shape[0] != source.shape[0]:
        raise ValueError(f"{source.shape[0]} bytes cannot be copied into {target.shape[0]}")
    copy_past_caches(<char*>&target[0], <const char*>&source[0], target.shape[0])
