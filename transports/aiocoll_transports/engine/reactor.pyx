"""Runs the engine on an event loop: try first, spin briefly, then sleep on descriptors.

One reactor serves all contexts of a loop, so that waiting for one of them advances the others. Work
comes in slices. While a slice lasts the reactor is awake: it drives the engine itself, and peers need not
signal. A callback queued at the start of the slice ends it, and either starts the next one or arms the
links and leaves the loop to sleep.

Between the engine's rounds, outside its lock, the reactor does Python's part: it hands out the engine's
events, resumes coroutines, and polls the GPUs.
"""

import logging
import os
from asyncio import _get_running_loop
from weakref import WeakValueDictionary

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from aiocoll_transports.engine.core cimport *

from aiocoll_transports.errors import ClosedError
from aiocoll_transports.fork import call_in_children


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef enum:
    SLICE_NS = 400_000
    # Where ranks outnumber cores, most of a slice passes while the others run.
    CROWDED_SLICE_NS = 1_500_000
    # A spin that outlasts the usual one lets the loop turn this often.
    LONG_SPIN_SLICE_NS = 20_000
    # Once in a slice, a task may overrun it by this much. A call that ends then saves the loop a turn.
    OVERTIME_NS = 15_000
    # Timers cost many small calls' time, and while the reactor is busy most calls end before they need any.
    TIMERS_EVERY_NS = 5_000_000
    BORROWER_NS = 2_000_000
    EVENTS_PER_CLOCK_READING = 16

RESERVE_BYTES = RESERVE_PIECES * RESERVE_PIECE_BYTES

log = logging.getLogger("aiocoll")

cdef object reactors = WeakValueDictionary()
cdef reserve_t reserve


def reactor_for(loop):
    """The reactor of `loop`. It lives as long as a context uses it."""
    reactor = reactors.get(id(loop))
    if reactor is None or reactor.forked:
        reactor = reactors[id(loop)] = Reactor(loop)
    return reactor


def balance_reserve():
    """Top up the process's reserve of address space, or give it up."""
    reserve_balance(&reserve)


def reserve_held_bytes():
    return reserve_held(&reserve)


@cython.no_gc
cdef class EventOwner:
    """The owner of events. `events.h` says which kind goes to whom."""

    cdef int on_event(self, event_t* event) except -1:
        raise NotImplementedError


cdef class Job:
    """Python to run soon, from the reactor rather than from the code that noticed the need."""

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

    cdef bint unschedule(self) noexcept:
        """Returns whether it was due."""
        cdef Reactor reactor = self.reactor
        cdef Job earlier = None, job = reactor.first_job
        if not self.queued:
            return False
        while job is not self:
            earlier, job = job, job.next_job
        if earlier is None:
            reactor.first_job = self.next_job
        else:
            earlier.next_job = self.next_job
        if reactor.last_job is self:
            reactor.last_job = earlier
        self.next_job, self.queued = None, False
        return True


@cython.no_gc  # its cycles are undone when it settles
cdef class Waitable(EventOwner):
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
        """Called for a call that outlasts its slice: only such a call pays for timers."""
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
    """Something of Python's that the reactor polls while awake, and that signals it otherwise."""

    cdef int poll(self) except -1:
        """Do a bounded amount of what can be done now. Returns whether anything was."""
        return False

    cdef bint expecting(self) noexcept:
        """Whether some call waits on this source, so that spinning on it may pay."""
        return False

    cdef int arm(self) except -1:
        """Arrange to be signalled. Returns false if there is work already."""
        return True


@cython.final
cdef class Reactor:
    def __cinit__(self):
        engine_init(&self.engine, &reserve)

    def __init__(self, loop):
        self.loop = loop
        self.slice_ns = -1
        self.paces = {}
        self.residents = set()  # the engine has pointers into these
        self.wishes_for_thread = set()
        self.sources = []
        self.thread = PyThread_get_thread_ident()
        call_in_children(self._disown)
        reserve_balance(&reserve)

    def __del__(self):
        # Before the collector frees anything that the thread may be using.
        engine_stop_thread(&self.engine)

    def __dealloc__(self):
        if not self.forked:
            engine_destroy(&self.engine)

    def _disown(self):
        self.forked, self.engine.thread.exists = True, False
        engine_close_descriptors(&self.engine)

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
        cdef pace_t pace
        pace.never_spins, pace.crowded, pace.rationed = map(any, zip((False,) * 3, *self.paces.values()))
        self.lock()
        self.engine.pace = pace
        self.release()

    @property
    def shares_loop(self):
        return self.engine.pace.never_spins

    @property
    def crowded(self):
        return self.engine.pace.crowded

    @property
    def rationed(self):
        return self.engine.pace.rationed

    # The lock

    cdef int lock(self) except -1:
        if self.forked:
            raise ClosedError(
                "the context belongs to the process that this one was forked from; connect anew"
            )
        while not engine_lock(&self.engine, True):
            with nogil:  # the holder may be inside a link that is written in Python
                sched_yield()
        return 0

    cdef void release(self) noexcept:
        """After only looking, which any thread may do."""
        engine_unlock(&self.engine)

    cdef int unlock(self) except -1:
        """After changing something, which the reactor then sees to."""
        cdef bint has_work = not self.engine.armed or self.engine.event_count
        engine_unlock(&self.engine)
        return self.wake() if has_work else 0

    # Descriptors and the progress thread

    def wish_for_thread(self, member, bint wished):
        """The thread runs while any member wishes for it, and some link has a descriptor."""
        if wished:
            self.wishes_for_thread.add(member)
        else:
            self.wishes_for_thread.discard(member)
        self._suit_thread()

    @property
    def has_thread(self):
        return self.engine.thread.exists

    cdef int use_descriptors(self) except -1:
        cdef int error
        if not self.descriptor_users:
            self.lock()
            error = engine_open_descriptors(&self.engine)
            self.release()
            if error:
                raise OSError(error, os.strerror(error))
            self.loop.add_reader(self.engine.loop_bell, self._on_bell)
        self.descriptor_users += 1
        return self._suit_thread()

    cdef int drop_descriptors(self) except -1:
        self.descriptor_users -= 1
        self._suit_thread()
        if not self.descriptor_users:
            self.loop.remove_reader(self.engine.loop_bell)
            self.lock()
            engine_close_descriptors(&self.engine)
            self.release()
        return 0

    cdef int _suit_thread(self) except -1:
        cdef bint wished = self.descriptor_users and self.wishes_for_thread, is_away
        cdef int error
        if self.forked:
            return 0
        if not wished:
            engine_stop_thread(&self.engine)
        elif not self.engine.thread.exists and (error := engine_start_thread(&self.engine)):
            log.warning(
                "calls advance only on the loop, for no thread can be started: %s", os.strerror(error)
            )
            self.wishes_for_thread.clear()
        # While callers drive on their own threads, a loop that watched the links would wake for every frame.
        is_away = self.is_lendable and self.engine.thread.exists
        if self.watches_links != (self.descriptor_users and not is_away):
            self.watches_links = not self.watches_links
            if self.watches_links:
                self.loop.add_reader(self.engine.poller, self._on_links_ready)
            else:
                self.loop.remove_reader(self.engine.poller)
        self.lock()
        self.engine.loop_is_away = is_away
        self.release()
        return self.wake() if self.descriptor_users else 0

    def _on_bell(self):
        self.lock()
        engine_answer_bell(&self.engine)
        self.release()
        self.signal()

    def _on_links_ready(self):
        self.lock()
        engine_harvest(&self.engine)
        self.release()
        self.signal()

    # Events

    cdef int dispatch(self) except -1:
        """Hand out the next event. Returns whether there was one."""
        cdef event_t* event
        if not self.engine.event_count:
            return False
        self.lock()
        event = engine_next_event(&self.engine)
        self.release()
        if event != NULL:
            listener = <EventOwner>event.owner
            listener.on_event(event)
        return event != NULL

    cpdef catch_up(self):
        """Hand out the events that are waiting, unless that would be in the middle of other work."""
        cdef size_t waiting = self.engine.event_count
        if not waiting or self.driving or self.forked or engine_is_held_here(&self.engine):
            return
        self.driving = True
        try:
            while waiting and self.dispatch():
                waiting -= 1
        finally:
            self.driving = False

    # Slices

    cdef bint on_own_loop(self) except -1:
        # Asking asyncio costs a system call, so ask only when the thread is another than last time.
        if PyThread_get_thread_ident() != self.thread:
            if _get_running_loop() is not self.loop:
                return False
            self.thread = PyThread_get_thread_ident()
        return True

    cdef int wake(self) except -1:
        if not self.awake:
            if not self.is_lent:
                self._queue_turn()
            self._begin_slice()
        return 0

    cdef int attend(self, Source source) except -1:
        """Poll `source` from now until the reactor sleeps with nothing expected of it."""
        if not source.listed:
            source.listed = True
            self.sources.append(source)
        return self.wake()

    cdef int signal(self) except -1:
        """From a descriptor's callback: work without losing a turn of the loop."""
        if not self.turn_is_queued:
            self._turn()
        return 0

    cdef bint slice_is_over(self) noexcept:
        return now_ns() > self.slice_end

    cdef inline bint has_time(self, int64_t now, bint for_task) noexcept:
        if now > self.slice_end and for_task and not self.overtime_end and self.slice_ns < 0:
            self.overtime_end = now + OVERTIME_NS
        return now <= self.slice_end or (for_task and now <= self.overtime_end)

    cdef int drive(self, Waitable goal) except -1:
        """Work until `goal` is done, the slice is over, or a spin has brought nothing.

        Returns whether there may be more to do at once.
        """
        cdef int64_t now = now_ns(), began = now
        cdef bint round_owed = goal is None  # a turn of the loop makes progress, however short its slice
        cdef bint progressed
        if self.driving:
            return True
        self.wake()
        if goal is not None:
            spinner_restart(&self.spinner)
        self.driving = True
        try:
            while round_owed or self.has_time(now, goal is not None):
                round_owed = False
                progressed = self._round()
                if progressed:
                    spinner_progressed(&self.spinner, now)
                    self.spun_in_vain = False
                if self.woke_task or (goal is not None and not goal.pending):
                    return True
                now = now_ns()
                if progressed:
                    continue
                if self.spun_in_vain or not self.expected:
                    return False
                if not spinner_goes_on(&self.spinner, self.engine.pace, now, self.expected == EXPECTS_MEMORY):
                    self.spun_in_vain = True
                    return False
                if spinner_idle_ns(&self.spinner, now) > USUAL_SPIN_NS and now - began > LONG_SPIN_SLICE_NS:
                    break
            return True
        finally:
            self.driving = False

    cdef bint spin_until_event(self, int64_t duration_ns) except -1:
        """Drive the engine alone, so that no Python runs. Returns whether an event is waiting."""
        cdef int64_t now = now_ns(), deadline = now + duration_ns
        cdef bint goes_on = not (self.gil_links or self.driving)
        spinner_restart(&self.spinner)
        while goes_on and not self.engine.event_count and now < deadline:
            self.lock()
            engine_count_round(&self.engine)
            goes_on = engine_round(&self.engine, True)
            self.expected = EXPECTS_NOTHING if goes_on else engine_expectation(&self.engine)
            self.release()
            if self.engine.event_count:
                break
            now = now_ns()
            goes_on = (
                goes_on or (self.expected and spinner_goes_on(&self.spinner, self.engine.pace, now, False))
            )
        return self.engine.event_count > 0

    cdef int _begin_slice(self) except -1:
        cdef int64_t length = self.slice_ns
        if length < 0:
            length = CROWDED_SLICE_NS if self.engine.pace.crowded else SLICE_NS
        self.awake = True
        self.woke_task = False
        self.slice_is_new = True
        self.slice_end, self.overtime_end = now_ns() + length, 0
        return 0

    cdef int _queue_turn(self) except -1:
        if not self.turn_is_queued:
            self.loop.call_soon(self._turn)
            self.turn_is_queued = True
        return 0

    cdef int _round(self) except -1:
        """A round of the engine's, its events, the sources, and the jobs.

        Jobs that those queue wait a round.
        """
        cdef bint progressed
        cdef size_t handled = 0
        cdef Job job, last
        self.lock()
        engine_count_round(&self.engine)
        progressed = engine_round(&self.engine, self.slice_is_new)
        self.expected = EXPECTS_NOTHING if progressed else engine_expectation(&self.engine)
        self.release()
        self.slice_is_new = False
        while self.dispatch():
            progressed, handled = True, handled + 1
            if handled % EVENTS_PER_CLOCK_READING == 0 and self.slice_is_over():
                break
        for source in self.sources:
            progressed |= (<Source>source).poll()
            if not self.expected and (<Source>source).expecting():
                self.expected = EXPECTS_NETWORK
        last = self.last_job
        while self.first_job is not None:
            job = self.first_job
            job.unschedule()
            job.run()
            progressed = True
            if job is last or self.slice_is_over():
                break
        return progressed

    cdef bint _timers_are_due(self) noexcept:
        if self.slice_ns < 0 and self.slice_end < self.next_timers:
            return False
        self.next_timers = self.slice_end + TIMERS_EVERY_NS
        return True

    cdef int _give_timers(self) except -1:
        cdef call_t* call
        while True:
            self.lock()
            call = call_next_unwatched(&self.engine)
            self.release()
            if call == NULL:
                return 0
            (<Waitable>call.owner).linger()

    cdef int _sleep(self) except -1:
        """Arm all links and sources. Returns false if one of them has work after all."""
        cdef Source source
        cdef bint armed
        for source in self.sources:
            if not source.arm():
                return False
        self.lock()
        armed = engine_arm(&self.engine) and not self.engine.event_count
        self.release()
        if not armed or self.first_job is not None:
            return False
        for source in self.sources:
            source.listed = source.expecting()
        self.sources = [source for source in self.sources if source.listed]
        self.spun_in_vain = False
        return True

    cpdef _turn(self):
        cdef bint asleep = False
        self.turn_is_queued = False
        if self.forked:
            return
        self._begin_slice()
        self.woke_task = self.task_stands_by
        try:
            if self.engine.loop_is_away and not self.needs_python():
                self.catch_up()  # and leave the rest to the thread, which takes nobody's GIL
                self._give_timers()
                asleep = not (self.needs_python() or self.engine.event_count)
            else:
                busy = self.drive(None)
                if not busy or self._timers_are_due():
                    self._give_timers()
                asleep = not busy and self._sleep()
                if asleep and self.engine.loop_is_away and self.needs_python():
                    engine_nudge_thread(&self.engine)  # nobody else watches the links now
        finally:
            self.woke_task = self.task_stands_by = False
            self.awake = not asleep
            if not asleep:
                self._queue_turn()

    # Lending. Blocking callers borrow the loop, and work on their own threads.

    def make_lendable(self):
        self.is_lendable = True

    cdef bint needs_python(self) noexcept:
        """Whether there is work that the progress thread could not carry on."""
        return self.coroutines or self.gil_links or self.first_job is not None or len(self.sources)

    cpdef begin_loan(self):
        self.is_lent = True
        self.awake = self.spun_in_vain = False

    cdef bint needs_turn(self) noexcept:
        """Whether a borrower leaves work that the progress thread will not do."""
        if self.engine.event_count:
            return True
        return self.awake and (self.needs_python() or not self.engine.loop_is_away)

    cpdef end_loan(self):
        cdef bint needs_turn = self.needs_turn()
        self.suspend_loan()
        if needs_turn:
            self._queue_turn()
            self.awake = True

    cdef int end_loan_quietly(self) except -1:
        """It runs no Python, and so no signal's handler. The reactor must have its descriptors."""
        cdef bint needs_turn = self.needs_turn()
        self.suspend_loan()
        if needs_turn and not self.turn_is_queued:
            self.lock()
            engine_ring_loop(&self.engine)
            self.release()
        return 0

    cdef void suspend_loan(self) noexcept:
        """For a borrower that is about to borrow again."""
        self.is_lent, self.awake = False, self.turn_is_queued

    cdef int drive_as_borrower(self, Waitable goal) except -1:
        """Keep at `goal`, with the GIL, while that is likely to be quicker than waiting for others."""
        cdef int64_t deadline = now_ns() + BORROWER_NS
        self._begin_slice()
        while self.drive(goal) and goal.pending and not self.woke_task and now_ns() < deadline:
            if not self.needs_python() and self.engine.loop_is_away:
                break
            self._begin_slice()
        return 0

    @property
    def calls_retired(self):
        return self.engine.calls_retired

    cpdef bint wait(self, uint64_t calls_retired, double seconds) except -1:
        """From any thread: drive without the GIL until another call has been retired, a signal has come, or
        there are events to hand out. Returns false at once where only the loop can do the work.
        """
        cdef spinner_t spinner = self.spinner
        if self.forked or self.needs_python() or not self.engine.loop_is_away:
            return False
        spinner_restart(&spinner)
        with nogil:
            engine_wait(&self.engine, &spinner, calls_retired, <int64_t>(seconds * 1e9))
        self.spinner = spinner
        return True

    @property
    def has_events(self):
        return self.engine.event_count > 0

    def nudge_thread(self):
        """For a call that nobody is about to wait for, lest it lie until the thread next looks."""
        engine_nudge_thread(&self.engine)
