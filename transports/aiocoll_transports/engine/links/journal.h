/* The frames that have been written and not yet acknowledged, oldest first, as they lie on the wire. A record
 * may lack its payload. */
#pragma once

#include "engine.h"
#include "frames.h"

/* Zeroed, it is empty. */
typedef struct {
    char *storage;
    size_t capacity, start, end;
    uint64_t forgotten, appended; /* frames, ever */
} journal_t;

typedef struct {
    uint64_t size; /* from `header` on */
    header_t header;
} record_t;

/* A null `payload` is left out. Returns false without memory. Offsets from before are void. */
bool journal_append(journal_t *journal, engine_t *engine, const header_t *head, const char *payload);
/* Forgets the frames before number `count`, which must lie between `forgotten` and `appended`. */
void journal_forget(journal_t *journal, uint64_t count);
/* Returns the record at `*offset`, and moves that on to the next. */
const record_t *journal_read(const journal_t *journal, size_t *offset);
void journal_clear(journal_t *journal);

static inline size_t journal_size(const journal_t *journal) { return journal->end - journal->start; }

static inline bool record_is_whole(const record_t *record) {
    return record->size == head_length(&record->header) + record->header.length;
}
