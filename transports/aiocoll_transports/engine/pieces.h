/* The memory of a message that does not lie in one place. No lock is needed. */
#pragma once

#include <stddef.h>

/* Runs of `run` bytes that lie `stride` apart. It is never empty. */
typedef struct {
    char *address;
    size_t end; /* of its bytes in the message */
    size_t run;
    ptrdiff_t stride;
} piece_t;

typedef struct {
    piece_t *parts;
    size_t count;
} pieces_t;

/* These copy the `size` bytes that begin at `offset` in the message. */
void pieces_gather(const pieces_t *pieces, size_t offset, char *to, size_t size);
void pieces_scatter(const pieces_t *pieces, size_t offset, const char *from, size_t size);
