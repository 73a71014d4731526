"""One reliable-connected queue pair to one peer, with its completion queue and its slots."""

import contextlib
import errno
import math
import mmap
import secrets
from typing import Annotated, Any

import msgspec
import numpy as np

from aiocoll_transports.rdma import verbs
from aiocoll_transports.rdma.memory import Memory, MemoryRegion, lock_advice, lock_limit
from aiocoll_transports.rdma.ports import Port

# A slot takes 32 KiB of payload after the longest head.
SLOT_SIZE = 32 * 1024 + 4608
RECEIVE_SLOTS = 24
SEND_SLOTS = 12
POOL_SIZE = (RECEIVE_SLOTS + SEND_SLOTS) * SLOT_SIZE
SENT = RECEIVE_SLOTS
"""The id of every completion on the sending side. Those of receives are their slots' numbers."""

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


class Rail:
    """Raises OSError where the adapter refuses. Only a link's first rail has slots of any size."""

    def __init__(self, port: Port, *, first: bool) -> None:
        assert port.gid is not None
        pyverbs, depth = verbs.library(), RECEIVE_SLOTS + SEND_SLOTS
        slot_size = SLOT_SIZE if first else 16
        self.port = port
        self._armed = False
        self.posted = 0
        """How many work requests there have been, receives included."""
        self.pool = np.frombuffer(mmap.mmap(-1, depth * slot_size, mmap.MAP_PRIVATE), np.uint8)
        self._regions: set[MemoryRegion] = set()
        self._context = verbs.open_device(port.device)
        # pyverbs crashes unless its objects are closed once each, the last made first.
        with contextlib.ExitStack() as undo, verbs.attempting(f"make a queue pair on {port}"):

            def own(thing: Any) -> Any:
                undo.callback(verbs.release, thing)
                return thing

            # A domain of its own, so that keys given to this peer are of no use to another.
            self._domain = own(pyverbs.PD(self._context))
            self._channel, self.fd = verbs.open_channel(self._context)
            own(self._channel)
            self._completions = own(pyverbs.CQ(self._context, depth, None, self._channel))
            undo.callback(self._close_regions)
            self.slots = self._register_pool()
            room = pyverbs.QPCap(max_send_wr=SEND_SLOTS, max_recv_wr=RECEIVE_SLOTS)
            kind = pyverbs.QPInitAttr(
                qp_type=verbs.RELIABLE_CONNECTED, scq=self._completions, rcq=self._completions, cap=room
            )
            self._pair = own(pyverbs.QP(self._domain, kind))

            # Requests cost far more to make than to change. This one takes over its element, and frees it.
            self._element = pyverbs.SGE(0, 0, self.slots.local_key)
            self._request = own(pyverbs.SendWR(wr_id=SENT, num_sge=1, sg=[self._element]))
            self._request.sg_list = self._element
            self._receives = []
            for slot in range(RECEIVE_SLOTS):
                start = self.slots.address + slot * slot_size
                with contextlib.closing(pyverbs.SGE(start, slot_size, self.slots.local_key)) as element:
                    self._receives.append(own(pyverbs.RecvWR(slot, 1, [element])))

            facts, infiniband = self._context.query_port(port.number), port.link_layer == "InfiniBand"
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
        return MemoryRegion(self._domain, memory, access, self._regions)

    def receive(self, slot: int) -> None:
        self.posted += 1
        self._pair.post_recv(self._receives[slot])

    def send(self, address: int, nbytes: int, immediate: int) -> None:
        """Send from a slot."""
        self._post(verbs.SEND_WITH_IMMEDIATE, address, nbytes, self.slots.local_key, immediate)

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
        completions: list[Any] = self._completions.poll(RECEIVE_SLOTS + SEND_SLOTS)[1]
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
        self._context = self._channel = self._completions = self._domain = self._pair = self._request = None
        self._element, self._receives = None, []

    def _post(self, opcode: int, address: int, nbytes: int, key: int, immediate: int) -> None:
        element, request = self._element, self._request
        element.addr, element.length, element.lkey = address, nbytes, key
        request.opcode, request.imm_data = opcode, immediate
        self.posted += 1
        self._pair.post_send(request)

    def _register_pool(self) -> MemoryRegion:
        try:
            return self.register(Memory(self.pool.ctypes.data, self.pool.nbytes), verbs.LOCAL_WRITE)
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.EPERM) and lock_limit() < math.inf:
                raise OSError(error.errno, lock_advice(POOL_SIZE)) from None
            raise

    def _close_regions(self) -> None:
        for region in list(self._regions):
            region.close()


def explain(status: int) -> str:
    """Of a completion that failed."""
    name = verbs.STATUS_NAMES.get(status, f"status {status}")
    what = "its adapter does not answer" if status == verbs.RETRIES_EXCEEDED else "an RDMA transfer failed"
    return f"{what} ({name})"
