"""The calls of libibverbs that pyverbs makes under the GIL, or lacks in some version.

They act on objects of pyverbs, whose C parts are found where its declarations put them: first in the object.
"""

import ctypes
import errno
import functools
import logging
import os
import sys
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

from aiocoll_transports.rdma import verbs

log = logging.getLogger("aiocoll")

_FORK_UNNEEDED = 2


class Registration(ctypes.Structure):
    """`struct ibv_mr`."""

    _fields_ = (
        *[(name, c_void_p) for name in ("context", "pd", "addr", "length")],
        *[(name, c_uint32) for name in ("handle", "lkey", "rkey")],
    )


class _Domain(ctypes.Structure):
    """`struct ibv_pd`."""

    _fields_ = (("context", c_void_p), ("handle", c_uint32))


class _Window(ctypes.Structure):
    """The start of `struct ibv_mw`."""

    _fields_ = (("context", c_void_p), ("pd", c_void_p), ("rkey", c_uint32))


class BindRequest(ctypes.Structure):
    """`struct ibv_send_wr`, as it binds a memory window."""

    _fields_ = (
        ("wr_id", c_uint64),
        ("others", c_uint64 * 9),
        ("mw", POINTER(_Window)),
        ("rkey", c_uint32),
        ("mr", c_void_p),
        ("addr", c_uint64),
        ("length", c_uint64),
        ("access", c_uint32),
    )


_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ibv_reg_mr_iova2": (c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_uint32),
    "ibv_reg_dmabuf_mr": (c_void_p, c_void_p, c_uint64, c_size_t, c_uint64, c_int, c_int),
    "ibv_dereg_mr": (c_int, c_void_p),
    "ibv_fork_init": (c_int,),
    "ibv_is_fork_initialized": (c_int,),
    "madvise": (c_int, c_void_p, c_size_t, c_int),
}


@functools.cache
def library() -> SimpleNamespace:
    """The functions of the very libibverbs that pyverbs is linked to. They release the GIL."""
    linked = ctypes.CDLL(sys.modules[verbs.library().PD.__module__].__file__, use_errno=True)
    functions = SimpleNamespace()
    for name, (result, *arguments) in _PROTOTYPES.items():
        if function := getattr(linked, name, None):
            function.restype, function.argtypes = result, arguments
        setattr(functions, name, function or _missing(name))
    return functions


@functools.cache
def kernel_protects_forks() -> bool:
    """Call this before a device is opened. If the kernel does not, libibverbs is made to.

    Before Linux 5.12, a parent that wrote to registered private memory after a fork got a copy of the page,
    and its adapter kept the original. The cure of libibverbs is to leave such pages out of the child.
    """
    try:
        if library().ibv_is_fork_initialized() == _FORK_UNNEEDED:
            return True
    except OSError:  # before version 35 there is no asking
        pass
    if code := library().ibv_fork_init():
        log.warning(
            "a fork would corrupt RDMA transfers on this kernel, and ibv_fork_init fails (%s); "
            "start the program with RDMAV_FORK_SAFE=1",
            os.strerror(code),
        )
    return False


def domain_address(domain: Any) -> int:
    """Of the `ibv_pd` in a PD of pyverbs."""
    address = c_void_p.from_address(_first_field(domain)).value
    _check_layout(address is not None and _Domain.from_address(address).handle == domain.handle)
    return address or 0


def bind_request(request: Any) -> BindRequest:
    """A view of a SendWR of pyverbs, after its `set_bind_wr`."""
    view = BindRequest.from_address(_first_field(request))
    _check_layout((view.wr_id, view.rkey) == (request.wr_id, request.rkey))
    return view


def register(domain: int, address: int, nbytes: int, access: int, dmabuf: int | None) -> Registration:
    """With relaxed ordering, unless that is refused. For a dma-buf, `address` is the offset in it."""
    for flags in access | verbs.RELAXED_ORDERING, access:
        if dmabuf is None:
            found = library().ibv_reg_mr_iova2(domain, address, nbytes, address, flags)
        else:
            found = library().ibv_reg_dmabuf_mr(domain, address, nbytes, address, dmabuf, flags)
        if found:
            return Registration.from_address(found)
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.EOPNOTSUPP):
            break
    raise OSError(code, f"cannot register {nbytes} bytes: {os.strerror(code)}")


def deregister(registration: Registration) -> None:
    """EIO means that the adapter has gone, and the registration with it."""
    if (code := library().ibv_dereg_mr(ctypes.addressof(registration))) not in (0, errno.EIO):
        raise OSError(code, f"cannot deregister memory: {os.strerror(code)}")


def _first_field(thing: Any) -> int:
    base: type = type(thing).__mro__[1]
    return id(thing) + base.__basicsize__


def _check_layout(as_expected: bool) -> None:
    if not as_expected:
        raise OSError(errno.ENOTSUP, "this version of pyverbs is laid out in a new way; use one up to 59")


def _missing(name: str) -> Callable[..., int]:
    def refuse(*_arguments: object) -> int:
        raise OSError(errno.ENOSYS, f"this libibverbs has no {name}; install a newer rdma-core")

    return refuse
