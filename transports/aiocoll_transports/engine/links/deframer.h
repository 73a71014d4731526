/* Cuts a byte stream into frames, and says where to read next so that payloads land in place. */
#pragma once

#include <sys/uio.h>

#include "link.h"

/* Zeroed, it is new. */
typedef struct {
    char *storage;
    size_t capacity, start, end;
    size_t remaining; /* of the payload */
    size_t direct;    /* how much of the next read goes straight to the sink */
    bool in_frame;
} deframer_t;

/* Delivers the next frame if all of it is here. Returns whether it was. */
bool deframer_parse(deframer_t *deframer, link_t *link);
/* After `deframer_parse` has said no: fills in the places for the next bytes, and returns how many there are.
 * That is one or two, or none if the link has ended for want of memory. */
int deframer_spaces(deframer_t *deframer, link_t *link, struct iovec spaces[2]);
void deframer_filled(deframer_t *deframer, link_t *link, size_t size);
/* Takes the stream's next bytes from memory rather than from a socket. */
void deframer_feed(deframer_t *deframer, link_t *link, const char *bytes, size_t size);
void deframer_clear(deframer_t *deframer);
