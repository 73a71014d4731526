/* How long an idle driver polls before it sleeps. It must not keep the awaited rank from running. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "clock.h"

enum { USUAL_SPIN_NS = 100 * US, LONGEST_SPIN_NS = 5 * MS };

/* What the neighbours of a loop's contexts need. */
typedef struct {
    bool never_spins; /* this very loop */
    bool crowded;     /* this core */
    bool rationed;    /* this quota of processor time */
} pace_t;

/* One driver's memory of its waits. Zeroed, it is new. */
typedef struct {
    int64_t idle_since; /* zero while there is progress */
    int yields;
    int64_t next_yield;
    int short_waits; /* how many of the last waits past the usual spin ended within the longest */
    int64_t longest_of_those;
} spinner_t;

void spinner_progressed(spinner_t *spinner, int64_t now);
/* Whether to poll again rather than sleep. May first offer the core to others. Only a `patient` driver adapts
 * to how late its peers usually are. */
bool spinner_goes_on(spinner_t *spinner, pace_t pace, int64_t now, bool patient);

static inline int64_t spinner_idle_ns(const spinner_t *spinner, int64_t now) {
    return spinner->idle_since ? now - spinner->idle_since : 0;
}

/* The time since the last poll was not spent waiting. */
static inline void spinner_restart(spinner_t *spinner) { spinner->idle_since = spinner->yields = 0; }
