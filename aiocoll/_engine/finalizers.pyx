"""Keeps finalizers, which may run on any thread and between any two statements, from tearing our work."""

import gc
from asyncio import _get_running_loop
from contextlib import suppress

from cpython.pythread cimport PyThread_get_thread_ident

from aiocoll_transports.engine.core cimport engine_is_held_here
from aiocoll_transports.engine.reactor cimport Reactor

# The thread on which the garbage collector is running, or zero. It runs on one at a time.
cdef unsigned long collector = 0


# Compiled, since a signal's handler could run inside a Python function, and its exception would be lost.
def _follow_collector(phase, info):
    global collector
    collector = PyThread_get_thread_ident() if phase == "start" else 0


gc.callbacks.append(_follow_collector)


def in_collector():
    """Whether the garbage collector has interrupted this thread, which may then hold any lock."""
    return collector == PyThread_get_thread_ident()


def defer_if_unsafe(Reactor reactor not None, action, *args):
    """If the reactor's work may be half done, leave `action` to its loop's next turn, and return true."""
    loop = reactor.loop
    if not (
        reactor.driving
        or engine_is_held_here(&reactor.engine)
        or in_collector()
        or (loop.is_running() and _get_running_loop() is not loop)
    ):
        return False
    with suppress(RuntimeError):  # the loop is closed, and its contexts with it
        loop.call_soon_threadsafe(action, *args)
    return True
