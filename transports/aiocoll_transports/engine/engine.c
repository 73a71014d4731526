#define _GNU_SOURCE
#include "engine.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "drivers.h"
#include "futex.h"
#include "link.h"

enum { LOCK_PATIENCE_NS = 2 * MS, LOCK_NAP_NS = 200 * US, LOCK_SPINS = 2000, READY_PER_CALL = 64 };

#ifndef __has_feature
#define __has_feature(name) 0
#endif

#if defined __SANITIZE_ADDRESS__ || __has_feature(address_sanitizer)
enum { SPARES_KEPT = 0 }; /* they would hide a use after free */
#else
enum { SPARES_KEPT = 64 };
#endif

void engine_init(engine_t *engine, reserve_t *reserve) {
    *engine = (engine_t){.poller = -1, .loop_bell = -1, .sleeper_bell = -1};
    engine->reserve = reserve;
    list_t *lists[] = {&engine->attended, &engine->jobs, &engine->gil_jobs, &engine->events,
                       &engine->unwatched};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++) list_init(lists[index]);
}

void engine_destroy(engine_t *engine) {
    engine_close_descriptors(engine);
    for (int class = 0; class < SIZE_CLASSES; class++) {
        for (void *spare = engine->spare[class].first, *next; spare; spare = next) {
            next = *(void **)spare;
            free(spare);
        }
    }
}

/* The lock. A call takes it several times, so unlocking is a plain store. That may miss a contender that is
 * just falling asleep, which therefore only naps. */

bool engine_is_held_here(engine_t *engine) {
    return atomic_load_explicit(&engine->holder, memory_order_relaxed) == (uintptr_t)pthread_self();
}

static bool try_lock(engine_t *engine, uintptr_t self) {
    return !atomic_load_explicit(&engine->holder, memory_order_relaxed) &&
           atomic_compare_exchange_strong(&engine->holder, &(uintptr_t){0}, self);
}

/* The holder lets go within a round, which is sooner than a sleeper could be woken. */
static bool contend(engine_t *engine, uintptr_t self) {
    engine->contenders++;
    bool locked = false;
    for (int spins = 0; spins < LOCK_SPINS && !locked; spins++) locked = try_lock(engine, self);
    for (int64_t deadline = now_ns() + LOCK_PATIENCE_NS; !locked && now_ns() < deadline;) {
        unsigned seen = engine->unlocks;
        engine->asleep_on_lock++;
        if (!(locked = try_lock(engine, self))) futex_wait(&engine->unlocks, seen, LOCK_NAP_NS);
        engine->asleep_on_lock--;
    }
    engine->contenders--;
    return locked;
}

bool engine_lock(engine_t *engine, bool has_gil) {
    uintptr_t self = (uintptr_t)pthread_self();
    if (atomic_load_explicit(&engine->holder, memory_order_relaxed) == self) {
        engine->depth++;
        return true;
    }
    if (!try_lock(engine, self) && !contend(engine, self)) return false;
    engine->depth = 1;
    engine->has_gil = has_gil;
    engine->effort = 0;
    return true;
}

void engine_unlock(engine_t *engine) {
    if (--engine->depth) return;
    if (engine->is_stirred) engine_wake_sleepers(engine);
    atomic_store_explicit(&engine->holder, 0, memory_order_release);
    if (atomic_load_explicit(&engine->asleep_on_lock, memory_order_relaxed)) futex_bump(&engine->unlocks);
}

/* Memory */

void *engine_allocate(engine_t *engine, size_t size) {
    size_t class = size / SIZE_CLASS;
    if (class >= SIZE_CLASSES) return reserve_realloc(engine->reserve, NULL, size);
    void *spare = engine->spare[class].first;
    if (!spare)
        return reserve_realloc(engine->reserve, NULL, SPARES_KEPT > 0 ? (class + 1) * SIZE_CLASS : size);
    engine->spare[class].first = *(void **)spare;
    engine->spare[class].count--;
    return spare;
}

void *engine_allocate_zeroed(engine_t *engine, size_t size) {
    void *memory = engine_allocate(engine, size);
    return memory ? memset(memory, 0, size) : NULL;
}

void engine_free(engine_t *engine, void *memory, size_t size) {
    size_t class = size / SIZE_CLASS;
    if (!memory || class >= SIZE_CLASSES || engine->spare[class].count == SPARES_KEPT) {
        free(memory);
        return;
    }
    *(void **)memory = engine->spare[class].first;
    engine->spare[class].first = memory;
    engine->spare[class].count++;
}

/* Jobs and events */

/* Python may not return soon, so a sleeper must look. Any other driver goes on until it has armed again. */
static void stir(engine_t *engine) {
    engine->armed = false;
    engine->is_stirred |= engine->has_gil;
}

void engine_schedule(engine_t *engine, job_t *job) {
    if (list_is_linked(&job->queued)) return;
    list_append(&engine->jobs, &job->queued);
    stir(engine);
}

void engine_leave_to_python(engine_t *engine, job_t *job) {
    list_remove(&job->queued);
    list_append(&engine->gil_jobs, &job->queued);
    engine_ring_loop(engine);
}

static void count_events(engine_t *engine, int change) {
    size_t count = atomic_load_explicit(&engine->event_count, memory_order_relaxed);
    atomic_store_explicit(&engine->event_count, count + change, memory_order_relaxed);
}

void engine_raise(engine_t *engine, event_t *event, event_kind kind, void *owner) {
    if (list_is_linked(&event->queued)) return;
    event->kind = kind;
    event->owner = owner;
    list_append(&engine->events, &event->queued);
    count_events(engine, 1);
    engine->is_stirred = true;
    if (!engine->has_gil && !engine->callers) engine_ring_loop(engine);
}

void engine_withdraw(engine_t *engine, event_t *event) {
    if (!list_is_linked(&event->queued)) return;
    list_remove(&event->queued);
    count_events(engine, -1);
}

event_t *engine_next_event(engine_t *engine) {
    event_t *event = list_first(&engine->events, event_t, queued);
    if (event) engine_withdraw(engine, event);
    engine->is_stirred |= engine->thread.is_parked; /* it may have stopped for the queue's sake */
    return event;
}

/* Links */

static bool may_touch(const engine_t *engine, const link_t *link) {
    return engine->has_gil || !link->needs_gil;
}

static void disarm(link_t *link) {
    if (link->is_armed && link->ops->disarm) link->ops->disarm(link);
    link->is_armed = false;
}

void engine_attend(engine_t *engine, link_t *link) {
    if (link->has_ended) return;
    if (link->ops->attend) return link->ops->attend(link);
    stir(engine);
    if (!list_is_linked(&link->attended)) list_append(&engine->attended, &link->attended);
    disarm(link);
}

void engine_ignore(engine_t *engine, link_t *link) {
    if (engine->next_link == &link->attended) engine->next_link = link->attended.next;
    list_remove(&link->attended);
}

/* A link may end itself or others while it is being visited. */
static link_t *next_link(engine_t *engine) {
    link_t *link = list_item(&engine->attended, engine->next_link, link_t, attended);
    if (link) engine->next_link = link->attended.next;
    return link;
}

#define for_each_attended(link, engine)                                                                      \
    (engine)->next_link = (engine)->attended.next;                                                           \
    for (link_t *link; (link = next_link(engine));)

int engine_open_descriptors(engine_t *engine) {
    if (engine->poller >= 0 || ((engine->poller = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
                                (engine->loop_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
                                (engine->sleeper_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0))
        return 0;
    int error = errno;
    engine_close_descriptors(engine);
    return error;
}

void engine_close_descriptors(engine_t *engine) {
    int *descriptors[] = {&engine->poller, &engine->loop_bell, &engine->sleeper_bell};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (*descriptors[index] >= 0) close(*descriptors[index]);
        *descriptors[index] = -1;
    }
    engine->loop_is_rung = engine->sleeper_is_rung = false;
}

int engine_watch(engine_t *engine, descriptor_t *descriptor, uint32_t epoll_events) {
    struct epoll_event event = {epoll_events, {.ptr = descriptor}};
    return epoll_ctl(engine->poller, EPOLL_CTL_ADD, descriptor->fd, &event) ? errno : 0;
}

void engine_unwatch(engine_t *engine, descriptor_t *descriptor) {
    epoll_ctl(engine->poller, EPOLL_CTL_DEL, descriptor->fd, NULL);
}

void engine_harvest(engine_t *engine) {
    struct epoll_event ready[READY_PER_CALL];
    int count = engine->poller < 0 ? 0 : epoll_wait(engine->poller, ready, READY_PER_CALL, 0);
    for (int index = 0; index < count; index++) {
        descriptor_t *descriptor = ready[index].data.ptr;
        descriptor->on_ready(descriptor);
        engine_attend(engine, descriptor->link);
        if (!may_touch(engine, descriptor->link)) engine_ring_loop(engine);
    }
}

/* Rounds */

static bool poll_links(engine_t *engine, bool fair) {
    bool progressed = false, bulk_served = false;
    for_each_attended(link, engine) {
        if (!may_touch(engine, link) || (link->is_bulk && bulk_served && !fair)) continue;
        disarm(link);
        if (link->ops->poll(link)) {
            progressed = true;
            bulk_served |= link->is_bulk;
        }
    }
    return progressed;
}

/* Jobs that these queue wait a round. */
static bool run_jobs(engine_t *engine) {
    if (engine->has_gil) {
        list_for_each(job, &engine->gil_jobs, job_t, queued) {
            list_remove(&job->queued);
            list_append(&engine->jobs, &job->queued);
        }
    }
    if (list_is_empty(&engine->jobs)) return false;
    engine->effort = 0;
    job_t *job, *last = container_of(engine->jobs.previous, job_t, queued);
    do {
        job = container_of(engine->jobs.next, job_t, queued);
        list_remove(&job->queued);
        engine->effort += EFFORT_PER_STEP;
        job->run(job);
    } while (job != last && !list_is_empty(&engine->jobs) && !engine_is_spent(engine));
    return true;
}

bool engine_round(engine_t *engine, bool fair) {
    stir(engine);
    bool progressed = poll_links(engine, fair);
    return run_jobs(engine) || progressed;
}

expectation engine_expectation(engine_t *engine) {
    expectation most = EXPECTS_NOTHING;
    list_for_each(link, &engine->attended, link_t, attended) {
        if (*link->expected && may_touch(engine, link) && link->spin_awaits > most) most = link->spin_awaits;
    }
    return most;
}

bool engine_arm(engine_t *engine) {
    for_each_attended(link, engine) {
        if (!may_touch(engine, link)) continue;
        link->is_armed = true;
        if (!link->ops->arm(link)) return false;
    }
    if (!list_is_empty(&engine->jobs) || (engine->has_gil && !list_is_empty(&engine->gil_jobs))) return false;
    for_each_attended(link, engine) {
        if (link->is_armed && !*link->expected) engine_ignore(engine, link);
    }
    engine->armed = true;
    engine->armed_by_loop = engine->has_gil;
    return true;
}
