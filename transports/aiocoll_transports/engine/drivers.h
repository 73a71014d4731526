/* Who drives the engine when the event loop does not: a blocking caller, or the progress thread.
 *
 * A driver with nothing to do arms the links and sleeps on `poller`. The loop does that by watching the
 * descriptor. Of the others only one sleeps there, the *sleeper*, and the rest follow it on a futex. Whoever
 * stirs the engine meanwhile rings the sleeper's bell as it unlocks. A driver without the GIL that leaves
 * work for Python rings the loop's bell.
 *
 * A small call must make no system call for the thread's sake. So the thread is not told of calls. It looks
 * every millisecond, or every five while calls are brisk, and takes over if calls are under way and nobody
 * has driven since it last looked. After a quiet spell it parks, and only then does the next call wake it.
 */
#pragma once

#include "engine.h"

/* Returns 0 or an errno. Links can be watched, and drivers can sleep, only while these are open. */
int engine_open_descriptors(engine_t *engine);
void engine_close_descriptors(engine_t *engine);

void engine_ring_loop(engine_t *engine);
/* For the loop, when its bell has rung. */
void engine_answer_bell(engine_t *engine);
void engine_wake_sleepers(engine_t *engine);

/* For every round that is not the thread's, so that the thread keeps out of the way. */
static inline void engine_count_round(engine_t *engine) {
    uint64_t rounds = atomic_load_explicit(&engine->rounds_by_others, memory_order_relaxed);
    atomic_store_explicit(&engine->rounds_by_others, rounds + 1, memory_order_relaxed);
}

/* For the caller of a call that has just begun and is the only one. A small call whose peers on this host are
 * as far ends within a few rounds, and then costs no clock, no event and no second lock. */
void engine_hasten(engine_t *engine);

/* Without the lock or the GIL: drives until there is an event, `calls_retired` is no longer `retired`, a
 * signal has come, or `timeout_ns` has passed. */
void engine_wait(engine_t *engine, spinner_t *spinner, uint64_t retired, int64_t timeout_ns);

/* Without the lock. Has the thread look now, for a call that nobody is about to wait for. */
void engine_nudge_thread(engine_t *engine);
/* Without the lock. Returns 0 or an errno. */
int engine_start_thread(engine_t *engine);
/* Without the lock. Returns once the thread has ended. */
void engine_stop_thread(engine_t *engine);
