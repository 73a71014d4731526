#define _GNU_SOURCE
#include "pace.h"

#include <sched.h>
#include <sys/resource.h>

enum {
    /* Past this the peer may be waiting for our core, so the rest of the spin offers it. */
    SELFISH_SPIN_NS = 10 * US,
    /* A busy stranger that is offered the core keeps it for milliseconds, whereas a sleeper gets it back when
     * woken. After an offer that cost this much, sleep instead for some multiple of the loss. */
    COSTLY_YIELD_NS = MS,
    YIELD_PAUSE_FACTOR = 20,
    LONGEST_YIELD_PAUSE_NS = 100 * MS,
    /* Where ranks outnumber cores, the time away is the others' turn, so the offers are counted instead. */
    CROWDED_YIELDS = 200,
    /* Under a quota, spin only for about as much processor time as it takes to sleep and be woken. */
    RATIONED_SPIN_NS = 20 * US,
    RATIONED_YIELDS = 20,
    SHORT_WAITS_MAKE_A_HABIT = 3,
};

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static long preemptions(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
}

void spinner_progressed(spinner_t *spinner, int64_t now) {
    int64_t waited = spinner_idle_ns(spinner, now);
    spinner_restart(spinner);
    if (waited > LONGEST_SPIN_NS) {
        spinner->short_waits = spinner->longest_of_those = 0;
    } else if (waited > USUAL_SPIN_NS) {
        int64_t faded = spinner->longest_of_those - spinner->longest_of_those / 8;
        spinner->longest_of_those = waited > faded ? waited : faded;
        spinner->short_waits = smaller(spinner->short_waits + 1, SHORT_WAITS_MAKE_A_HABIT);
    }
}

static int64_t spin_ns(const spinner_t *spinner, bool patient) {
    if (!patient || spinner->short_waits < SHORT_WAITS_MAKE_A_HABIT) return USUAL_SPIN_NS;
    return smaller(2 * spinner->longest_of_those, LONGEST_SPIN_NS);
}

static void offer_core(spinner_t *spinner, int64_t now) {
    long before = preemptions();
    sched_yield();
    int64_t lost = now_ns() - now;
    if (lost > COSTLY_YIELD_NS && preemptions() > before) /* or else a hypervisor took the time */
        spinner->next_yield = now + smaller(YIELD_PAUSE_FACTOR * lost, LONGEST_YIELD_PAUSE_NS);
}

bool spinner_goes_on(spinner_t *spinner, pace_t pace, int64_t now, bool patient) {
    if (!spinner->idle_since) spinner->idle_since = now;
    int64_t idle = now - spinner->idle_since;
    if (pace.never_spins) return false;
    if (pace.crowded) {
        if (spinner->yields >= (pace.rationed ? RATIONED_YIELDS : CROWDED_YIELDS)) return false;
        spinner->yields++;
        sched_yield();
        return true;
    }
    if (pace.rationed) return idle < RATIONED_SPIN_NS;
    if (idle <= SELFISH_SPIN_NS) return true;
    if (idle >= spin_ns(spinner, patient) || now < spinner->next_yield) return false;
    offer_core(spinner, now);
    return now >= spinner->next_yield;
}
