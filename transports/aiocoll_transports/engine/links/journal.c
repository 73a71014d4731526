#include "journal.h"

#include <stdlib.h>

enum { LEAST_CAPACITY = 4096, CAPACITY_KEPT = 256 << 10 };

static size_t stride(size_t size) {
    return (offsetof(record_t, header) + size + _Alignof(record_t) - 1) & ~(_Alignof(record_t) - 1);
}

/* Leaves half of the storage free, so that each byte is moved only a few times. */
static bool make_room(journal_t *journal, engine_t *engine, size_t size) {
    size_t held = journal_size(journal), wanted = 2 * (held + size);
    if (journal->start) memmove(journal->storage, journal->storage + journal->start, held);
    journal->start = 0;
    journal->end = held;
    if (wanted < LEAST_CAPACITY) wanted = LEAST_CAPACITY;
    if (wanted <= journal->capacity && journal->capacity <= wanted + CAPACITY_KEPT) return true;
    char *resized = reserve_realloc(engine->reserve, journal->storage, wanted);
    if (!resized) return held + size <= journal->capacity;
    journal->storage = resized;
    journal->capacity = wanted;
    return true;
}

bool journal_append(journal_t *journal, engine_t *engine, const header_t *head, const char *payload) {
    size_t size = head_length(head) + (payload ? head->length : 0);
    if (journal->end + stride(size) > journal->capacity && !make_room(journal, engine, stride(size)))
        return false;
    char *place = journal->storage + journal->end;
    ((record_t *)place)->size = size;
    memcpy(place += offsetof(record_t, header), head, head_length(head));
    if (payload) memcpy(place + head_length(head), payload, head->length);
    journal->end += stride(size);
    journal->appended++;
    return true;
}

const record_t *journal_read(const journal_t *journal, size_t *offset) {
    const record_t *record = (const record_t *)(journal->storage + *offset);
    *offset += stride(record->size);
    return record;
}

void journal_forget(journal_t *journal, uint64_t count) {
    for (; journal->forgotten < count; journal->forgotten++) journal_read(journal, &journal->start);
}

void journal_clear(journal_t *journal) {
    free(journal->storage);
    *journal = (journal_t){0};
}
