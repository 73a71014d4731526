#pragma once

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock.h"

enum { FOR_EVER = -1 };

/* Returns false if a signal came. */
static inline bool futex_wait(atomic_uint *word, unsigned seen, int64_t timeout_ns) {
    struct timespec timeout = as_timespec(timeout_ns);
    return !syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, timeout_ns < 0 ? NULL : &timeout) ||
           errno != EINTR;
}

static inline void futex_bump(atomic_uint *word) {
    ++*word;
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}
