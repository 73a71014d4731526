"""What an algorithm sees of a call, and the strands that step its coroutines."""

from collections.abc import Coroutine
from functools import partial
from traceback import clear_frames
from types import CoroutineType

cimport cython
from cpython.ref cimport Py_DECREF, PyObject
from libc.string cimport memset

from aiocoll_transports.devices.kernels cimport Kernel, Quantiser
from aiocoll_transports.engine.core cimport *
from aiocoll_transports.engine.reactor cimport Reactor
from aiocoll_transports.protocol.matching.call cimport Claim, Step

from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.devices.memory import DeviceArray

cdef object DEVICE_ARRAY = DeviceArray


cdef extern from "Python.h":
    enum: PYGEN_RETURN
    int PyIter_Send(object iterator, object value, PyObject** result) except -1


cdef enum:
    LOCAL_STEP_BYTES = 256 * 1024
    MOST_AT_ONCE = 15
    MOST_NESTING = 8


class Abandoned(BaseException):
    """Unwinds an algorithm whose call has failed; the call has the real error."""


cdef Waitable DONE = Waitable.__new__(Waitable)


@cython.final
cdef class Several(Waitable):
    """Awaiting it awaits each of its parts."""

    cdef list parts

    def __next__(self):
        while self.parts:
            if (<Waitable>self.parts[-1]).pending:
                return self.parts[-1]
            self.parts.pop()
        raise StopIteration


cdef class Devices:
    """Does a group's work where a span is on a GPU. Other sends too go to it while any are `deferred`."""


cdef inline bint on_gpu(Span span) noexcept:
    return span is not None and type(span.owner) is DEVICE_ARRAY


@cython.final
@cython.freelist(8)
cdef class Group:
    """The ranks of one call, as its algorithm sees them.

    A method that moves data starts its work at once and returns an awaitable. Leave its spans alone until
    that is done. Messages between two ranks pair up in the order in which they were started, separately for
    each coroutine of a `pipeline` or `together`. In a reduction, the operand from the lower rank comes first.

    Attributes:
        rank: This rank's number in the group.
        size: How many ranks the group has.
        chunk_size: The size in bytes of the segments into which `pipeline` cuts a span.
        hosts: A tuple with the number of each rank's host. Equal numbers mean the same host.
    """

    def __init__(self):
        raise TypeError("a Group is given to an algorithm by its call; see aiocoll.algorithms.register")

    def __repr__(self):
        return f"<Group rank {self.rank} of {self.size}>"

    def scratch(self, Span like not None, count=None):
        """Return an uninitialised span of the type of `like`, with `count` elements or as many as `like`."""
        cdef Py_ssize_t elements = like.count if count is None else count
        if elements < 0:
            raise ValueError(f"count={count} is negative; scratch takes a number of elements")
        if self.recording is not None:
            return self.recording.scratch(like, elements)
        return self.devices.scratch(self, like, elements) if on_gpu(like) else self.pool.take(like, elements)

    def send(self, Py_ssize_t peer, Span src not None):
        """Send the span `src` to rank `peer`. It is done when `src` may be overwritten."""
        if on_gpu(src) or defers_sends(self):
            return self.devices.send(self, peer, src)
        return self.post_send(peer, src)

    def multicast(self, peers, Span src not None):
        """`send` to each of `peers`. For all those on this host, `src` is copied only once."""
        cdef step_t step = new_step(STEP_SEND)
        cdef Several sends = Several.__new__(Several)
        peers = list(peers)
        cdef list channels = [self.channel(peer) for peer in peers]
        if len(peers) < 2 or on_gpu(src) or defers_sends(self):
            sends.parts = [self.send(peer, src) for peer in peers]
            return sends
        step.src, step.src_size, sends.parts = src.data, src.nbytes, []
        step.is_multicast = step.begins_multicast = True
        for channel in channels:
            step.to = (<Channel>channel).raw()
            sends.parts.append(self.post(&step, src, None, None))
            step.begins_multicast = False
        return sends

    def recv(self, Py_ssize_t peer, Span dst not None, Span combine=None):
        """Receive from rank `peer` into the span `dst`.

        With the span `combine`, `dst` gets the reduction of `combine` and what arrives.
        """
        cdef step_t step = new_step(STEP_RECEIVE)
        check_operands(self, dst, dst, combine)
        if on_gpu(dst) or on_gpu(combine):
            return self.devices.recv(self, peer, dst, combine)
        return self.post_receive(&step, None, peer, dst, combine)

    def exchange(
        self, Py_ssize_t to, Span src not None, Py_ssize_t frm, Span dst not None, Span combine=None
    ):
        """Send `src` to rank `to` while receiving from rank `frm` into `dst`, as `send` and `recv` do.

        The spans may overlap: no byte is overwritten before it has been sent.
        """
        cdef step_t step = new_step(STEP_EXCHANGE)
        check_operands(self, dst, dst, combine)
        if on_gpu(src) or on_gpu(dst) or on_gpu(combine) or defers_sends(self):
            return self.devices.exchange(self, to, src, frm, dst, combine)
        step.to, step.src, step.src_size = self.channel(to).raw(), src.data, src.nbytes
        return self.post_receive(&step, src, frm, dst, combine)

    def local(self, Span dst not None, Span a not None, Span b=None):
        """Copy `a` to `dst`, or with `b`, write the reduction of the two there. `dst` may be either."""
        cdef step_t step = new_step(STEP_COPY)
        check_operands(self, dst, a, b)
        self.check_live()
        if on_gpu(dst) or on_gpu(a) or on_gpu(b):
            return self.devices.local(self, dst, a, b)
        if b is not None and self.reducer.kernel is None:
            return self.checked(apply_function(self, dst, a, b, None))
        step.dst, step.dst_size, step.src, step.src_size = dst.data, dst.nbytes, a.data, a.nbytes
        if b is not None:
            step.kind, step.operand, step.kernel = STEP_REDUCE, b.data, self.reducer.kernel.function
            step.src_itemsize = step.dst_itemsize = self.reducer.kernel.itemsize
        return self.post(&step, dst, a, b)

    def pipeline(self, work, body, Py_ssize_t depth=2, *, bint adaptive=False):
        """Await `body(item)` for each item of `work`, `depth` at a time.

        If `adaptive`, as many more run as it takes to fill a long link with a chunk for each.
        A Span stands for its segments of `chunk_size` bytes. Ranks that talk in `body` must give
        equally many items. Await the result at once: to do more meanwhile, use `together`.
        """
        if not 1 <= depth <= MOST_AT_ONCE:
            raise ValueError(f"depth={depth} is out of range; give 1 to {MOST_AT_ONCE}")
        cdef list items = (<Span>work).segments(self.chunk_size) if type(work) is Span else list(work)
        if len(items) == 1:
            return body(items[0])
        return self.fork(items, body, depth, self.chunk_size if adaptive and spans_hosts(self) else 0)

    def _pipeline_large(self, list items, body, size_t item_scratch):
        """An adaptive `pipeline`, never recorded, whose items may each take this much scratch."""
        if len(items) == 1:
            return body(items[0])
        cdef size_t in_flight = self.call.owner.raw.router.in_flight if spans_hosts(self) else 0
        return self.fork(items, body, adapted_depth(2, in_flight, self.chunk_size, item_scratch), 0)

    def together(self, *coroutines):
        """Run coroutines side by side. Each talks to the one in the same position on other ranks."""
        try:
            if len(coroutines) > MOST_AT_ONCE:
                raise ValueError(
                    f"together takes at most {MOST_AT_ONCE} coroutines, not {len(coroutines)}; use pipeline"
                )
            return self.fork(list(coroutines), None, len(coroutines), 0)
        except Exception:
            for coroutine in coroutines:
                discard(coroutine)
            raise

    def subset(self, ranks):
        """Return a group of `ranks` for the same call, numbered in that order. It must include this rank."""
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

    def _convert(self, Span dst not None, Span src not None, Kernel kernel not None, double divisor=1):
        """Scale or cast the elements of `src` into `dst`, in host memory."""
        cdef step_t step = new_step(STEP_CONVERT)
        self.check_live()
        if not dst.writable or dst.count != src.count:
            raise ValueError(f"{src!r} cannot be converted into {dst!r}")
        step.dst, step.dst_size, step.dst_itemsize = dst.data, dst.nbytes, dst.itemsize
        step.src, step.src_size, step.src_itemsize = src.data, src.nbytes, src.itemsize
        step.kernel, step.divisor = kernel.function, divisor
        return self.post(&step, dst, src, None)

    def _encode(self, Quantiser quantiser not None, Span blocks not None, Span values not None):
        """Compress float32 `values` into `blocks`. This and the next two run in one go: keep them short."""
        check_coding(quantiser, blocks, values, None)
        return post_coding(self, quantiser.encode, values.count, blocks, values, None)

    def _decode(self, Quantiser quantiser not None, Span dst not None, Span blocks not None, Span plus=None):
        """Set `dst` to the values of `blocks`, or to their sum with `plus`, which may be `dst`."""
        check_coding(quantiser, blocks, dst, plus)
        kernel = quantiser.decode if plus is None else quantiser.add
        return post_coding(self, kernel, dst.count, dst, blocks, plus)

    def _rounding_error(
        self, Quantiser quantiser not None, Span dst not None, Span blocks not None, Span values not None
    ):
        """Set `dst` to what `blocks` lack of `values`, or to 0 where that is not finite."""
        check_coding(quantiser, blocks, dst, values)
        return post_coding(self, quantiser.error, dst.count, dst, blocks, values)

    cpdef _breathe(self):
        """Awaited between the steps of long work in Python, to let the loop turn when that is due."""
        self.check_live()
        return apply_function(self, None, None, None, None) if self.call.reactor.slice_is_over() else DONE

    def _wait_for(self, future):
        """Awaitable until an asyncio future is done, whatever its outcome."""
        cdef Waitable done = Waitable.__new__(Waitable)
        done.pending = 1
        future.add_done_callback(partial(settle, done))
        return done

    def _take(self, peer, Span dst not None):
        """Post the receive of a `recv`: from anyone if `peer` is None."""
        cdef step_t step = new_step(STEP_RECEIVE)
        self.check_live()
        step.source, step.dst = NULL if peer is None else self.channel(peer).raw(), dst.data
        step.dst_size = dst.nbytes
        if self.call is not None:
            self.call.receipt_memory = dst
        return self.post(&step, dst, None, None)

    def _claim(self, peer):
        """Post a receive that has no memory until its message is known."""
        cdef step_t step = new_step(STEP_CLAIM)
        self.check_live()
        step.source = NULL if peer is None else self.channel(peer).raw()
        return self.checked(self.call.post(Claim.__new__(Claim), &step))

    def _sender(self, Claim claim=None):
        """The rank whose message this `recv` has taken or claimed."""
        return self.call.owner.rank_table()[self.call.source() if claim is None else claim.channel]

    def _keep_message(self):
        self.call.keep_message()

    def _refuse(self, Claim claim not None, error):
        """Fail the call with `error`, and with it the send of the message, which is dropped."""
        claim.reject()
        self.call.owner.cannot_take(self.call, claim.channel, claim.number, error)

    cdef Group copy(self):
        cdef Group group = Group.__new__(Group)
        group.rank, group.size, group.hosts, group.channels = self.rank, self.size, self.hosts, self.channels
        group.call, group.reducer = self.call, self.reducer
        group.pool, group.chunk_size = self.pool, self.chunk_size
        group.devices, group.recording, group.is_collective = self.devices, self.recording, self.is_collective
        return group

    cdef Group derive(self):
        """Another group of the same call."""
        cdef Group group = self.copy()
        if self.forks is None:
            self.forks = {}
        group.forks = self.forks
        return group

    cdef int check_live(self) except -1:
        if self.call is not None and self.call.failed:
            raise Abandoned
        if self.call is not None and not self.call.activities:
            raise RuntimeError("a Group cannot be used once its call has ended")
        return 0

    cdef Channel channel(self, Py_ssize_t peer):
        self.check_live()
        if not 0 <= peer < self.size:
            raise ValueError(f"the algorithm named rank {peer} in a group of {self.size}")
        return <Channel>self.channels[peer]

    cdef Waitable checked(self, Waitable work):
        if self.call.failed:
            raise Abandoned
        return work

    cdef Waitable post(self, step_t* step, Span first, Span second, Span third):
        if self.recording is not None:
            return self.recording.post(step, (first, second, third))
        cdef Step work = self.call.post(Step.__new__(Step), step)
        if work.pending:
            work.first, work.second, work.third = first, second, third
        return work

    cdef object run_stage(self, Sized stage, Span src, Span dst):
        """Run what `Executor.prepare_stage` returned, on the whole group and in host memory."""
        cdef operands_t operands
        self.check_live()
        if stage.schedule is None:
            return stage.plan.body(self, src, dst, *stage.args)
        operands.parameters[0], operands.parameters[1], operands.scale = src.data, dst.data, stage.scale
        cdef Step work = self.call.post_schedule(Step.__new__(Step), &stage.schedule.raw, &operands)
        if work.pending:
            work.first, work.second, work.third = src, dst, stage
        return work

    cdef Waitable post_send(self, Py_ssize_t peer, Span src):
        cdef step_t step = new_step(STEP_SEND)
        step.to, step.src, step.src_size = self.channel(peer).raw(), src.data, src.nbytes
        return self.post(&step, src, None, None)

    cdef Waitable post_receive(self, step_t* step, Span src, Py_ssize_t peer, Span dst, Span combine):
        """`step` may have a send of `src` in it already."""
        cdef bint by_function = combine is not None and self.reducer.kernel is None
        # A function needs whole arrays.
        cdef Span landing = self.pool.take(dst, dst.count) if by_function else dst
        step.source, step.dst, step.dst_size = self.channel(peer).raw(), landing.data, landing.nbytes
        step.incoming_first = peer < self.rank
        if combine is not None and not by_function:
            step.kernel, step.operand = self.reducer.kernel.function, combine.data
            step.dst_itemsize = self.reducer.kernel.itemsize
        cdef Waitable received = self.post(step, src, landing, combine)
        if not by_function:
            return received
        operands = (landing, combine) if step.incoming_first else (combine, landing)
        return self.checked(apply_function(self, dst, operands[0], operands[1], received))

    cdef Waitable fork(self, list items, object body, Py_ssize_t depth, size_t chunk_size):
        """Each item is an argument for `body`, or with no `body` a coroutine. See `instruction_t`."""
        if self.recording is not None:
            return self.recording.fork(items, body, depth, chunk_size)
        if chunk_size:  # nobody knows an item's scratch here, but it is at most two chunks a rank
            in_flight = self.call.owner.raw.router.in_flight
            depth = adapted_depth(depth, in_flight, chunk_size, 2 * chunk_size * self.size)
        cdef Waitable joined = Waitable.__new__(Waitable)
        cdef Strand strand
        cdef Py_ssize_t index, count = min(depth, len(items))
        self.check_live()
        if nesting_of(self.call.strand) >= MOST_NESTING:
            raise ValueError(f"pipeline and together nest at most {MOST_NESTING} deep")
        if self.forks is None:
            self.forks = {}
        earlier = self.forks.get(self.call.strand)
        if earlier is not None and (<Waitable>earlier).pending:
            # The new strands would have the numbers of the old ones, and take each other's messages.
            raise RuntimeError("await one pipeline or together before starting the next, or nest them")
        self.forks[self.call.strand] = joined
        joined.pending = count
        for index in range(count):
            strand = Strand.__new__(Strand)
            strand.reactor, strand.call = self.call.reactor, self.call
            strand.joined, strand.parent = joined, self.call.strand
            strand.body, strand.items, strand.next_item, strand.stride = body, items, index, depth
            self.call.enter()
            strand.run()
        return self.checked(joined)


cdef inline bint defers_sends(Group group) noexcept:
    return group.devices.deferred and group.recording is None


cdef inline step_t new_step(step_kind kind) noexcept:
    cdef step_t step
    memset(&step, 0, sizeof(step))
    step.kind = kind
    return step


cdef bint spans_hosts(Group group) except -1:
    return group.hosts.count(group.hosts[0]) < group.size


cdef int check_coding(Quantiser quantiser, Span blocks, Span values, Span operand) except -1:
    if values.itemsize != sizeof(float) or blocks.nbytes != quantiser.encoded_bytes(values.count):
        raise ValueError(f"{blocks!r} is not the {quantiser.name} form of {values!r}")
    if operand is not None and operand.nbytes != values.nbytes:
        raise ValueError(f"the algorithm would combine spans of unequal sizes: {values!r}, {operand!r}")
    return 0


cdef Waitable post_coding(Group group, kernel_t kernel, size_t count, Span dst, Span src, Span operand):
    cdef step_t step = new_step(STEP_CODE)
    group.check_live()
    step.dst, step.dst_size, step.src, step.src_size = dst.data, dst.nbytes, src.data, src.nbytes
    step.kernel, step.count, step.operand = kernel, count, NULL if operand is None else operand.data
    return group.post(&step, dst, src, operand)


cdef Waitable spawn(Call call, coroutine, uint64_t number):
    """Start `coroutine` as a further strand."""
    cdef Strand strand = Strand.__new__(Strand)
    cdef Waitable joined = Waitable.__new__(Waitable)
    joined.pending = 1
    strand.reactor, strand.call, strand.joined = call.reactor, call, joined
    strand.number, strand.coroutine = number, coroutine
    call.enter()
    strand.run()
    return joined


def settle(Waitable work, future):
    work.settle()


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
    cdef Job job = call.reactor.first_job
    while job is not None and call.activities:
        if (
            (type(job) is Strand and (<Strand>job).call is call)
            or (type(job) is FunctionReduction and (<FunctionReduction>job).call is call)
        ):
            job.unschedule()
            job.run()
            job = call.reactor.first_job  # it may have changed the queue
        else:
            job = job.next_job
    return 0


cdef int report(Call call, error) except -1:
    clear_frames(error.__traceback__)  # they hold views of the buffers
    if not call.failed:
        call.owner.failed_here(call, error)
    if isinstance(error, (KeyboardInterrupt, SystemExit)):
        raise error
    return 0


@cython.final
cdef class Strand(Job):
    """Steps one coroutine of a call, or one `body(item)` after another, as what they await is done."""

    cdef int run(self) except -1:
        cdef Call call = self.call
        cdef uint64_t outer = call.strand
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
                self.call.strand = self.number = strand_of_item(self.parent, self.next_item)
                item = self.items[self.next_item]
                self.next_item += self.stride
                self.coroutine = item if self.body is None else self.body(item)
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
            if self.items is None or self.next_item >= len(self.items):
                return True
            if self.reactor.slice_is_over():
                self.schedule()
                return False
        discard(self.coroutine)
        if self.items is not None and self.body is None and self.next_item < len(self.items):
            discard(self.items[self.next_item])
        return True


cdef Waitable apply_function(Group group, Span dst, Span a, Span b, Waitable after):
    cdef FunctionReduction work = FunctionReduction.__new__(FunctionReduction)
    cdef Waitable done = Waitable.__new__(Waitable)
    work.reactor, work.call, work.reducer, work.done = group.call.reactor, group.call, group.reducer, done
    work.dst, work.a, work.b, done.pending = dst, a, b, 1
    group.call.enter()
    if after is not None and after.pending:
        after.waiter = work
    elif work.reactor.slice_is_over():
        work.schedule()
    else:
        work.run()
    return done


@cython.final
cdef class FunctionReduction(Job):
    """A reduction by a user's function, done in steps that leave the loop its turns.

    With no spans, just a turn.
    """

    cdef Call call
    cdef Reducer reducer
    cdef Span dst, a, b
    cdef Py_ssize_t start
    cdef Waitable done

    cdef int run(self) except -1:
        cdef Py_ssize_t count = 0 if self.dst is None else self.dst.count, stop
        try:
            while self.start < count and not self.call.failed:
                stop = min(count, self.start + max(1, LOCAL_STEP_BYTES // max(1, self.dst.itemsize)))
                self.reducer.apply(
                    self.dst.part(self.start, stop),
                    self.a.part(self.start, stop),
                    self.b.part(self.start, stop),
                )
                self.start = stop
                if stop < count and self.reactor.slice_is_over():
                    return self.schedule()
        except BaseException as error:
            report(self.call, error)
        self.dst = self.a = self.b = None
        self.done.settle()
        return self.call.leave()
