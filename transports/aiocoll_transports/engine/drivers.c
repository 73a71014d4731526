#define _GNU_SOURCE
#include "drivers.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "futex.h"

enum {
    TICK_NS = MS,
    /* A look takes a core from a spinning rank for tens of microseconds. Where calls end at least this
     * often, the program is not computing for long enough to need the thread, which then looks less often. */
    BRISK_CALL_NS = 125 * US,
    LONG_TICK_NS = 5 * MS,
    QUIET_TICKS_BEFORE_PARKING = 4,
    /* Callers whose peers are prompt never ask the descriptors, and would miss the news on other links. */
    FULL_LOOK_EVERY_NS = 16 * MS,
    /* A call that has lasted this long needs its timers, which only the loop can set. */
    UNWATCHED_NS = 10 * MS,
    /* Polling reaches only the attended links, and a round that is not fair only some of those. */
    HARVEST_EVERY_NS = 400 * US,
    /* Past this the thread reads no more, lest a peer's notes fill the memory while the loop is blocked. */
    MOST_EVENTS = 4096,
    THREAD_STACK = 512 << 10,
    HASTY_ROUNDS = 8,
};

static void lock(engine_t *engine) {
    while (!engine_lock(engine, false)) continue;
}

/* Locks are not fair, so a driver that did not stand back would take this one straight back. */
static void unlock_and_stand_back(engine_t *engine) {
    engine_unlock(engine);
    while (engine->contenders) sched_yield();
}

/* Bells */

static void ring(int bell, bool *is_rung) {
    if (bell >= 0 && !*is_rung) *is_rung = !eventfd_write(bell, 1);
}

static void answer(int bell, bool *is_rung) {
    if (*is_rung) eventfd_read(bell, &(eventfd_t){0});
    *is_rung = false;
}

void engine_ring_loop(engine_t *engine) { ring(engine->loop_bell, &engine->loop_is_rung); }

void engine_answer_bell(engine_t *engine) { answer(engine->loop_bell, &engine->loop_is_rung); }

static bool thread_is_needed(const engine_t *engine) {
    return (engine->calls || engine->loop_is_away) && !engine->callers;
}

void engine_wake_sleepers(engine_t *engine) {
    engine->is_stirred = false;
    if (engine->has_sleeper) ring(engine->sleeper_bell, &engine->sleeper_is_rung);
    bool has_work = thread_is_needed(engine) && engine->event_count < MOST_EVENTS;
    if (engine->thread.is_parked && (has_work || engine->oldest_unwatched)) {
        engine->thread.is_parked = false;
        futex_bump(&engine->thread.alarms);
    }
}

/* Lets go of the lock until there may be work. Returns false if a signal came. */
static bool sleep_on_links(engine_t *engine, int64_t timeout_ns) {
    if (!engine_arm(engine) || (engine->callers && engine->event_count)) return true;
    bool undisturbed;
    if (engine->has_sleeper) {
        unsigned seen = engine->sleeps_ended;
        engine->followers++;
        engine_unlock(engine);
        undisturbed = futex_wait(&engine->sleeps_ended, seen, timeout_ns);
        lock(engine);
        engine->followers--;
        return undisturbed;
    }
    struct pollfd watched[] = {{engine->poller, POLLIN, 0}, {engine->sleeper_bell, POLLIN, 0}};
    struct timespec timeout = as_timespec(engine->poller < 0 ? TICK_NS : timeout_ns);
    if (engine->is_stirred) engine_wake_sleepers(engine); /* before we are one of them */
    engine->has_sleeper = true;
    engine_unlock(engine);
    undisturbed = ppoll(watched, 2, timeout_ns < 0 ? NULL : &timeout, NULL) >= 0;
    lock(engine);
    engine->has_sleeper = false;
    answer(engine->sleeper_bell, &engine->sleeper_is_rung);
    if (engine->followers) futex_bump(&engine->sleeps_ended);
    return undisturbed;
}

/* Driving */

typedef struct {
    spinner_t *spinner;
    bool patient;
    int64_t now, next_harvest;
} driver_t;

/* One round, and a pause without the lock. Returns false if it is time to sleep. */
static bool drive(engine_t *engine, driver_t *driver) {
    bool is_due = driver->now >= driver->next_harvest;
    if (is_due) {
        engine_harvest(engine);
        driver->next_harvest = driver->now + HARVEST_EVERY_NS;
    }
    bool goes_on = engine_round(engine, is_due);
    expectation expected = goes_on ? EXPECTS_NOTHING : engine_expectation(engine);
    pace_t pace = engine->pace;
    unlock_and_stand_back(engine);
    if (goes_on) {
        spinner_progressed(driver->spinner, driver->now);
    } else if (expected) {
        goes_on = spinner_goes_on(driver->spinner, pace, driver->now,
                                  driver->patient && expected == EXPECTS_MEMORY);
    }
    driver->now = now_ns();
    lock(engine);
    return goes_on;
}

static bool rest(engine_t *engine, driver_t *driver, int64_t timeout_ns) {
    bool undisturbed = sleep_on_links(engine, timeout_ns);
    driver->next_harvest = driver->now = now_ns();
    return undisturbed;
}

void engine_hasten(engine_t *engine) {
    if (engine->calls != 1 || engine->depth != 1 || engine->pace.never_spins || engine->pace.crowded) return;
    for (int left = HASTY_ROUNDS; left && !engine->event_count && !engine_is_spent(engine); left--) {
        if (list_is_empty(&engine->jobs) && engine_expectation(engine) != EXPECTS_MEMORY) return;
        engine_round(engine, true);
    }
}

void engine_wait(engine_t *engine, spinner_t *spinner, uint64_t retired, int64_t timeout_ns) {
    int64_t now = now_ns(), deadline = now + timeout_ns;
    driver_t driver = {spinner, true, now, now + HARVEST_EVERY_NS};
    lock(engine);
    engine->callers++;
    for (bool has_work = true;
         !engine->event_count && engine->calls_retired == retired && driver.now < deadline;) {
        if (!has_work && !rest(engine, &driver, deadline - driver.now)) break;
        engine_count_round(engine);
        has_work = drive(engine, &driver);
    }
    engine->callers--;
    engine->is_stirred = true;
    engine_unlock(engine);
}

/* The progress thread */

typedef struct {
    engine_t *engine;
    uint64_t rounds_seen, calls_seen;
    int64_t next_full_look; /* which takes the lock even if others drive */
    /* The oldest such call, and when it was first seen; or zero once the loop has been told. */
    uint64_t unwatched;
    int64_t unwatched_since;
} lookout_t;

static bool others_have_driven(lookout_t *lookout) {
    uint64_t seen = lookout->rounds_seen;
    return (lookout->rounds_seen = lookout->engine->rounds_by_others) != seen;
}

static bool needs_timers(lookout_t *lookout, int64_t now) {
    uint64_t oldest = lookout->engine->oldest_unwatched;
    if (oldest != lookout->unwatched) {
        lookout->unwatched = oldest;
        lookout->unwatched_since = oldest ? now : 0;
    }
    if (!lookout->unwatched_since || now < lookout->unwatched_since + UNWATCHED_NS) return false;
    lookout->unwatched_since = 0;
    return true;
}

static bool owes_timers(const lookout_t *lookout) {
    return lookout->unwatched_since || lookout->engine->oldest_unwatched != lookout->unwatched;
}

/* Near the address space's limit, malloc takes a page for each small block of any thread but the first. */
static bool should_spare_memory(engine_t *engine) {
    return !engine->loop_is_away && reserve_held(engine->reserve) < RESERVE_PIECES * RESERVE_PIECE_BYTES;
}

static bool may_drive(engine_t *engine) {
    if (engine->thread.must_stop || engine->event_count >= MOST_EVENTS) return false;
    return thread_is_needed(engine) && !should_spare_memory(engine);
}

/* A loop that has armed the links will hear of their news as soon as we would, unless it is blocked. */
static bool loop_has_it_in_hand(engine_t *engine) {
    if (!engine->armed || !engine->armed_by_loop || engine->loop_is_away) return false;
    return poll(&(struct pollfd){engine->poller, POLLIN, 0}, 1, 0) == 0;
}

/* Drives for as long as calls are under way and nobody else does. */
static void take_over(lookout_t *lookout) {
    engine_t *engine = lookout->engine;
    spinner_t spinner = {0};
    driver_t driver = {&spinner, .now = now_ns()};
    do {
        if (needs_timers(lookout, driver.now)) engine_ring_loop(engine);
        if (drive(engine, &driver)) continue;
        if (!engine->calls || !may_drive(engine) || engine->rounds_by_others != lookout->rounds_seen) break;
        rest(engine, &driver, owes_timers(lookout) ? UNWATCHED_NS : FOR_EVER);
        spinner_restart(&spinner);
    } while (may_drive(engine) && engine->rounds_by_others == lookout->rounds_seen);
    if (engine->calls && !engine->armed && should_spare_memory(engine)) engine_ring_loop(engine);
}

static void park(engine_t *engine) {
    if (may_drive(engine)) {
        sleep_on_links(engine, FOR_EVER);
        return;
    }
    unsigned seen = engine->thread.alarms;
    if (engine->thread.must_stop) return;
    engine->is_stirred = false;
    engine->thread.is_parked = true;
    engine_unlock(engine);
    futex_wait(&engine->thread.alarms, seen, FOR_EVER);
    lock(engine);
    engine->thread.is_parked = false;
}

/* Sleeps until the next look, and returns how long to sleep before the one after. */
static int64_t tick(engine_t *engine, unsigned alarms_seen, int64_t duration_ns) {
    uint64_t retired = engine->calls_retired;
    if (!engine->thread.is_nudged) futex_wait(&engine->thread.alarms, alarms_seen, duration_ns);
    return engine->calls_retired - retired >= (uint64_t)duration_ns / BRISK_CALL_NS ? LONG_TICK_NS : TICK_NS;
}

static void *keep_watch(void *argument) {
    engine_t *engine = argument;
    lookout_t lookout = {.engine = engine};
    int64_t tick_ns = TICK_NS;
    pthread_setname_np(pthread_self(), "aiocoll");
    for (unsigned quiet_ticks = 0;;) {
        unsigned seen = engine->thread.alarms;
        if (engine->thread.must_stop) return NULL;
        tick_ns = tick(engine, seen, tick_ns);
        int64_t now = now_ns();
        bool rings = needs_timers(&lookout, now), stands_by = others_have_driven(&lookout);
        quiet_ticks = stands_by ? 0 : quiet_ticks + 1;
        if (atomic_exchange(&engine->thread.is_nudged, false)) stands_by = false;
        if (stands_by && !rings && now < lookout.next_full_look) continue;

        lookout.next_full_look = now + FULL_LOOK_EVERY_NS;
        lock(engine);
        if (stands_by && engine->loop_is_away) engine_harvest(engine);
        if (rings || (engine->event_count && !engine->callers)) engine_ring_loop(engine);
        if (engine->calls_begun != lookout.calls_seen) quiet_ticks = 0;
        lookout.calls_seen = engine->calls_begun;
        if (!stands_by && may_drive(engine) && !loop_has_it_in_hand(engine)) take_over(&lookout);
        if (quiet_ticks > QUIET_TICKS_BEFORE_PARKING && !owes_timers(&lookout)) {
            park(engine);
            quiet_ticks = QUIET_TICKS_BEFORE_PARKING; /* only a call or another driver keeps it up */
        }
        engine_unlock(engine);
    }
}

void engine_nudge_thread(engine_t *engine) {
    engine->thread.is_nudged = true;
    futex_bump(&engine->thread.alarms);
}

int engine_start_thread(engine_t *engine) {
    pthread_attr_t attributes;
    sigset_t all, mask;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK);
    sigfillset(&all); /* signals are for the program's threads, and a thread inherits its mask */
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    engine->thread.must_stop = false;
    int error = pthread_create(&engine->thread.id, &attributes, keep_watch, engine);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    pthread_attr_destroy(&attributes);
    engine->thread.exists = !error;
    return error;
}

void engine_stop_thread(engine_t *engine) {
    if (!engine->thread.exists) return;
    engine->thread.exists = false;
    lock(engine);
    engine->thread.must_stop = engine->is_stirred = true;
    futex_bump(&engine->thread.alarms);
    engine_unlock(engine);
    pthread_join(engine->thread.id, NULL);
}
