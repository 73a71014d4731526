"""Workspaces that other ranks' GPUs read: allocating one, naming it to a peer, and opening a peer's."""

import contextlib
import ctypes
import os
from collections import defaultdict
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from aiocoll_transports.devices.cuda.arena import Arena, Region
from aiocoll_transports.devices.cuda.driver import context_of, free_after, load, using
from aiocoll_transports.devices.cuda.topology import Path, path_between, pci_address
from aiocoll_transports.devices.memory import Array, Origin

_HANDLE_BYTES = 64
CARD = np.dtype([("name", "V16"), ("nbytes", "<u8"), ("pci_address", "S16"), ("handle", f"V{_HANDLE_BYTES}")])
"""What a peer needs to open a workspace."""

# Smaller allocations share a page, and an IPC handle would show peers all of it.
_PAGE = 2 * 1024 * 1024
# From cuda.h.
_LAZY_PEER_ACCESS, _PEER_ACCESS_ENABLED = 1, 704

# CUDA's IPC fails within a process, so ranks that share one find each other's workspaces here.
_by_name: "WeakValueDictionary[bytes, Workspace]" = WeakValueDictionary()
# Freeing memory that another process may have mapped is undefined, and peers close when they please.
# So a workspace that has been exported is kept for the next rank that needs one of its size on its GPU.
_exported: set[int] = set()
_vacant: defaultdict[tuple[int, int], list[int]] = defaultdict(list)


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_uint8 * _HANDLE_BYTES),)


class Workspace(Arena):
    """Making one blocks."""

    def __init__(self, device: int, nbytes: int) -> None:
        self.device, self.name, self._handle = device, os.urandom(16), b""
        self.pci_address = pci_address(device)
        allocated = nbytes + -nbytes % _PAGE
        vacant, runtime = _vacant[device, allocated], load().cuda.runtime
        with using(device):
            try:
                address = vacant.pop()
            except IndexError:
                address = runtime.malloc(allocated)
            with contextlib.suppress(runtime.CUDARuntimeError):  # peers then fail to open it, and stage
                self._handle = bytes(runtime.ipcGetMemHandle(address))
        super().__init__(address, nbytes, Origin(device))
        free_after(self, device, lambda: (vacant.append if address in _exported else runtime.free)(address))
        _by_name[self.name] = self

    def card(self, *, export: bool) -> Array:
        """A `CARD`. Only with `export` can another process open it."""
        if export:
            _exported.add(self.address)
        return np.array((self.name, self.nbytes, self.pci_address, self._handle * export), CARD)


def open_workspace(device: int, card: Array, *, across_bridges: bool) -> Region | None:
    """Another rank's workspace as `device` sees it, or None if it is out of reach. This blocks."""
    name, nbytes, their_address, handle = card.item()
    path = path_between(pci_address(device), their_address.decode("ascii", "replace"))
    if path is Path.HOST_BRIDGE and not across_bridges:
        return None
    origin = Origin(device, is_far=path is not Path.DIRECT)
    if (nearby := _by_name.get(name)) is not None:
        if nearby.device != device and not _gain_access(device, nearby.device):
            origin = Origin(device, beyond=nearby.device)
        return Region(nearby.address, nearby.nbytes, origin, nearby)
    address = ctypes.c_uint64()
    with using(device) as driver:
        if driver.cuIpcOpenMemHandle_v2(
            ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS
        ):
            return None
    region = Region(address.value, nbytes, origin)
    free_after(region, device, partial(driver.cuIpcCloseMemHandle, address))
    return region


def _gain_access(device: int, peer: int) -> bool:
    """Let kernels on `device` read the workspaces on `peer`, if the hardware allows it."""
    with using(device) as driver:
        return driver.cuCtxEnablePeerAccess(context_of(peer), 0) in (0, _PEER_ACCESS_ENABLED)
