"""Small frames are copied through slots, and large ones written straight to where they belong.

The GRANT of a stretch tells where its target lies. The sender writes it a frame at a time, and the
receiver reduces each as it lands. While a thread registers their memory, the receiver holds back the
GRANT and the sender its frames. Whatever either side cannot register goes through the slots.

A write with a key that is void kills the queue pair. So a receive that is given up
revokes its targets by way of the socket, which needs no credit, and is held until the peer says that
it has stopped. A peer that does not answer is not writing either, and it looks for revocations just
before each write: after REVOKE_PATIENCE the memory is taken away without its word.
"""

import contextlib
import socket
from collections import deque, namedtuple

cimport cython
from libc.stdint cimport uint32_t, uintptr_t
from libc.string cimport memcpy, memset

from aiocoll_transports.engine.core cimport (
    CANCEL, CREDIT, DATA, GRANT, NOTE, OFFER, head_length, header_t, transfer_t,
)
from aiocoll_transports.protocol.wire.link cimport Loan, check_header
from aiocoll_transports.rdma.aims cimport Aim, extent_around, register_early
from aiocoll_transports.rdma.wire cimport CREDIT_ONLY, FRAME, MORE, PLACED, PUT, RELEASED, Wire

from aiocoll_transports.errors import TransportError
from aiocoll_transports.rdma import verbs
from aiocoll_transports.rdma.domain import STRETCH
from aiocoll_transports.rdma.memory import PLACE, Window
from aiocoll_transports.rdma.ports import pci_distance
from aiocoll_transports.rdma.targets import MOST_TARGETS, State, Targets

# A call that fails because a third rank has died must still end within 2 s.
REVOKE_PATIENCE = 1.5

# Of payload: copied into or out of a slot; written by this side; landed in a receive's buffer; or in a stage.
Counters = namedtuple("Counters", "work_requests bytes_copied bytes_written bytes_landed bytes_staged")


cdef enum:
    PIECE = 32 * 1024
    WRITE_SIZE = 1 << 20
    WRITES_PER_RAIL = 3
    # Kept free of data, so that a farewell can be written while the peer is not reading.
    URGENT_RESERVE = 2


cdef inline size_t payload_offset(const header_t* header) noexcept:
    return (head_length(header) + 15) // 16 * 16


@cython.final
cdef class RdmaLink(Wire):
    cdef readonly object targets
    cdef list aims
    cdef list revoked
    cdef object releases
    # GRANTs whose targets are being prepared, and those behind them.
    cdef object grants
    # The registration that the next frame waits for, and the last to be given a callback.
    cdef object awaited_source, watched
    cdef object puts
    cdef Py_ssize_t writes
    cdef bint room_wanted
    # The rest of a frame that did not fit the free slots. It lies in `kept`, or is borrowed.
    cdef const char* rest
    cdef size_t rest_length
    cdef bytes kept
    cdef object loan
    # The frame that is coming in.
    cdef size_t awaited
    cdef bytearray note
    cdef size_t bytes_copied, bytes_written, bytes_landed, bytes_staged

    def __init__(self, rails, side):
        Wire.__init__(self, rails, side)
        self.transport = "rdma"
        self.raw.frame_size, self.raw.placed_frame_size, self.raw.stretch = PIECE, WRITE_SIZE, STRETCH
        self.targets = Targets(rails, (<object>self).give_back)
        self.aims, self.revoked = [None] * MOST_TARGETS, [0] * MOST_TARGETS
        self.releases, self.grants, self.puts = deque(), deque(), deque()

    def counters(self):
        requests = sum([rail.posted for rail in self.rails])
        return Counters(requests, self.bytes_copied, self.bytes_written, self.bytes_landed, self.bytes_staged)

    def flushed(self):
        return self.closed or not (self.busy or self.rest_length or self.puts or self.grants)

    def close(self):
        if self.closed:
            return
        Wire.close(self)
        self.rest_length = 0
        self.give_back_rest(False)
        while self.puts:
            self.on_finished(self.puts.popleft()[-1], False)
        for aim in self.aims:
            if aim is not None:
                (<Aim>aim).drop_source()
        self.grants.clear()
        targets, self.targets = self.targets, None
        targets.clear()

    # Windows: see `memory`

    def nearest_rail(self, pci_address):
        distances = [pci_distance(rail.port, pci_address) for rail in self.rails]
        return distances.index(min(distances))

    def share(self, memory):
        if self.closed:
            raise ConnectionError("the RDMA link has ended")
        with contextlib.ExitStack() as undo:
            regions = []
            for rail in self.rails:
                regions.append(rail.register(memory, verbs.LOCAL_WRITE | verbs.REMOTE_WRITE))
                undo.callback(regions[-1].close)
            undo.pop_all()
        return Window(regions)

    def put(self, window, offset, bytes theirs not None, their_offset, nbytes, rail=0):
        """Write from `window` to the peer's whose handle is `theirs`, before any frame that follows.

        The future is done when the adapter has let go, with ConnectionError if the link ended first.
        """
        source = window.regions[rail]
        if source.closed and not self.closed:
            raise ValueError("the window has been closed")
        address, length, key = PLACE.unpack_from(theirs, rail * PLACE.size)
        room = min(source.nbytes - offset, length - their_offset)
        if min(offset, their_offset) < 0 or not 0 < nbytes <= room:
            raise ValueError(f"{nbytes} bytes from offset {offset} to {their_offset} do not fit the windows")
        done = self.reactor.loop.create_future()
        if self.closed:
            self.on_finished(done, False)
            return done
        step = self.rails[rail].longest_write
        for start in range(0, nbytes, step):
            request = source, offset + start, min(step, nbytes - start), address + their_offset + start, key
            self.puts.append((rail, request, done if start + step >= nbytes else None))
        self.attend()
        return done

    # Sending

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        cdef bint room = (
            not self.rest_length and not self.puts and self.can_signal(0 if urgent else URGENT_RESERVE)
        )
        if nbytes > 2 * PIECE and not urgent and self.writes >= WRITES_PER_RAIL * len(self.rails):
            room = False
        self.room_wanted |= not room
        return room

    cdef int can_send(self, const header_t* head, const transfer_t* send) except -1:
        cdef Aim aim = self.aim_of(head)
        if head.kind == OFFER and send.data != NULL and send.pieces == NULL and send.size > WRITE_SIZE:
            if len(self.rails) == 1 or send.size > STRETCH:  # or else there is no telling which rail it takes
                for rail in self.rails:
                    register_early(rail.domain, send)
        elif aim is not None and not aim.find_source(send, head.length):
            self.awaited_source = aim.source
            self.watch(aim.source)
            return False
        return Wire.can_send(self, head, send)

    cdef Aim aim_of(self, const header_t* head):
        cdef Aim aim = self.aims[head.strand % MOST_TARGETS] if head.kind == DATA and head.strand else None
        return aim if aim is not None and aim.place == head.strand else None

    cdef int watch(self, region) except -1:
        """Be polled once it has been registered."""
        if region is not self.watched:
            self.watched = region
            region.attempt.add_done_callback(self._on_registered)
        return 0

    def _on_registered(self, _attempt):
        """On the domain's thread."""
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.reactor.loop.call_soon_threadsafe(self._wake)

    def _wake(self):
        if not self.closed:
            self.signal()

    cdef int write(self, const header_t* head, const char* payload, object loan) except -1:
        cdef size_t offset = payload_offset(head), first = min(head.length, <size_t>PIECE)
        cdef char* slot
        cdef Aim aim = self.aim_of(head)
        self.attend()
        if head.kind == GRANT:
            target = self.targets.by_index[head.strand % MOST_TARGETS] if head.strand else None
            self.grants.append(((<const char*>head)[:sizeof(header_t)], target))
            self.write_grants()
            return False
        if aim is not None and self.place(aim, head, payload, loan):
            return True
        if head.kind == CANCEL:
            for aim in self.aims:
                if aim is not None and aim.message == head.message:
                    aim.drop_source()
        slot = self.next_slot()
        memcpy(slot, head, head_length(head))
        memcpy(slot + offset, payload, first)
        self.send_slot(FRAME, offset + first)
        if head.kind != NOTE:
            self.bytes_copied += head.length
        self.rest, self.rest_length = payload + first, head.length - first
        if self.write_rest():
            return False
        if loan is None:
            self.keep()
        self.loan = loan
        return loan is not None

    cdef int place(self, Aim aim, const header_t* head, const char* payload, object loan) except -1:
        """Write a frame's payload to its target. Returns whether that could be done."""
        cdef header_t credit
        cdef object source, address
        cdef tuple request, work
        address, aim.address = aim.address, aim.address + head.length
        aim.missing -= min(aim.missing, <size_t>head.length)
        self.read_side()  # which drops the source if the target has been revoked
        if (source := aim.source) is None:
            return False
        if head.credit:  # a write has no head to return it in
            memset(&credit, 0, sizeof(header_t))
            credit.kind, credit.credit = CREDIT, head.credit
            self.write_head(&credit, b"")
        request = source, <uintptr_t>payload - source.address, head.length, address, aim.key
        work = aim.domain, source, loan
        self.send_write(PLACED, aim.place % MOST_TARGETS, aim.rail, request, work)
        source.users += 1
        if not aim.missing:
            aim.drop_source()
        self.writes += 1
        self.bytes_written += head.length
        return True

    cdef int write_head(self, const header_t* head, bytes more) except -1:
        """Of a frame with neither envelope nor payload."""
        cdef char* slot = self.next_slot()
        memcpy(slot, head, sizeof(header_t))
        memcpy(slot + payload_offset(head), <char*>more, len(more))
        return self.send_slot(FRAME, payload_offset(head) + len(more))

    cdef int write_grants(self) except -1:
        """Those that are ready, in order. One whose target has come to nothing names no place."""
        cdef header_t header
        for _, target in list(self.grants):
            if target is not None:
                self.targets.prepare(target)
        while self.grants and not self.rest_length and self.can_signal(0):
            head, target = self.grants[0]
            if target is not None and target.is_being_prepared:
                return self.watch(target.region) if target.state is State.REGISTERING else 0
            memcpy(&header, <char*>head, sizeof(header_t))
            self.grants.popleft()
            if target is not None and target.is_wanted:
                target.is_granted = True
                self.write_head(&header, target.describe())
            else:
                header.strand = 0
                self.write_head(&header, b"")
        return 0

    cdef int write_rest(self) except -1:
        """Returns whether all of it has gone."""
        cdef size_t nbytes
        while self.rest_length and self.can_signal(0):
            nbytes = min(self.rest_length, <size_t>PIECE)
            memcpy(self.next_slot(), self.rest, nbytes)
            self.send_slot(MORE, nbytes)
            self.rest += nbytes
            self.rest_length -= nbytes
        return not self.rest_length

    cdef int keep(self) except -1:
        self.kept = self.rest[:self.rest_length]
        self.rest = self.kept
        return 0

    cdef int give_back_rest(self, bint sent) except -1:
        loan, self.loan = self.loan, None
        if loan is not None:
            self.give_back(loan, sent)
        return 0

    cdef int on_room(self, bint news) except -1:
        cdef uint32_t place
        while self.releases and self.can_signal(0):
            place = self.releases.popleft()
            memcpy(self.next_slot(), &place, sizeof(place))
            self.send_slot(RELEASED, sizeof(place))
        if self.rest_length and self.write_rest():
            self.kept = None
            self.give_back_rest(True)
        while self.puts and self.can_signal(0):
            rail, request, done = self.puts[0]
            self.send_write(PUT, 0, rail, request, done)
            self.puts.popleft()
            self.bytes_written += request[2]
        if self.grants:
            self.write_grants()
        if self.awaited_source is not None and self.awaited_source.attempt.done():
            self.awaited_source = None
            self.resume()
        if self.room_wanted and news:
            self.room_wanted = False
            self.resume()
        return 0

    cdef int on_finished(self, object work, bint sent) except -1:
        if type(work) is tuple:
            domain, source, loan = work
            domain.release(source)
            self.writes -= 1
            self.give_back(loan, sent)
        elif work is not None and not work.done():
            work.set_result(None) if sent else work.set_exception(ConnectionError("the RDMA link has ended"))
            self.reactor.woke_task = True
        return 0

    cdef int on_side_word(self, uint32_t place) except -1:
        """The peer revokes a target, whose GRANT may yet be on its way."""
        self.revoked[place % MOST_TARGETS] = place
        return self.heed_revocation(place % MOST_TARGETS)

    cdef int heed_revocation(self, int index) except -1:
        """Not before the GRANT is here: once released, the index may be granted and revoked anew."""
        cdef Aim aim = self.aims[index]
        if aim is not None and aim.place == self.revoked[index]:
            self.aims[index], self.revoked[index] = None, 0
            aim.drop_source()
            self.releases.append(aim.place)
        return 0

    # Targets

    cdef uint32_t expose(self, uint32_t message, char* memory, size_t nbytes, object loan) except? 0:
        extent = None
        if loan is not None:
            extent = extent_around(self.rails[0].domain, (<Loan>loan).transfer, <uintptr_t>memory, nbytes)
        target = self.targets.open(message, extent, <uintptr_t>memory, nbytes, loan)
        return 0 if target is None else target.place

    cdef int on_window(self, int index) except -1:
        self.targets.on_window(index)
        return 0

    def recall(self, loan):
        if self.closed:
            return
        if loan is self.loan:
            self.keep()
            self.give_back_rest(True)
        for target in self.targets.all():
            if target.loan is not loan or target.patience is not None:
                continue
            if not target.is_granted:
                self.targets.close(target)
            if not target.is_granted or target.region.stage is not None:  # the peer has no key to the buffer
                self.targets.return_loan(target)
                continue
            target.patience = self.reactor.loop.call_later(REVOKE_PATIENCE, self._take_away, target)
            if target.is_wanted:
                with contextlib.suppress(OSError):  # then the link is about to end
                    self.side.send(target.place.to_bytes(4, "little"), socket.MSG_NOSIGNAL)
        self.attend()

    def _take_away(self, target):
        self.drain()  # it may be this loop that was blocked
        if not self.closed:
            self.targets.void_key(target)
            self.drain()  # what has landed may be wanted by another receive
        if not self.closed:
            self.targets.lose(target)
            self.attend()

    cdef int fill(self, object target, size_t nbytes) except -1:
        """Count the bytes of a frame, however they came. Returns whether they were the last."""
        if nbytes > target.missing:
            raise TransportError("more than it was granted")
        target.address += nbytes
        target.missing -= nbytes
        return not target.missing

    # Receiving

    cdef int on_signal(self, int signal, int index, const char* slot, size_t nbytes) except -1:
        cdef uint32_t place
        if signal == FRAME and not self.awaited:
            self.on_frame(slot, nbytes)
        elif signal == MORE and self.awaited:
            self.on_piece(slot, nbytes)
        elif signal == PLACED and not self.awaited and index < MOST_TARGETS:
            self.on_placed(self.targets.by_index[index], nbytes)
        elif signal == RELEASED and nbytes == sizeof(place):
            memcpy(&place, slot, sizeof(place))
            if (target := self.targets.find(place)) is not None:
                self.targets.close(target)
        elif signal != PUT and signal != CREDIT_ONLY:
            raise TransportError("a signal out of turn")
        return 0

    cdef int on_frame(self, const char* slot, size_t nbytes) except -1:
        cdef header_t header
        cdef size_t offset
        memcpy(&header, slot, sizeof(header_t))
        check_header(&header)
        offset = payload_offset(&header)
        if nbytes < offset:
            raise TransportError("a frame shorter than its head")
        if header.kind == GRANT and header.strand:
            self.take_aim(header.strand, header.message, slot[offset:nbytes])
            nbytes = offset
        elif header.kind == DATA and header.strand:
            target = self.targets.find(header.strand)
            if target is not None and self.fill(target, header.length):
                self.targets.close(target)
        elif header.kind == CANCEL:
            for target in self.targets.all():
                if target.message == header.message:
                    self.targets.close(target)
        self.begin(&header, slot + sizeof(header_t))
        self.awaited = header.length
        self.note = bytearray() if header.kind == NOTE else None
        return 0 if self.closed else self.on_piece(slot + offset, nbytes - offset)

    cdef int on_piece(self, const char* piece, size_t nbytes) except -1:
        if nbytes != min(self.awaited, <size_t>PIECE):
            raise TransportError("a piece that does not fit its frame")
        self.awaited -= nbytes
        if self.note is None:
            self.bytes_copied += nbytes
            self.absorb(piece, nbytes)  # whole elements, so it may be reduced at once
        else:
            self.note += piece[:nbytes]
            if not self.awaited:
                self.absorb(self.note, len(self.note))
        return 0 if self.awaited else self.finish()

    cdef int take_aim(self, uint32_t place, uint32_t message, bytes where) except -1:
        cdef Aim aim = Aim.__new__(Aim)
        if len(where) != PLACE.size + 1 or where[-1] >= len(self.rails):
            raise TransportError("a grant that names no place")
        aim.place, aim.message, aim.rail = place, message, where[-1]
        aim.address, length, aim.key = PLACE.unpack_from(where)
        aim.domain, aim.missing = self.rails[aim.rail].domain, min(length, STRETCH)
        if (earlier := self.aims[place % MOST_TARGETS]) is not None:
            (<Aim>earlier).drop_source()
        self.aims[place % MOST_TARGETS] = aim
        return self.heed_revocation(place % MOST_TARGETS)

    cdef int on_placed(self, object target, size_t nbytes) except -1:
        cdef header_t header
        if target is None or target.lost or target.state is not State.OPEN:
            raise TransportError("a write that it had no grant for")
        cdef const char* payload = <const char*><uintptr_t>target.address
        memset(&header, 0, sizeof(header_t))
        header.kind, header.message, header.length = DATA, target.message, nbytes
        if target.region.stage is None:
            self.bytes_landed += nbytes
        else:
            self.bytes_staged += nbytes
        cdef bint is_full = self.fill(target, nbytes)
        self.hand_over(&header, NULL, payload)
        if is_full and not self.closed:
            self.targets.close(target)
        return 0
