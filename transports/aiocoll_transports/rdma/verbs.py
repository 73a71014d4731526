"""pyverbs, loaded on first use, with the differences between its versions evened out.

Version 59 renamed the module of constants, so those that we need are given here as `verbs.h` fixes
them. Before it, a completion channel did not tell its descriptor.
"""

import contextlib
import errno
import functools
import importlib
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from aiocoll_transports.errors import TransportError

WRITE, WRITE_WITH_IMMEDIATE, SEND_WITH_IMMEDIATE, LOCAL_INVALIDATE, BIND_WINDOW = 0, 1, 3, 7, 8
SIGNALED, INLINE = 2, 8
READ_ONLY, LOCAL_WRITE, REMOTE_WRITE, WINDOW_BIND, RELAXED_ORDERING = 0, 1, 2, 16, 1 << 20
RELIABLE_CONNECTED = WINDOW_TYPE_2 = 2
STATE_ATTRIBUTE, ERROR_STATE = 1, 6
GLOBAL_HEADER_REQUIRED = 1
RETRIES_EXCEEDED = 12
STATUS_NAMES = {
    1: "LOC_LEN_ERR",
    2: "LOC_QP_OP_ERR",
    4: "LOC_PROT_ERR",
    5: "WR_FLUSH_ERR",
    6: "MW_BIND_ERR",
    9: "REM_INV_REQ_ERR",
    10: "REM_ACCESS_ERR",
    11: "REM_OP_ERR",
    12: "RETRY_EXC_ERR",
    13: "RNR_RETRY_EXC_ERR",
}

_NAMES = {
    "addr": ["GID", "AHAttr", "GlobalRoute"],
    "cq": ["CQ", "CompChannel"],
    "device": ["Context"],
    "mr": ["MR", "MW", "MWBindInfo"],
    "pd": ["PD"],
    "pyverbs_error": ["PyverbsError"],
    "qp": ["QP", "QPAttr", "QPCap", "QPInitAttr"],
    "wr": ["SGE", "RecvWR", "SendWR"],
}
_CHANNEL_ATTEMPTS = 10

_contexts: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()
_opening_channel = threading.Lock()


@functools.cache
def library() -> SimpleNamespace:
    """The classes of pyverbs, by name. Raises TransportError if it cannot be imported."""
    # The import configures the root logger, unless that has a handler.
    guard = logging.NullHandler()
    logging.root.addHandler(guard)
    try:
        modules = {module: importlib.import_module(f"pyverbs.{module}") for module in _NAMES}
    except ImportError as error:
        raise TransportError(
            f"pyverbs cannot be imported ({error}); install the system's python3-pyverbs, or build it for "
            "this Python, and link it into the virtualenv, as docs/rdma.md shows"
        ) from None
    finally:
        logging.root.removeHandler(guard)
    return SimpleNamespace(**{name: getattr(modules[m], name) for m in _NAMES for name in _NAMES[m]})


@contextlib.contextmanager
def attempting(action: str) -> Iterator[None]:
    """Turn the errors of pyverbs into OSError."""
    failure = library().PyverbsError
    try:
        yield
    except failure as error:
        code = max(getattr(error, "error_code", 0), 0)  # -1 stands for none
        raise OSError(code, f"cannot {action}: {os.strerror(code) if code else error}") from None


def release(thing: Any) -> None:
    """Close an object of pyverbs. EIO means that the adapter has gone, and the object with it."""
    try:
        thing.close()
    except library().PyverbsError as error:
        if getattr(error, "error_code", None) != errno.EIO:
            raise


def check_device(name: str) -> None:
    """Raises TransportError unless pyverbs can open a device that the kernel lists."""
    try:
        open_device(name)
    except OSError as error:
        raise TransportError(
            f"{error.strerror}; install ibverbs-providers or the adapter's own library, and load ib_uverbs"
        ) from None


def open_device(name: str) -> Any:
    """This process's one context on a device. It closes when the last reference is dropped."""
    context = _contexts.get((os.getpid(), name))
    if context is None:
        with attempting(f"open {name}"):
            context = _contexts[os.getpid(), name] = library().Context(name=name)
    return context


def open_channel(context: Any) -> tuple[Any, int]:
    """A completion channel and its descriptor, which does not block."""
    if hasattr(library().CompChannel, "fd"):
        channel = library().CompChannel(context)
        fd = channel.fd
    else:
        channel, fd = _open_and_find_channel(context)
    os.set_blocking(fd, False)
    return channel, fd


def _open_and_find_channel(context: Any) -> tuple[Any, int]:
    """Other threads may open and close descriptors of this kind meanwhile, which takes another attempt."""
    with _opening_channel:
        for _ in range(_CHANNEL_ATTEMPTS):
            known = _channel_descriptors()
            channel = library().CompChannel(context)
            if len(new := _channel_descriptors() - known) == 1:
                return channel, new.pop()
            channel.close()
    raise OSError("cannot find a completion channel's descriptor in /proc/self/fd")


def _channel_descriptors() -> set[int]:
    found = set()
    for entry in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{entry}").endswith("[infinibandevent]"):
                found.add(int(entry))
    return found
