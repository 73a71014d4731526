"""Keeps a host tensor's memory in place for as long as a view of it lives.

torch frees a storage's memory when it is resized, whoever still has the address, and it has no switch to
forbid that for a while. But two storages can swap their memory together with the right to resize it. So
the memory goes to a storage that nobody else knows, and the tensor's gets a fixed loan of the same bytes.

This is compiled so that no signal's handler can run, and raise, while the memory is being given back.
"""

import sys
import threading
import weakref

cimport cython

cdef dict custodies = {}  # weakly, by storage
# Two threads must not both find a storage resizable.
cdef object lock = threading.RLock()


@cython.final
cdef class Custody:
    cdef object storage, vault, address
    cdef object __weakref__

    def __init__(self, storage, nbytes):
        address = storage.data_ptr()
        lend = sys.modules["torch"]._C._construct_storage_from_data_pointer
        self.storage, self.vault = storage, lend(address, storage.device, nbytes)
        storage._swap_data_ptr_(self.vault)
        self.address = address
        custodies[storage] = weakref.ref(self)

    def __del__(self):
        if self.address is not None:
            custodies.pop(self.storage, None)
            if self.storage.data_ptr() == self.address:  # `share_memory_` moves even a fixed storage
                self.storage._swap_data_ptr_(self.vault)


def hold(storage):
    """An object that keeps the storage's memory alive, and has torch refuse to resize it meanwhile."""
    with lock:
        if not storage.resizable():
            custody = custodies.get(storage)
            return storage, custody and custody()
        if storage.is_shared():  # A loan of it would look private, so torch would copy it to share it again.
            return storage
        if (nbytes := storage.nbytes()) and hasattr(storage, "_swap_data_ptr_"):  # which an older torch lacks
            return Custody(storage, nbytes)
        return storage
