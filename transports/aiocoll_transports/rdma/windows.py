"""Memory windows: keys that open a part of a registration to one peer, and are void again soon after.

Binding and invalidating are work requests, which need no system call and pin nothing. So memory can stay
registered, with no remote access of its own, while a peer can write only where a transfer is under way.
"""

import re
from typing import Any

from aiocoll_transports.rdma import memory, native, verbs
from aiocoll_transports.rdma.memory import MemoryRegion

# Before this release of rdma-core, mlx5 wrote a bind that wraps around the send queue past the queue's end.
_FIRST_SOUND_RELEASE = 41


class MemoryWindow:
    """Of type 2, which serves only the queue pair that has bound it. Raises OSError if there can be none."""

    def __init__(self, domain: Any) -> None:
        pyverbs = verbs.library()
        with verbs.attempting("allocate a memory window"):
            self._window = pyverbs.MW(domain, verbs.WINDOW_TYPE_2)
        self._request = pyverbs.SendWR(wr_id=1, opcode=verbs.BIND_WINDOW)
        nothing = pyverbs.MWBindInfo(pyverbs.MR.__new__(pyverbs.MR), 0, 0, verbs.REMOTE_WRITE)
        self._request.set_bind_wr(self._window, nothing)
        self._fields = native.bind_request(self._request)
        self.key: int = self._window.rkey

    def bind(self, pair: Any, number: int, region: MemoryRegion, address: int, nbytes: int) -> None:
        """Under a new `key`, which works once the request with this `number` has completed."""
        fields = self._fields
        self.key = self.key & ~0xFF | self.key + 1 & 0xFF  # the rest of a key is the adapter's
        fields.rkey, fields.mr, fields.addr, fields.length = self.key, region.handle, address, nbytes
        self._post(pair, number, verbs.BIND_WINDOW, 0)
        fields.mw.contents.rkey = self.key  # the next request names the window by it

    def invalidate(self, pair: Any, number: int) -> None:
        self._post(pair, number, verbs.LOCAL_INVALIDATE, self.key)

    def close(self) -> None:
        """Once this returns, its key is void."""
        verbs.release(self._window)
        self._request.close()

    def _post(self, pair: Any, number: int, opcode: int, key_to_void: int) -> None:
        # The immediate value shares its place with `invalidate_rkey`.
        self._request.wr_id, self._request.opcode, self._request.imm_data = number, opcode, key_to_void
        pair.post_send(self._request)


def can_use_windows(domain: Any) -> bool:
    # No verb tells the release, but the library's file is named after it, as in libibverbs.so.1.14.44.0.
    mapped = (memory.PROC / "maps").read_bytes()
    releases = re.findall(rb"/libibverbs[-\w]*\.so\.1\.\d+\.(\d+)", mapped)
    if any(int(release) < _FIRST_SOUND_RELEASE for release in releases):
        return False
    try:
        MemoryWindow(domain).close()
    except OSError:
        return False
    return True
