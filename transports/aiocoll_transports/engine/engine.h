/* The data path of one event loop: links, channels, matching and schedules. None of it needs the GIL.
 *
 * Whoever holds the lock drives: the loop, a blocking caller, or the progress thread (see drivers.h). Work
 * comes in rounds, each of which polls the attended links and runs the jobs that are due, for a bounded
 * effort. Drivers let go of the lock after every round.
 *
 * The engine never decides an outcome and never frees a call. It tells Python through `events`. The one way
 * in which it calls Python is a link that `needs_gil`, and only a driver that has the GIL touches those.
 * Such a link may call back, so the lock is recursive.
 *
 * Every function of the engine needs the lock, unless its comment says otherwise.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "events.h"
#include "list.h"
#include "pace.h"
#include "reserve.h"

typedef struct link link_t;

/* Something to do soon, from a round rather than from the code that noticed the need. */
typedef struct job {
    list_t queued;
    void (*run)(struct job *);
} job_t;

/* A descriptor in the engine's epoll set. */
typedef struct descriptor {
    int fd;
    link_t *link;
    void (*on_ready)(struct descriptor *);
} descriptor_t;

enum {
    /* In bytes copied. A round runs no further job once it has made this effort. */
    EFFORT_PER_ROUND = 1 << 20,
    EFFORT_PER_STEP = 4096,
    SIZE_CLASS = 64,
    SIZE_CLASSES = 8,
};

typedef struct {
    pthread_t id;
    bool exists, is_parked;
    atomic_bool must_stop, is_nudged;
    atomic_uint alarms;
} thread_t;

typedef struct engine {
    _Atomic uintptr_t holder; /* of the lock */
    int depth;
    atomic_int contenders, asleep_on_lock;
    atomic_uint unlocks;
    bool has_gil; /* whether the holder has */

    list_t attended;  /* links that are polled in each round */
    list_t *next_link;
    list_t jobs;
    list_t gil_jobs;  /* left by a driver that could not do them */
    size_t effort;
    bool armed;       /* the links will signal, and nothing has happened since */
    bool armed_by_loop;

    list_t events;
    atomic_size_t event_count; /* may be read without the lock */

    size_t calls;     /* under way */
    list_t unwatched; /* calls that Python has given no timers yet, oldest first */
    uint64_t calls_begun, multicasts_begun;

    /* See drivers.h. Descriptors are -1 while no link has one. */
    int poller, loop_bell, sleeper_bell;
    pace_t pace;
    bool loop_is_away;  /* the loop does not watch `poller`, and leaves the links to the thread */
    bool loop_is_rung, has_sleeper, sleeper_is_rung, is_stirred;
    int callers;        /* inside `engine_wait` */
    int followers;
    atomic_uint sleeps_ended;
    _Atomic uint64_t rounds_by_others, calls_retired, oldest_unwatched;
    thread_t thread;

    reserve_t *reserve;
    struct {
        void *first;
        int count;
    } spare[SIZE_CLASSES];
} engine_t;

/* These two, and the next two, need no lock. */
void engine_init(engine_t *engine, reserve_t *reserve);
void engine_destroy(engine_t *engine);
/* Returns false after a few milliseconds, so that a caller that has the GIL can offer it to the holder. */
bool engine_lock(engine_t *engine, bool has_gil);
bool engine_is_held_here(engine_t *engine);
void engine_unlock(engine_t *engine);

/* Uninitialised memory, recycled if it is small. Null only once the reserve is used up. */
void *engine_allocate(engine_t *engine, size_t size);
/* The same, zeroed. A compiler zeroes a large literal with a string instruction, which is slow to start. */
void *engine_allocate_zeroed(engine_t *engine, size_t size);
void engine_free(engine_t *engine, void *memory, size_t size);

void engine_schedule(engine_t *engine, job_t *job);
/* For a job that has found that it needs the GIL. */
void engine_leave_to_python(engine_t *engine, job_t *job);

static inline bool engine_is_spent(const engine_t *engine) { return engine->effort >= EFFORT_PER_ROUND; }

/* Whether a link should stop reading: whoever is due may post the next frame's receive, saving a copy. */
static inline bool engine_has_work_due(engine_t *engine) {
    return !list_is_empty(&engine->jobs) || (engine->has_gil && !list_is_empty(&engine->events));
}

void engine_raise(engine_t *engine, event_t *event, event_kind kind, void *owner);
void engine_withdraw(engine_t *engine, event_t *event);
event_t *engine_next_event(engine_t *engine);

/* Polls `link` from now until the engine is armed with nothing expected of it. */
void engine_attend(engine_t *engine, link_t *link);
void engine_ignore(engine_t *engine, link_t *link);
/* Returns 0 or an errno. */
int engine_watch(engine_t *engine, descriptor_t *descriptor, uint32_t epoll_events);
void engine_unwatch(engine_t *engine, descriptor_t *descriptor);
/* Attends the links whose descriptors are ready. It is a system call. */
void engine_harvest(engine_t *engine);

/* Returns whether anything moved. Bulk transfers that took turns would push each other's blocks out of the
 * cache, so unless the round is `fair`, only the first such link with work is served. */
bool engine_round(engine_t *engine, bool fair);

typedef enum { EXPECTS_NOTHING, EXPECTS_NETWORK, EXPECTS_MEMORY } expectation;
/* What spinning would wait for: a link through the kernel, or one through shared memory. */
expectation engine_expectation(engine_t *engine);
/* Has every link signal its next news. Returns false if there is work after all. */
bool engine_arm(engine_t *engine);
