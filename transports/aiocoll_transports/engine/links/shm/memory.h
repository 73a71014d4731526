/* A process's own heap, and the ways to the memory of a peer. None of this needs the engine's lock. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Where the buffers of `ctx.empty` lie: one file, mapped whole. `size` is zero until it is, and set last. */
typedef struct {
    char *base;
    atomic_size_t size;
} heap_t;

/* The start of a file of `limit` bytes. */
typedef struct {
    char *address;
    size_t size, limit;
} mapping_t;

/* A process id may come to name another process, so each read also fetches a word that only the peer has. */
typedef struct {
    pid_t pid;
    uint64_t member, member_address;
} process_t;

static inline bool heap_holds(heap_t *heap, const char *bytes, size_t length) {
    size_t size = atomic_load_explicit(&heap->size, memory_order_acquire);
    return length <= size && (uintptr_t)bytes - (uintptr_t)heap->base <= size - length;
}

/* Maps more of the file if need be, and may move the mapping. Null if there is no address space. */
const char *mapping_reach(mapping_t *mapping, size_t offset, size_t length);
/* Returns whether all the bytes were copied, and from the right process. */
bool process_read(const process_t *process, uint64_t address, char *into, size_t length);
/* Returns the whole pages among these bytes of a shared mapping to the kernel. They then read as zero. */
void discard_pages(char *bytes, size_t length);
