"""One reliable-connected queue pair to one peer, with its completion queue and its slots."""

import contextlib
import errno
import math
import secrets
from typing import Annotated, Any

import msgspec

from aiocoll_transports.rdma import verbs
from aiocoll_transports.rdma.domain import Domain, private_pages
from aiocoll_transports.rdma.memory import Memory, MemoryRegion, lock_advice, lock_limit
from aiocoll_transports.rdma.ports import Port
from aiocoll_transports.rdma.windows import MemoryWindow

# A slot takes 32 KiB of payload after the longest head.
SLOT_SIZE = 32 * 1024 + 4608
RECEIVE_SLOTS = 24
SEND_SLOTS = 12
POOL_SIZE = (RECEIVE_SLOTS + SEND_SLOTS) * SLOT_SIZE
SENT = RECEIVE_SLOTS
"""The id of the completion of every send and write. Those of receives are their slots' numbers."""
FIRST_WINDOW = SENT + 1
"""Those of memory windows count from here."""
MOST_WINDOWS = 16

_COMPLETIONS = RECEIVE_SLOTS + SEND_SLOTS + MOST_WINDOWS
# No verb tells how many bytes a request can carry within itself. Too many are refused.
_INLINE_SIZES = (256, 96, 48, 0)

# Soft-RoCE takes 7 to mean for ever.
_RETRIES = 6
_TIMEOUT_UNIT = 4.096e-6

_Number24 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class Address(msgspec.Struct, frozen=True):
    """What the peer must know to connect to a rail."""

    infiniband: bool
    global_header: bool
    """Whether its port needs one on every packet. RoCE does, and virtual InfiniBand ports may."""
    lid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
    gid: Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{4}:){7}[0-9a-f]{4}\Z")]
    mtu: Annotated[int, msgspec.Meta(ge=1, le=5)]
    queue_pair: _Number24
    first_packet: _Number24
    has_fallback: bool = False
    """Whether its rank would try another port, should these two not reach each other."""


class Rail:
    """Raises OSError where the adapter refuses. Only a link's first rail has slots of any size."""

    def __init__(self, port: Port, domain: Domain, *, first: bool) -> None:
        assert port.gid is not None
        pyverbs = verbs.library()
        slot_size = SLOT_SIZE if first else 16
        self.port, self.domain = port, domain
        self._armed = False
        self.posted = 0
        """How many work requests there have been, receives and those of memory windows included."""
        self.pool = private_pages((RECEIVE_SLOTS + SEND_SLOTS) * slot_size)
        self.spare_windows: list[MemoryWindow] = []
        self._windows: set[MemoryWindow] = set()
        self._regions: list[MemoryRegion] = []
        # pyverbs crashes unless its objects are closed once each, the last made first.
        with contextlib.ExitStack() as undo, verbs.attempting(f"make a queue pair on {port}"):

            def own(thing: Any) -> Any:
                undo.callback(verbs.release, thing)
                return thing

            domain.rails += 1
            undo.callback(domain.leave)
            self._channel, self.fd = verbs.open_channel(domain.context)
            own(self._channel)
            self._completions = own(pyverbs.CQ(domain.context, _COMPLETIONS, None, self._channel))
            undo.callback(self._close_regions)
            self.slots = self._register_pool()
            self._pair, self.longest_inline = self._make_pair()
            own(self._pair)
            undo.callback(self._close_windows)

            # Requests cost far more to make than to change. This one takes over its element, and frees it.
            self._element = pyverbs.SGE(0, 0, self.slots.local_key)
            self._request = own(pyverbs.SendWR(wr_id=SENT, num_sge=1, sg=[self._element]))
            self._request.sg_list = self._element
            self._receives = []
            for slot in range(RECEIVE_SLOTS):
                start = self.slots.address + slot * slot_size
                with contextlib.closing(pyverbs.SGE(start, slot_size, self.slots.local_key)) as element:
                    self._receives.append(own(pyverbs.RecvWR(slot, 1, [element])))

            facts, infiniband = domain.context.query_port(port.number), port.link_layer == "InfiniBand"
            self.longest_write: int = facts.max_msg_sz
            self.address = Address(
                infiniband,
                not infiniband or bool(facts.flags & verbs.GLOBAL_HEADER_REQUIRED),
                port.lid,
                str(port.gid),
                facts.active_mtu,
                self._pair.qp_num,
                secrets.randbits(24),
            )
            self._undo = undo.pop_all()

    def connect(self, peer: Address, traffic_class: int, liveness_timeout: float) -> None:
        assert self.port.gid is not None
        pyverbs, ours = verbs.library(), self.address
        if peer.infiniband != ours.infiniband:
            raise OSError(errno.ENETUNREACH, "one end is on InfiniBand and the other on Ethernet")
        # A LID finds its way only within its subnet, which is the first half of a GID.
        if ours.infiniband and peer.gid[:19] != ours.gid[:19]:
            raise OSError(errno.ENETUNREACH, "the two ends are on different subnets of InfiniBand")
        is_global = ours.global_header or peer.global_header or traffic_class > 0
        route = pyverbs.GlobalRoute(
            dgid=pyverbs.GID(peer.gid),
            sgid_index=self.port.gid.number,
            hop_limit=255,
            traffic_class=traffic_class,
        )
        path = pyverbs.QPAttr(port_num=self.port.number, path_mtu=min(peer.mtu, ours.mtu))
        path.ah_attr = pyverbs.AHAttr(dlid=peer.lid, is_global=is_global, port_num=self.port.number, gr=route)
        path.qp_access_flags = verbs.LOCAL_WRITE | verbs.REMOTE_WRITE
        path.dest_qp_num, path.rq_psn, path.sq_psn = peer.queue_pair, peer.first_packet, ours.first_packet
        path.max_rd_atomic = path.max_dest_rd_atomic = 1
        path.retry_cnt = path.rnr_retry = _RETRIES
        path.min_rnr_timer = 12
        path.timeout = min(max(int(math.log2(liveness_timeout / (_RETRIES + 1) / _TIMEOUT_UNIT)), 14), 20)
        with verbs.attempting("connect the queue pair"):
            self._pair.to_rts(path)
            for slot in range(RECEIVE_SLOTS):
                self.receive(slot)

    def register(self, memory: Memory, access: int) -> MemoryRegion:
        """The registration ends with the rail at the latest."""
        region = self.domain.register_now(memory, access)
        self._regions = [region, *(other for other in self._regions if not other.closed)]
        return region

    def bind(self, index: int, region: MemoryRegion, address: int, nbytes: int) -> MemoryWindow:
        """Open memory to the peer. The completion has the id `FIRST_WINDOW + index`."""
        window = self.spare_windows.pop() if self.spare_windows else MemoryWindow(self.domain.pd)
        self._windows.add(window)
        self.posted += 1
        window.bind(self._pair, FIRST_WINDOW + index, region, address, nbytes)
        return window

    def invalidate(self, index: int, window: MemoryWindow) -> None:
        self.posted += 1
        window.invalidate(self._pair, FIRST_WINDOW + index)

    def destroy(self, window: MemoryWindow) -> None:
        self._windows.remove(window)
        window.close()

    def receive(self, slot: int) -> None:
        self.posted += 1
        self._pair.post_recv(self._receives[slot])

    def send(self, address: int, nbytes: int, immediate: int) -> None:
        """Send from a slot. A few bytes go within the request, which saves the adapter a read."""
        flags = verbs.INLINE if nbytes <= self.longest_inline else 0
        self._post(verbs.SEND_WITH_IMMEDIATE, address, nbytes, self.slots.local_key, immediate, flags)

    def write(
        self, source: MemoryRegion, offset: int, nbytes: int, address: int, key: int, immediate: int
    ) -> None:
        self._request.set_wr_rdma(key, address)
        self._post(verbs.WRITE_WITH_IMMEDIATE, source.address + offset, nbytes, source.local_key, immediate)

    def knock(self) -> None:
        """Write no bytes. That completes if the two adapters reach each other, and the peer sees nothing."""
        self._request.num_sge = 0
        try:
            with verbs.attempting(f"send on {self.port}"):
                self._post(verbs.WRITE, 0, 0, 0, 0)
        finally:
            self._request.num_sge = 1

    def poll(self) -> list[Any]:
        """All the completions that there are."""
        completions: list[Any] = self._completions.poll(_COMPLETIONS)[1]
        return completions

    def arm(self) -> None:
        """Have the next completion make `fd` readable."""
        if not self._armed:
            self._armed = True
            self._completions.req_notify()

    def take_event(self) -> None:
        """If there is one after all. Raises OSError if the adapter has gone."""
        self._armed = False
        with contextlib.suppress(BlockingIOError), verbs.attempting("hear from the adapter here"):
            self._channel.get_cq_event(self._completions)
            self._completions.ack_events(1)

    def close(self) -> None:
        """Once this returns, the adapter touches no memory on this rail's behalf."""
        self._undo.close()
        self._channel = self._completions = self._pair = self._request = None
        self._element, self._receives = None, []

    def _post(self, opcode: int, address: int, nbytes: int, key: int, immediate: int, flags: int = 0) -> None:
        element, request = self._element, self._request
        element.addr, element.length, element.lkey = address, nbytes, key
        request.opcode, request.imm_data, request.send_flags = opcode, immediate, verbs.SIGNALED | flags
        self.posted += 1
        self._pair.post_send(request)

    def _make_pair(self) -> tuple[Any, int]:
        """And how many bytes it sends inline."""
        pyverbs, queue = verbs.library(), self._completions

        def make(inline: int) -> tuple[Any, int]:
            room = pyverbs.QPCap(SEND_SLOTS + MOST_WINDOWS, RECEIVE_SLOTS, max_inline_data=inline)
            kind = pyverbs.QPInitAttr(qp_type=verbs.RELIABLE_CONNECTED, scq=queue, rcq=queue, cap=room)
            return pyverbs.QP(self.domain.pd, kind), inline

        for inline in _INLINE_SIZES[:-1]:
            with contextlib.suppress(pyverbs.PyverbsError):
                return make(inline)
        return make(_INLINE_SIZES[-1])

    def _register_pool(self) -> MemoryRegion:
        try:
            return self.register(Memory(self.pool.ctypes.data, self.pool.nbytes), verbs.LOCAL_WRITE)
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.EPERM) and lock_limit() < math.inf:
                raise OSError(error.errno, lock_advice(POOL_SIZE)) from None
            raise

    def _close_regions(self) -> None:
        for region in self._regions:
            region.close()

    def _close_windows(self) -> None:
        """The queue pair stops first, so that a peer that is still writing hears of a close and no fault."""
        pyverbs = verbs.library()
        if self._windows:
            with contextlib.suppress(pyverbs.PyverbsError):  # the adapter has gone
                self._pair.modify(pyverbs.QPAttr(qp_state=verbs.ERROR_STATE), verbs.STATE_ATTRIBUTE)
        for window in list(self._windows):
            self.destroy(window)


def explain(status: int) -> str:
    """Of a completion that failed."""
    name = verbs.STATUS_NAMES.get(status, f"status {status}")
    what = "its adapter does not answer" if status == verbs.RETRIES_EXCEEDED else "an RDMA transfer failed"
    return f"{what} ({name})"
