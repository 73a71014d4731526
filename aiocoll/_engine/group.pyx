"""What an algorithm sees of a call, and the strands that step its coroutines."""

from collections.abc import Coroutine
from functools import partial
from traceback import clear_frames
from types import CoroutineType

cimport cython
from cpython.ref cimport Py_DECREF, PyObject
from libc.string cimport memmove

from aiocoll_transports.protocol.wire.frames cimport MAX_EAGER
from aiocoll_transports.protocol.matching.call cimport Receive
from aiocoll_transports.reactor cimport Reactor

from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.devices.memory import DeviceArray

cdef object DEVICE_ARRAY = DeviceArray


cdef extern from "Python.h":
    enum: PYGEN_RETURN
    int PyIter_Send(object iterator, object value, PyObject** result) except -1


cdef enum:
    LOCAL_STEP_BYTES = 256 * 1024
    # A strand's number is its path from the main strand, in digits of this base.
    STRAND_BASE = 16
    MOST_NESTING = 8


class Abandoned(BaseException):
    """Unwinds an algorithm whose call has failed; the call has the real error."""


cdef class Devices:
    """Does a group's work where a span is on a GPU. Other sends too go to it while any are `deferred`."""


cdef inline bint on_gpu(Span span) noexcept:
    return span is not None and type(span.owner) is DEVICE_ARRAY


@cython.final
@cython.freelist(8)
cdef class Group:
    """The ranks of one call, as its algorithm sees them.

    Each method posts its work at once and returns an awaitable. Messages between two ranks pair up
    in the order of posting, separately for each coroutine of a `pipeline` or `together`. Spans belong
    to the work until it is done. Of two operands, the one from the lower rank comes first.
    """

    def __init__(self):
        raise TypeError("a Group is given to an algorithm by its call; see aiocoll.algorithms.register")

    def __repr__(self):
        return f"<Group rank {self.rank} of {self.size}>"

    def scratch(self, Span like not None, count=None):
        """Uninitialised space for `count` elements (default: as many as `like`) of `like`'s type."""
        cdef Py_ssize_t elements = like.count if count is None else count
        if elements < 0:
            raise ValueError(f"count={count} is negative; scratch takes a number of elements")
        return self.devices.scratch(self, like, elements) if on_gpu(like) else self.pool.take(like, elements)

    def send(self, Py_ssize_t peer, Span src not None):
        """Send `src`. Done when it may be overwritten."""
        if on_gpu(src) or self.devices.deferred:
            return self.devices.send(self, peer, src)
        return self.post_send(peer, src)

    def recv(self, Py_ssize_t peer, Span dst not None, Span combine=None):
        """Receive into `dst`; with `combine`, set `dst` to the reduction of it and what comes."""
        if on_gpu(dst) or on_gpu(combine):
            check_operands(self, dst, dst, combine)
            return self.devices.recv(self, peer, dst, combine)
        return self.post_receive(peer, dst, combine, None)

    def exchange(self, Py_ssize_t to, Span src not None, Py_ssize_t frm, Span dst not None, Span combine=None):
        """`send` and `recv` at once. The spans may overlap: no byte is overwritten before it is sent."""
        if on_gpu(src) or on_gpu(dst) or on_gpu(combine) or self.devices.deferred:
            check_operands(self, dst, dst, combine)
            return self.devices.exchange(self, to, src, frm, dst, combine)
        cdef Waitable sent = self.post_send(to, src)
        if sent.pending and src.overlaps(dst):
            return self.post_receive(frm, dst, combine, sent)
        cdef Waitable received = self.post_receive(frm, dst, combine, None)
        received.adopt(sent)
        return received

    def local(self, Span dst not None, Span a not None, Span b=None):
        """Copy `a` to `dst`, or with `b` reduce the two. `dst` may be one of them."""
        check_operands(self, dst, a, b)
        if on_gpu(dst) or on_gpu(a) or on_gpu(b):
            check_live(self.call)
            return self.devices.local(self, dst, a, b)
        cdef LocalWork work = local_work(self, dst, a, b)
        work.begin()
        return self.checked(work.done)

    def pipeline(self, work, body, Py_ssize_t depth=2):
        """Await `body(item)` for each item of `work`, `depth` at a time.

        A Span stands for its segments of `chunk_size` bytes. Ranks that talk in `body` must give
        equally many items. Await the result at once: to do more meanwhile, use `together`.
        """
        if not 1 <= depth < STRAND_BASE:
            raise ValueError(f"depth={depth} is out of range; give 1 to {STRAND_BASE - 1}")
        cdef list items = (<Span>work).segments(self.chunk_size) if type(work) is Span else list(work)
        if len(items) == 1:
            return body(items[0])
        return self.start_strands(None, body, items, depth)

    def together(self, *coroutines):
        """Run coroutines side by side. Each talks to the one in the same position on other ranks."""
        try:
            if len(coroutines) >= STRAND_BASE:
                raise ValueError(
                    f"together takes at most {STRAND_BASE - 1} coroutines, not {len(coroutines)}; use pipeline"
                )
            return self.start_strands(list(coroutines), None, None, len(coroutines))
        except Exception:
            for coroutine in coroutines:
                discard(coroutine)
            raise

    def subset(self, ranks):
        """The same call among `ranks`, which include this one, numbered in the order given."""
        cdef Group subset = self.derive()
        ranks = list(ranks)
        if self.rank not in ranks:
            raise ValueError(f"a subset must include this rank, {self.rank}; it is {ranks}")
        if len(set(ranks)) < len(ranks):
            raise ValueError(f"a subset must name each rank once; it is {ranks}")
        subset.rank, subset.size = ranks.index(self.rank), len(ranks)
        subset.channels = [self.channel(rank) for rank in ranks]
        subset.hosts = tuple([self.hosts[rank] for rank in ranks])
        return subset

    @property
    def _devices(self):
        return self.devices

    def _reducing(self, Reducer reducer):
        """The same call with another reduction."""
        cdef Group group = self.derive()
        group.reducer = reducer
        return group

    def _breathe(self):
        """Awaited between the steps of long work in Python, to let the loop turn when that is due."""
        cdef LocalWork nothing = local_work(self, None, None, None)
        nothing.begin()
        return nothing.done

    def _wait_for(self, future):
        """Awaitable until an asyncio future is done, whatever its outcome."""
        cdef Waitable done = Waitable.__new__(Waitable)
        done.pending = 1
        future.add_done_callback(partial(settle, done))
        return done

    def _take(self, peer, Span dst, bytes signature, allocate):
        """Post the receive of a `recv`: from anyone if `peer` is None, into new memory if `dst` is.

        That comes from `allocate(signature, nbytes, may_claim)`, which gives None to claim the message.
        """
        cdef Receive receive = self.call.receive(None if peer is None else self.channel(peer), dst)
        receive.signature, receive.allocate = signature, allocate
        self.call.post(receive)
        return self.checked(receive)

    def _source_of(self, Receive receive not None):
        return self.call.roster.ranks[receive.arrival.channel]

    cdef Group copy(self):
        cdef Group group = Group.__new__(Group)
        group.rank, group.size, group.hosts, group.channels = self.rank, self.size, self.hosts, self.channels
        group.call, group.reducer, group.pool, group.chunk_size = self.call, self.reducer, self.pool, self.chunk_size
        group.devices = self.devices
        return group

    cdef Group derive(self):
        """Another group of the same call."""
        cdef Group group = self.copy()
        if self.forks is None:
            self.forks = {}
        group.forks = self.forks
        return group

    cdef Channel channel(self, Py_ssize_t peer):
        check_live(self.call)
        if not 0 <= peer < self.size:
            raise ValueError(f"the algorithm named rank {peer} in a group of {self.size}")
        return <Channel>self.channels[peer]

    cdef Waitable checked(self, Waitable work):
        if self.call.failed:
            raise Abandoned
        return work

    cdef Waitable post_send(self, Py_ssize_t peer, Span src):
        if src.nbytes > MAX_EAGER:  # a GPU may want it in parts
            self.call.serve = self.devices.serve
        return self.checked(self.call.send(self.channel(peer), src))

    cdef Waitable post_receive(self, Py_ssize_t peer, Span dst, Span combine, Waitable after):
        cdef Receive receive = self.call.receive(self.channel(peer), dst)
        cdef LocalWork work
        check_operands(self, dst, dst, combine)
        if after is None and (combine is None or self.reducer.kernel is not None):
            if combine is not None:
                receive.kernel, receive.operand = self.reducer.kernel, combine
                receive.incoming_first = peer < self.rank
            self.call.post(receive)
            return self.checked(receive)

        # `dst` is still being sent, or a user's function needs whole arrays: go by way of scratch.
        receive.span = self.pool.take(dst, dst.count)
        if combine is None or peer < self.rank:
            work = local_work(self, dst, receive.span, combine)
        else:
            work = local_work(self, dst, combine, receive.span)
        self.call.post(receive)
        if after is not None:
            receive.adopt(after)
        if receive.pending:
            receive.waiter = work
        else:
            work.begin()
        return self.checked(work.done)

    cdef Waitable start_strands(self, list coroutines, object body, list items, Py_ssize_t depth):
        cdef Waitable joined = Waitable.__new__(Waitable)
        cdef Strand strand
        cdef Py_ssize_t index
        cdef Py_ssize_t count = depth if items is None else min(depth, len(items))
        check_live(self.call)
        if self.call.strand >= STRAND_BASE ** (MOST_NESTING - 1):
            raise ValueError(f"pipeline and together nest at most {MOST_NESTING} deep")
        if self.forks is None:
            self.forks = {}
        earlier = self.forks.get(self.call.strand)
        if earlier is not None and (<Waitable>earlier).pending:
            # The new strands would have the numbers of the old ones, and take each other's messages.
            raise RuntimeError("await one pipeline or together before starting the next, or nest them")
        self.forks[self.call.strand] = joined
        joined.pending = count
        self.call.activities += count
        for index in range(count):
            strand = Strand.__new__(Strand)
            strand.reactor, strand.call, strand.joined = self.call.roster.reactor, self.call, joined
            strand.number = self.call.strand * STRAND_BASE + index + 1
            if items is None:
                strand.coroutine = coroutines[index]
            else:
                strand.body, strand.items = body, iter(items[index::depth])
            strand.run()
        return self.checked(joined)


def settle(Waitable work, future):
    work.settle()


cdef inline int check_live(Call call) except -1:
    if call.failed:
        raise Abandoned
    if not call.pending:
        raise RuntimeError("a Group cannot be used once its call has ended")
    return 0


cdef int check_operands(Group group, Span dst, Span a, Span b) except -1:
    if not dst.writable:
        raise ValueError("the algorithm would write to a read-only buffer")
    if a.nbytes != dst.nbytes or (b is not None and b.nbytes != dst.nbytes):
        raise ValueError(f"the algorithm would combine spans of unequal sizes: {dst!r}, {a!r}, {b!r}")
    if b is None:
        return 0
    if group.reducer is None:
        raise ValueError("the algorithm would reduce in a call that has no operation")
    check_operand(dst, a)
    return check_operand(dst, b)


cdef inline int check_operand(Span dst, Span operand) except -1:
    if operand.dtype is not dst.dtype and not same_type(operand.dtype, dst.dtype):
        raise TypeError(f"the algorithm would reduce spans of different types: {dst!r}, {operand!r}")
    if operand.data != dst.data and operand.overlaps(dst):
        raise ValueError("the algorithm would reduce into a span that partly overlaps an operand")
    return 0


cdef int discard(object awaitable) except -1:
    """Give up a coroutine, started or not."""
    if isinstance(awaitable, Coroutine):
        awaitable.close()
    return 0


cdef int check_steppable(object awaitable) except -1:
    if not isinstance(awaitable, Coroutine):
        raise TypeError(f"an algorithm runs async functions and its group's work, not {awaitable!r:.80}")
    return 0


cdef int unwind(Call call) except -1:
    """End now, not in their turn, the queued jobs of a failed call, which refer to its buffers.

    While a view of a tensor, bytearray or mmap lives, its owner cannot resize or close it.
    """
    cdef Reactor reactor = call.roster.reactor
    cdef Job earlier = None, job = reactor.first_job
    while job is not None and call.activities:
        if not (
            (type(job) is Strand and (<Strand>job).call is call)
            or (type(job) is LocalWork and (<LocalWork>job).call is call)
        ):
            earlier, job = job, job.next_job
            continue
        if earlier is None:
            reactor.first_job = job.next_job
        else:
            earlier.next_job = job.next_job
        if reactor.last_job is job:
            reactor.last_job = earlier
        job.next_job, job.queued = None, False
        job.run()
        earlier, job = None, reactor.first_job  # it may have changed the queue
    return 0


cdef int report(Call call, error) except -1:
    clear_frames(error.__traceback__)  # they hold views of the buffers
    if not call.failed:
        call.roster.failed_here(call, error)
    if isinstance(error, (KeyboardInterrupt, SystemExit)):
        raise error
    return 0


@cython.final
cdef class Strand(Job):
    """Steps one coroutine of a call, or one `body(item)` after another, as what they await is done."""

    cdef int run(self) except -1:
        cdef Call call = self.call
        cdef uint32_t outer = call.strand
        cdef bint finished = True
        call.strand = self.number
        try:
            finished = self.step()
        except BaseException as error:
            report(call, error)
        finally:
            call.strand = outer
            if finished:
                self.coroutine = self.body = self.items = None
                if self.joined is not None:
                    self.joined.settle()
                call.leave()
        return 0

    cdef int step(self) except -1:
        """Returns whether the strand has finished."""
        cdef PyObject* raw
        cdef int status
        while not self.call.failed:
            if self.coroutine is None:
                item = next(self.items, self)
                if item is self:
                    return True
                self.coroutine = self.body(item)
            if type(self.coroutine) is not CoroutineType and not isinstance(self.coroutine, Waitable):
                check_steppable(self.coroutine)
            status = PyIter_Send(self.coroutine, None, &raw)
            value = <object>raw
            Py_DECREF(value)
            if status != PYGEN_RETURN:
                if not isinstance(value, Waitable) or (<Waitable>value).waiter is not None:
                    raise TypeError(f"an algorithm may await only its group's work, once each, not {value!r}")
                (<Waitable>value).waiter = self
                return False
            self.coroutine, self.result = None, value
            if self.items is None:
                return True
            if self.reactor.slice_is_over():
                self.schedule()
                return False
        discard(self.coroutine)
        return True


cdef LocalWork local_work(Group group, Span dst, Span a, Span b):
    cdef LocalWork work = LocalWork.__new__(LocalWork)
    check_live(group.call)
    work.reactor, work.call, work.reducer = group.call.roster.reactor, group.call, group.reducer
    work.dst, work.a, work.b = dst, a, b
    if dst is not None and not (b is None and a.data == dst.data):
        work.remaining = dst.count
    work.done = Waitable.__new__(Waitable)
    work.done.pending = 1
    group.call.activities += 1
    return work


@cython.final
cdef class LocalWork(Job):
    """A copy or reduction, done in steps that leave the loop its turns."""

    cdef Call call
    cdef Reducer reducer
    cdef Span dst, a, b
    cdef Py_ssize_t remaining
    cdef Waitable done

    cdef int begin(self) except -1:
        return self.schedule() if self.reactor.slice_is_over() else self.run()

    cdef int run(self) except -1:
        try:
            while self.remaining and not self.call.failed:
                self.step()
                if self.remaining and self.reactor.slice_is_over():
                    return self.schedule()
        except BaseException as error:
            report(self.call, error)
        return self.finish()

    cdef int step(self) except -1:
        cdef Py_ssize_t count = min(self.remaining, max(1, LOCAL_STEP_BYTES // max(1, self.dst.itemsize)))
        # A copy to higher addresses runs backwards, so that overlapping spans come out right.
        cdef bint backwards = self.b is None and self.a.data < self.dst.data and self.a.overlaps(self.dst)
        cdef Py_ssize_t start = self.remaining - count if backwards else self.dst.count - self.remaining
        cdef Py_ssize_t offset = start * self.dst.itemsize
        if self.b is None:
            memmove(self.dst.data + offset, self.a.data + offset, count * self.dst.itemsize)
        else:
            self.reducer.apply(
                self.dst.part(start, start + count),
                self.a.part(start, start + count),
                self.b.part(start, start + count),
            )
        self.remaining -= count
        return 0

    cdef int finish(self) except -1:
        self.dst = self.a = self.b = None
        self.done.settle()
        return self.call.leave()
