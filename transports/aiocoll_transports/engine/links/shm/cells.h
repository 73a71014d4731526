/* One rank's part of its host's segment: cells that it writes, and that all ranks of the host can read.
 *
 * All of a rank's links draw on these, so memory grows with the ranks and not with the pairs, and a payload
 * that goes to several peers is copied once. A reader is sent a *ticket* through its ring. It holds the cells
 * until it has consumed that record, and they are free once no reader does.
 *
 * A link that stops lets go of its cells, though its peer may be alive and come to read them later. So each
 * filling is stamped. The stamp is stored before the bytes and checked after reading them, with fences
 * between, and a reader that has seen one byte of a later filling therefore sees that filling's stamp.
 */
#pragma once

#include "copy.h"
#include "list.h"
#include "ring.h"

enum { CELL_SIZE = 64 << 10, CELL_COUNT = 64 };

typedef struct {
    struct {
        _Alignas(RING_LINE) _Atomic uint64_t number;
    } stamps[CELL_COUNT];
    _Alignas(RING_PAGE) char bytes[CELL_COUNT][CELL_SIZE];
} cell_memory_t;

typedef uint64_t cell_set_t; /* a bit for each */

/* The writer's books. */
typedef struct {
    cell_memory_t *memory;
    cell_set_t held;
    list_t holders;
    uint64_t fillings;
    copier_t copier;
    struct {
        int holders;
        uint64_t stamp, multicast;
        const char *source;
        size_t length;
    } cells[CELL_COUNT];
} cells_t;

/* What one link's reader holds. */
typedef struct {
    list_t in_cells;
    cursor_t *writer;
    cell_set_t held;
    uint64_t until[CELL_COUNT]; /* positions in the ring */
} holder_t;

void cells_init(cells_t *cells, cell_memory_t *memory);
/* The first of enough adjacent free cells, or -1. */
int cells_find_room(cells_t *cells, size_t length);
/* The cell into which another send of this multicast has copied these bytes, or -1. */
int cells_find_copy(const cells_t *cells, uint64_t multicast, const char *source, size_t length);
/* Returns where the bytes go. `cells_fill` also copies them there. */
char *cells_begin_filling(cells_t *cells, int first, size_t length);
void cells_fill(cells_t *cells, int first, uint64_t multicast, const char *source, size_t length);
/* Returns the ticket. The cells are held until the reader has passed `position`. */
uint64_t cells_hold(cells_t *cells, holder_t *holder, int first, uint64_t position);
/* Frees what the reader has finished with by now. */
void cells_reclaim(cells_t *cells, holder_t *holder);
void cells_let_go(cells_t *cells, holder_t *holder);
size_t cells_bytes_held(const cells_t *cells, const holder_t *holder);

/* For readers. Null if the ticket is nonsense. */
const char *ticket_bytes(const cell_memory_t *memory, uint64_t ticket, size_t length);
/* After reading: whether the bytes were still those that the ticket was given for. */
bool ticket_still_stands(const cell_memory_t *memory, uint64_t ticket, size_t length);
