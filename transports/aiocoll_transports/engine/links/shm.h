/* Frames travel through a ring in shared memory, and are used straight out of it.
 *
 * The Unix socket beside it carries no data. A byte on it wakes a sleeping peer, and its end tells of the
 * peer's death.
 */
#pragma once

#include "link.h"
#include "ring.h"

enum { SHM_SEGMENT_SIZE = 2 * sizeof(ring_t) };

typedef struct {
    link_t link;
    descriptor_t socket;
    cursor_t reader, writer;
    size_t room_wanted, spare_wanted;
    bool is_hung_up;
    uint64_t hung_up_at;
} shm_link_t;

/* Needs no lock. The socket and the segment stay their caller's, and must last until the link has stopped. */
void shm_init(shm_link_t *shm, int fd, void *segment, bool created_here);
