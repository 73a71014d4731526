"""Keeps a host tensor's memory in place for as long as a view of it lives.

torch frees a storage's memory when it is resized, whoever still has the address, and it has no switch to
forbid that for a while. But two storages can swap their memory together with the right to resize it. So
the memory goes to a storage that nobody else knows, and the tensor's gets a fixed loan of the same bytes.
"""

import sys
import threading
import weakref
from typing import Any

from aiocoll._engine.arrays import set_storage_holder


class _Custody:
    __slots__ = ("__weakref__", "address", "storage", "vault")

    def __init__(self, storage: Any, nbytes: int) -> None:
        self.storage, self.address = storage, None
        address = storage.data_ptr()
        lend = sys.modules["torch"]._C._construct_storage_from_data_pointer
        self.vault = lend(address, storage.device, nbytes)
        storage._swap_data_ptr_(self.vault)
        self.address = address
        _custodies[storage] = weakref.ref(self)

    def __del__(self) -> None:
        if _custodies:  # None while the interpreter exits
            _custodies.pop(self.storage, None)
        if self.storage.data_ptr() == self.address:  # `share_memory_` moves even a fixed storage
            self.storage._swap_data_ptr_(self.vault)


_custodies: dict[object, weakref.ref[_Custody]] = {}
# Two threads must not both find a storage resizable.
_lock = threading.RLock()


def hold(storage: Any) -> object:
    """An object that keeps the storage's memory alive, and has torch refuse to resize it meanwhile."""
    with _lock:
        if not storage.resizable():
            custody = _custodies.get(storage)
            return storage, custody and custody()
        if storage.is_shared():  # A loan of it would look private, so torch would copy it to share it again.
            return storage
        if (nbytes := storage.nbytes()) and hasattr(storage, "_swap_data_ptr_"):  # which an older torch lacks
            return _Custody(storage, nbytes)
        return storage


set_storage_holder(hold)
