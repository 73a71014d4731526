"""Runs the library's work on an event loop: try first, spin briefly, then sleep on descriptors.

One reactor serves all contexts of a loop, so that waiting for one of them advances the others.
Work comes in slices. While a slice lasts the reactor is awake: it polls its sources itself, and
peers need not signal them. A callback queued at the start of the slice ends it, and either starts
the next one or arms the sources and leaves the loop to sleep.
"""

from asyncio import _get_running_loop
from weakref import WeakValueDictionary

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from posix.resource cimport getrusage, rusage


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef extern from "<sys/resource.h>":
    enum: RUSAGE_THREAD


cdef enum:
    SLICE_NS = 400_000
    SPIN_NS = 100_000
    # Past this the peer may be waiting for our core, so the rest of the spin offers it.
    SELFISH_SPIN_NS = 10_000
    # A busy stranger that is offered the core keeps it for milliseconds, whereas a sleeper gets it back
    # when woken. After an offer that cost this much, sleep instead for some multiple of the loss.
    COSTLY_YIELD_NS = 1_000_000
    YIELD_PAUSE_FACTOR = 20
    LONGEST_YIELD_PAUSE_NS = 100_000_000
    # Where ranks outnumber cores, most of a slice passes while the others run.
    CROWDED_SLICE_NS = 1_500_000
    CROWDED_YIELDS = 200
    # Under a quota, spin only for about the processor time that it takes to sleep and be woken. With
    # less, two ranks go on putting each other to sleep, which uses more.
    RATIONED_SPIN_DIVISOR = 2
    RATIONED_YIELDS = 20

cdef object reactors = WeakValueDictionary()


def reactor_for(loop):
    """The reactor of `loop`. It lives as long as a context uses it."""
    reactor = reactors.get(id(loop))
    if reactor is None:
        reactor = reactors[id(loop)] = Reactor(loop)
    return reactor


cdef long preemptions() noexcept:
    cdef rusage usage
    getrusage(RUSAGE_THREAD, &usage)
    return usage.ru_nivcsw


cdef class Job:
    """Something to run soon, from the reactor rather than from the code that noticed the need."""

    cdef int run(self) except -1:
        raise NotImplementedError

    cdef int schedule(self) except -1:
        cdef Reactor reactor = self.reactor
        if self.queued:
            return 0
        self.queued = True
        if reactor.last_job is None:
            reactor.first_job = self
        else:
            reactor.last_job.next_job = self
        reactor.last_job = self
        return reactor.wake()


@cython.no_gc  # its cycles are undone when it settles
cdef class Waitable:
    """Work that an algorithm can await, with no future or task. Done when `pending` reaches zero."""

    cdef int adopt(self, Waitable child) except -1:
        """Be done no sooner than `child`."""
        if child.pending:
            child.parent = self
            self.pending += 1
        return 0

    cdef int settle(self) except -1:
        cdef Waitable parent
        self.pending -= 1
        if self.pending:
            return 0
        if self.waiter is not None:
            self.waiter.schedule()
            self.waiter = None
        if self.parent is not None:
            parent, self.parent = self.parent, None
            parent.settle()
        return 0

    cdef int linger(self) except -1:
        """Called if tracked work outlasts its slice: only such work pays for timers."""
        return 0

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        if self.pending:
            return self
        raise StopIteration


cdef class Source:
    """Something that the reactor polls while awake, and that signals it otherwise."""

    cdef int poll(self) except -1:
        """Do a bounded amount of what can be done now. Returns whether anything was."""
        return False

    cdef bint expecting(self) noexcept:
        """Whether some call waits on this source, so that spinning on it may pay."""
        return False

    cdef int arm(self) except -1:
        """Arrange to be signalled. Returns false if there is work already."""
        return True

    cdef void disarm(self) noexcept:
        pass


@cython.final
cdef class Reactor:
    def __init__(self, loop):
        self.loop = loop
        self.slice_ns = -1
        self.spin_ns = SPIN_NS
        self.paces = {}
        self.sources = []
        self.unfinished = []
        self.thread = PyThread_get_thread_ident()

    def pace(self, member, *, bint shares_loop, bint crowded, bint rationed):
        """Suit the spin to a member's neighbours: it must not keep the awaited rank from running.

        They may need this loop, or this core (`crowded`), or this quota of processor time (`rationed`).
        """
        self.paces[member] = shares_loop, crowded, rationed
        self._combine_paces()

    def forget_pace(self, member):
        self.paces.pop(member, None)
        self._combine_paces()

    def _combine_paces(self):
        self.shares_loop, self.crowded, self.rationed = map(any, zip((False,) * 3, *self.paces.values()))

    def renew_slice(self):
        """Let a thread that has borrowed the loop work at once. The turn that is queued ends this slice too."""
        if self.awake:
            self.spun_in_vain = False
            self._begin_slice()

    cdef bint on_own_loop(self) except -1:
        # Asking asyncio costs a system call, so ask only when the thread is another than last time.
        if PyThread_get_thread_ident() != self.thread:
            if _get_running_loop() is not self.loop:
                return False
            self.thread = PyThread_get_thread_ident()
        return True

    cdef int wake(self) except -1:
        if not self.awake:
            self.loop.call_soon(self._turn)
            self._begin_slice()
        return 0

    cdef int attend(self, Source source) except -1:
        """Poll `source` from now until the reactor sleeps with nothing expected of it."""
        if not source.listed:
            source.listed = True
            source.disarm()
            self.sources.append(source)
        return self.wake()

    cdef int signal(self, Source source) except -1:
        """From a descriptor's callback: serve `source` without losing a turn of the loop."""
        cdef bint was_awake = self.awake
        self.awake = True
        self.attend(source)
        if not was_awake:
            self._turn()
        return 0

    cdef int track(self, Waitable work) except -1:
        if self.latest is not None:
            self.unfinished.append(self.latest)
        self.latest = work
        return self.wake()

    cdef int untrack(self, Waitable work) except -1:
        if self.latest is work:
            self.latest = None
        return 0

    cdef bint slice_is_over(self) noexcept:
        return now_ns() > self.slice_end

    cdef int drive(self, Waitable goal) except -1:
        """Work until `goal` is done, the slice is over, or a short spin has brought nothing.

        Returns whether there may be more to do at once.
        """
        cdef int64_t now = now_ns()
        cdef int64_t last_progress = now
        cdef bint progressed
        cdef bint round_owed = goal is None  # a turn of the loop makes progress, however short its slice
        if self.driving:
            return True
        self.wake()
        self.driving = True
        try:
            while round_owed or now <= self.slice_end:
                round_owed = False
                progressed = self._round()
                if self.woke_task or (goal is not None and not goal.pending):
                    return True
                now = now_ns()
                if progressed:
                    last_progress = now
                    self.spun_in_vain = False
                    self.yields = 0
                elif self.spun_in_vain or not self._expecting():
                    return False
                elif not self._spin_on(now, now - last_progress):
                    self.spun_in_vain = True
                    return False
            return True
        finally:
            self.driving = False

    cdef bint _spin_on(self, int64_t now, int64_t idle_ns) noexcept:
        """Whether to poll again rather than sleep. May first offer the core to others."""
        cdef int64_t lost
        cdef long before
        if self.shares_loop or not self.spin_ns:
            return False
        if self.crowded:
            # The time away is the other ranks' turn, so the offers are counted instead.
            self.yields += 1
            sched_yield()
            return self.yields < (RATIONED_YIELDS if self.rationed else CROWDED_YIELDS)
        if idle_ns >= (self.spin_ns // RATIONED_SPIN_DIVISOR if self.rationed else self.spin_ns):
            return False
        if idle_ns > SELFISH_SPIN_NS and now >= self.next_yield:
            before = preemptions()
            sched_yield()
            lost = now_ns() - now
            if lost > COSTLY_YIELD_NS and preemptions() > before:  # or else a hypervisor took the time
                self.next_yield = now + min(YIELD_PAUSE_FACTOR * lost, <int64_t>LONGEST_YIELD_PAUSE_NS)
        return now >= self.next_yield or idle_ns <= SELFISH_SPIN_NS

    cdef int _begin_slice(self) except -1:
        cdef int64_t length = self.slice_ns
        if length < 0:
            length = CROWDED_SLICE_NS if self.crowded else SLICE_NS
        self.awake = True
        self.woke_task = False
        self.slice_is_new = True
        self.slice_end = now_ns() + length
        for source in self.sources:
            (<Source>source).disarm()
        return 0

    cdef int _round(self) except -1:
        """Poll each source, then run the jobs that are due. Jobs that those queue wait a round.

        Bulk transfers that took turns would push each other's blocks out of the cache. So while the first
        has work, the others get only one poll a slice.
        """
        cdef bint progressed = False
        cdef Job job, last
        cdef Source source
        cdef bint heavy_served = False
        for source in self.sources:
            if source.heavy and heavy_served and not self.slice_is_new:
                continue
            if source.poll():
                progressed = True
                heavy_served |= source.heavy
        self.slice_is_new = False
        last = self.last_job
        while self.first_job is not None:
            job = self.first_job
            self.first_job, job.next_job = job.next_job, None
            if self.first_job is None:
                self.last_job = None
            job.queued = False
            job.run()
            progressed = True
            if job is last or self.slice_is_over():
                break
        return progressed

    cdef bint _expecting(self) noexcept:
        for source in self.sources:
            if (<Source>source).expecting():
                return True
        return False

    cdef int _sleep(self) except -1:
        """Arm all sources. Returns false if one of them has work after all."""
        cdef Source source
        for source in self.sources:
            if not source.arm():
                return False
        for source in self.sources:
            source.listed = source.expecting()
        self.sources = [source for source in self.sources if source.listed]
        self.awake = self.spun_in_vain = False
        self.yields = 0
        return True

    cpdef _turn(self):
        cdef bint asleep = False
        cdef Waitable work
        # A reactor that is never idle would otherwise keep closed sources, and their contexts, for ever.
        self.sources = [source for source in self.sources if not (<Source>source).closed]
        self._begin_slice()
        try:
            busy = self.drive(None)
            self.track(None)
            unfinished, self.unfinished = self.unfinished, []
            for work in unfinished:
                if work.pending:
                    work.linger()
            asleep = not busy and self.first_job is None and self._sleep()
        finally:
            self.woke_task = False
            if not asleep:
                self.loop.call_soon(self._turn)
