/* A lock-free ring of variable-sized records in shared memory, for one writer and one reader.
 *
 * A record starts on a cache line with a word that holds its length, written last. The reader polls
 * that word, so a small record reaches it with the one cache miss that announces it. The writer
 * zeroes the word after each record beforehand, so that old bytes are never taken for a length. A
 * record is never split: where it does not fit before the end, RING_WRAP sends the reader back. So it
 * does early if the ring is empty, which keeps light traffic on a few pages that stay in cache.
 *
 * Either side may sleep. It raises its flag, then looks once more; the other side publishes, then
 * looks at the flag. The fences between make sure that one of them sees the other.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RING_LINE = 64,
    RING_PAGE = 4096,
    RING_WORD = sizeof(uint64_t),
    RING_CAPACITY = 1 << 20,
    RING_WRAP = 1,
    RING_SHORTEST_LAP = 16 << 10,
    RING_RECORDS_PER_LAP = 8,
};

typedef struct {
    /* Two lines apart, since processors fetch lines in pairs. */
    _Alignas(2 * RING_LINE) _Atomic uint64_t consumed;
    _Alignas(2 * RING_LINE) _Atomic uint32_t reader_asleep;
    _Alignas(2 * RING_LINE) _Atomic uint32_t writer_asleep;
    /* The writer asks whether it may lend its ordinary memory, and the reader answers. */
    _Alignas(2 * RING_LINE) _Atomic uint64_t member_address;
    _Atomic uint32_t reads_process;
    _Alignas(RING_PAGE) char records[RING_CAPACITY];
} ring_t;

/* One side's private view. Positions count bytes since the start and never wrap. */
typedef struct {
    ring_t *ring;
    uint64_t position;
    uint64_t consumed; /* the writer's last sight of the reader's position */
    uint64_t placement; /* where its next record goes */
} cursor_t;

static inline _Atomic uint64_t *ring_word(const cursor_t *cursor, uint64_t position) {
    return (_Atomic uint64_t *)(cursor->ring->records + position % RING_CAPACITY);
}

static inline size_t ring_footprint(size_t nbytes) {
    return (RING_WORD + nbytes + RING_LINE - 1) / RING_LINE * RING_LINE;
}

static inline void ring_see_reader(cursor_t *writer) {
    writer->consumed = atomic_load_explicit(&writer->ring->consumed, memory_order_acquire);
}

static inline bool ring_should_wrap(cursor_t *writer, size_t footprint) {
    size_t offset = writer->position % RING_CAPACITY, lap = RING_RECORDS_PER_LAP * footprint;
    if (offset + footprint > RING_CAPACITY)
        return true;
    /* Each look takes a cache line from the reader, so small records look only where they enter a page. */
    if (offset < RING_SHORTEST_LAP || offset < lap || offset % RING_PAGE >= footprint)
        return false;
    ring_see_reader(writer);
    return writer->consumed == writer->position;
}

/* Finds the place for a record of up to `nbytes`, with `spare` bytes left free after it. */
static inline bool ring_has_room(cursor_t *writer, size_t nbytes, size_t spare) {
    size_t footprint = ring_footprint(nbytes);
    writer->placement = writer->position;
    if (ring_should_wrap(writer, footprint))
        writer->placement += RING_CAPACITY - writer->position % RING_CAPACITY;
    uint64_t end = writer->placement + footprint + RING_LINE + spare;
    if (end - writer->consumed > RING_CAPACITY)
        ring_see_reader(writer);
    return end - writer->consumed <= RING_CAPACITY;
}

/* Zeroes the next record's word before this record is written. Between the record and its length, that
 * cache miss would give the polling reader time to take the record's line back. */
static inline char *ring_reserve(const cursor_t *writer, size_t nbytes) {
    uint64_t end = writer->placement + ring_footprint(nbytes);
    atomic_store_explicit(ring_word(writer, end), 0, memory_order_relaxed);
    return (char *)ring_word(writer, writer->placement) + RING_WORD;
}

static inline bool ring_must_wake(_Atomic uint32_t *asleep) {
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(asleep, memory_order_relaxed) && atomic_exchange(asleep, 0);
}

/* Returns whether the reader must be woken. */
static inline bool ring_publish(cursor_t *writer, size_t nbytes) {
    uint64_t start = writer->placement, footprint = ring_footprint(nbytes);
    atomic_store_explicit(ring_word(writer, start), footprint, memory_order_release);
    if (start != writer->position)
        atomic_store_explicit(ring_word(writer, writer->position), RING_WRAP, memory_order_release);
    writer->position = start + footprint;
    return ring_must_wake(&writer->ring->reader_asleep);
}

/* The room taken by the next record, less its word: 0 if there is none, -1 if it is nonsense. */
static inline ptrdiff_t ring_peek(cursor_t *reader) {
    uint64_t word = atomic_load_explicit(ring_word(reader, reader->position), memory_order_acquire);
    if (word == RING_WRAP) {
        reader->position += RING_CAPACITY - reader->position % RING_CAPACITY;
        word = atomic_load_explicit(ring_word(reader, reader->position), memory_order_acquire);
    }
    if (word % RING_LINE || word > RING_CAPACITY - reader->position % RING_CAPACITY)
        return -1;
    return word ? (ptrdiff_t)word - RING_WORD : 0;
}

static inline char *ring_record(const cursor_t *reader) {
    return (char *)ring_word(reader, reader->position) + RING_WORD;
}

/* Returns whether the writer must be woken. */
static inline bool ring_consume(cursor_t *reader, size_t room) {
    reader->position += RING_WORD + room;
    atomic_store_explicit(&reader->ring->consumed, reader->position, memory_order_release);
    return ring_must_wake(&reader->ring->writer_asleep);
}

static inline void ring_set_asleep(cursor_t *reader, cursor_t *writer, bool for_data, bool for_room) {
    /* Stores that change nothing would still take the line from the other side's cache. */
    if (atomic_load_explicit(&reader->ring->reader_asleep, memory_order_relaxed) != for_data)
        atomic_store_explicit(&reader->ring->reader_asleep, for_data, memory_order_relaxed);
    if (atomic_load_explicit(&writer->ring->writer_asleep, memory_order_relaxed) != for_room)
        atomic_store_explicit(&writer->ring->writer_asleep, for_room, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}
