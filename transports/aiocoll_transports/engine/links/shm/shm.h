/* A link between two processes of one host.
 *
 * Each direction has a ring, which gives the frames their order and carries the small ones whole. A larger
 * payload goes through the sender's cells (cells.h), or is lent, and read where it lies (record.h). Either
 * way it is used straight out of that memory.
 *
 * The Unix socket beside the rings carries no data. A byte on it wakes a sleeping peer, and its end tells of
 * the peer's death.
 */
#pragma once

#include "cells.h"
#include "link.h"
#include "memory.h"
#include "record.h"

enum { SHM_RINGS_SIZE = 2 * sizeof(lane_memory_t), SHM_CELLS_SIZE = sizeof(cell_memory_t), MOST_LOANS = 16 };

/* What all links of one member share. */
typedef struct {
    cells_t cells;
    heap_t *heap;
    uint64_t member;
    bool reads_processes;
    char bounce[LONGEST_LOAN]; /* for bytes of another process that are to be reduced */
} segment_t;

typedef struct {
    process_t process;
    const cell_memory_t *cells;
    mapping_t *heap;
} peer_segment_t;

typedef struct {
    transfer_t *send; /* null once it has been given back */
    const char *bytes;
    size_t length;
    _Atomic locator_t *locator;
    locator_t lent;
    uint64_t until; /* the end of its record */
} loan_t;

typedef struct {
    cursor_t cursor;
    holder_t holder;
    loan_t loans[MOST_LOANS];
    unsigned oldest_loan, next_loan;
    bool has_refused[IN_PROCESS + 1];
    bool has_spread; /* over more of the ring than light traffic takes */
    /* Of the frame that has just been found room for */
    where_t where;
    int cell;
    bool cell_is_filled;
    /* Of the frame that has not */
    bool is_blocked, lacks_cell;
    uint64_t blocked_at; /* the reader's position */
    bool overflows;      /* frames that find no cell go into the ring */
} shm_writer_t;

typedef struct {
    cursor_t cursor;
    char *payload; /* in the record whose frame has begun, if any */
    size_t length, room;
    int patience;  /* how many more polls a frame may wait for its receive, which would save a copy */
    bool has_tried_process;
    bool is_hung_up;
    uint64_t hung_up_at;
} shm_reader_t;

typedef struct {
    link_t link;
    descriptor_t socket;
    segment_t *own;
    peer_segment_t peer;
    shm_reader_t reader;
    shm_writer_t writer;
} shm_link_t;

/* Needs no lock. All that is passed stays its caller's, and must last until the link has stopped. */
void shm_init(shm_link_t *shm, int fd, void *rings, bool created_here, segment_t *own, peer_segment_t peer);

/* The rest is for the link's own parts. */

static inline shm_link_t *shm_of(link_t *link) { return container_of(link, shm_link_t, link); }

static inline char *spill_of(const cursor_t *cursor) {
    return container_of(cursor->ring, lane_memory_t, ring)->spill;
}

void shm_wake_peer(shm_link_t *shm);

/* Returns whether a frame was delivered, and the link goes on. */
bool shm_read(shm_link_t *shm);
bool shm_can_read(shm_link_t *shm);

bool shm_has_room(link_t *link, size_t size, bool urgent);
bool shm_fit(link_t *link, header_t *header, const transfer_t *send);
bool shm_write(link_t *link, const header_t *head, const char *payload, transfer_t *send);
void shm_recall(link_t *link, transfer_t *send);
/* Acts on what the reader has done. Returns whether that was anything. */
bool shm_follow_reader(shm_link_t *shm);
/* Before a sleep: lets sends end that would otherwise wait for a late reader. Returns whether any can. */
bool shm_stop_waiting(shm_link_t *shm);
/* Before a sleep: gives back the pages that a burst has touched, if all is read. */
void shm_trim_ring(shm_link_t *shm);
void shm_stop_writing(shm_link_t *shm);

static inline bool shm_awaits_reader(const shm_link_t *shm) {
    return shm->writer.is_blocked || shm->writer.oldest_loan != shm->writer.next_loan;
}
