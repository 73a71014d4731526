#include "deframer.h"

#include <stdlib.h>

enum {
    /* Reading blind, take enough for a small message in one call; after a large payload, which another is
     * likely to follow, take little more than its header. */
    BLIND_READ = 36 << 10,
    READ_AHEAD = 512,
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static bool begin_frame(deframer_t *deframer, link_t *link) {
    header_t header;
    size_t available = deframer->end - deframer->start;
    if (available < sizeof header) return false;
    const char *head = deframer->storage + deframer->start;
    memcpy(&header, head, sizeof header);
    if (!link_checks_header(link, &header) || available < head_length(&header)) return false;
    if (!link->sink->ops->begin(link->sink, &header, head + sizeof header)) return false;
    deframer->start += head_length(&header);
    deframer->remaining = header.length;
    return deframer->in_frame = true;
}

bool deframer_parse(deframer_t *deframer, link_t *link) {
    sink_t *sink = link->sink;
    if (!deframer->in_frame && !begin_frame(deframer, link)) return false;
    size_t available = smaller(deframer->end - deframer->start, deframer->remaining);
    if (available < deframer->remaining && !sink->ops->landing(sink)) return false;
    sink->ops->absorb(sink, deframer->storage + deframer->start, available);
    deframer->start += available;
    if ((deframer->remaining -= available)) return false;
    deframer->in_frame = false;
    sink->ops->finish(sink);
    return true;
}

int deframer_spaces(deframer_t *deframer, link_t *link, struct iovec spaces[2]) {
    size_t held = deframer->end - deframer->start, wanted = BLIND_READ;
    char *landing = deframer->in_frame && !held ? link->sink->ops->landing(link->sink) : NULL;
    deframer->direct = landing ? deframer->remaining : 0;
    if (landing) {
        *spaces++ = (struct iovec){landing, deframer->direct};
        wanted = READ_AHEAD;
    } else if (deframer->in_frame) {
        wanted = deframer->remaining - held + READ_AHEAD;
    }
    if (deframer->start) memmove(deframer->storage, deframer->storage + deframer->start, held);
    deframer->start = 0;
    deframer->end = held;
    if (held + wanted > deframer->capacity) {
        char *larger = reserve_realloc(link->engine->reserve, deframer->storage, held + wanted);
        if (!larger) return link_out_of_memory(link);
        deframer->storage = larger;
        deframer->capacity = held + wanted;
    }
    *spaces = (struct iovec){deframer->storage + held, wanted};
    return landing ? 2 : 1;
}

void deframer_filled(deframer_t *deframer, link_t *link, size_t size) {
    size_t direct = smaller(size, deframer->direct);
    if (direct) link->sink->ops->landed(link->sink, direct);
    deframer->remaining -= direct;
    deframer->end += size - direct;
}

void deframer_feed(deframer_t *deframer, link_t *link, const char *bytes, size_t size) {
    struct iovec spaces[2];
    while (!link->has_ended) {
        if (deframer_parse(deframer, link)) continue;
        if (!size || link->has_ended || !deframer_spaces(deframer, link, spaces)) return;
        size_t part = smaller(spaces[0].iov_len, size);
        memcpy(spaces[0].iov_base, bytes, part);
        deframer_filled(deframer, link, part);
        bytes += part;
        size -= part;
    }
}

void deframer_clear(deframer_t *deframer) {
    free(deframer->storage);
    *deframer = (deframer_t){0};
}
