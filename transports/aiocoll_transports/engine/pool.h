/* Scratch memory: blocks whose sizes are powers of two, cut from one arena that is touched only on use.
 *
 * Python may drop a block on any thread, so a pool has a lock of its own.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

enum { POOL_SMALLEST_BITS = 6, POOL_SIZES = 64 };

typedef struct {
    pthread_mutex_t mutex;
    pid_t process;
    char *arena;
    size_t capacity, carved, lent;
    char *free[POOL_SIZES]; /* each free block starts with the address of the next */
} pool_t;

static inline void pool_init(pool_t *pool, char *arena, size_t capacity) {
    *pool = (pool_t){PTHREAD_MUTEX_INITIALIZER, .process = getpid(), .arena = arena, .capacity = capacity};
}

/* False in a forked child, if a thread of the parent had the lock. */
static inline bool pool_lock(pool_t *pool) {
    return !pthread_mutex_trylock(&pool->mutex) ||
           (getpid() == pool->process && !pthread_mutex_lock(&pool->mutex));
}

static inline int pool_bits(size_t size) {
    return size <= 1 << POOL_SMALLEST_BITS ? POOL_SMALLEST_BITS : 64 - __builtin_clzll(size - 1);
}

/* Null if the pool has no room. */
static inline char *pool_take(pool_t *pool, size_t size) {
    if (size > pool->capacity || !pool_lock(pool)) return NULL;
    int bits = pool_bits(size);
    char *block = pool->free[bits];
    if (block) {
        memcpy(&pool->free[bits], block, sizeof block);
    } else {
        size = (size_t)1 << bits;
        if (pool->carved + size > pool->capacity && !pool->lent) {
            pool->carved = 0;
            memset(pool->free, 0, sizeof pool->free);
        }
        if (pool->carved + size <= pool->capacity) {
            block = pool->arena + pool->carved;
            pool->carved += size;
        }
    }
    pool->lent += block != NULL;
    pthread_mutex_unlock(&pool->mutex);
    return block;
}

static inline bool pool_holds(const pool_t *pool, const char *block) {
    return (size_t)block - (size_t)pool->arena < pool->capacity;
}

static inline void pool_give_back(pool_t *pool, char *block, size_t size) {
    if (!pool_lock(pool)) return;
    memcpy(block, &pool->free[pool_bits(size)], sizeof block);
    pool->free[pool_bits(size)] = block;
    pool->lent--;
    pthread_mutex_unlock(&pool->mutex);
}
