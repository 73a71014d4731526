#include "cells.h"

#include <string.h>

#define for_each_cell(cell, set)                                                                             \
    for (cell_set_t rest = (set), cell; rest && (cell = __builtin_ctzll(rest), true); rest &= rest - 1)

static size_t cells_for(size_t length) { return (length + CELL_SIZE - 1) / CELL_SIZE; }

static cell_set_t run_of(size_t first, size_t length) { return ((1ull << cells_for(length)) - 1) << first; }

void cells_init(cells_t *cells, cell_memory_t *memory) {
    *cells = (cells_t){.memory = memory};
    list_init(&cells->holders);
}

static void release(cells_t *cells, holder_t *holder, uint64_t consumed) {
    for_each_cell(cell, holder->held) {
        if (holder->until[cell] > consumed) continue;
        holder->held &= ~(1ull << cell);
        if (!--cells->cells[cell].holders) cells->held &= ~(1ull << cell);
    }
    if (!holder->held) list_remove(&holder->in_cells);
}

void cells_reclaim(cells_t *cells, holder_t *holder) {
    if (!holder->held) return;
    ring_see_reader(holder->writer);
    release(cells, holder, holder->writer->consumed);
}

void cells_let_go(cells_t *cells, holder_t *holder) { release(cells, holder, UINT64_MAX); }

static int first_free(const cells_t *cells, size_t length) {
    cell_set_t starts = ~cells->held;
    for (size_t more = 1; more < cells_for(length); more++) starts &= ~cells->held >> more;
    return starts ? __builtin_ctzll(starts) : -1;
}

int cells_find_room(cells_t *cells, size_t length) {
    int first = first_free(cells, length);
    if (first >= 0) return first;
    list_for_each(holder, &cells->holders, holder_t, in_cells) cells_reclaim(cells, holder);
    return first_free(cells, length);
}

int cells_find_copy(const cells_t *cells, uint64_t multicast, const char *source, size_t length) {
    for (int cell = 0; multicast && cell < CELL_COUNT; cell++) {
        if (cells->cells[cell].multicast != multicast) continue;
        if (cells->cells[cell].source == source && cells->cells[cell].length == length) return cell;
    }
    return -1;
}

char *cells_begin_filling(cells_t *cells, int first, size_t length) {
    uint64_t stamp = ++cells->fillings;
    for_each_cell(cell, run_of(first, length)) {
        atomic_store_explicit(&cells->memory->stamps[cell].number, stamp, memory_order_relaxed);
        cells->cells[cell].multicast = cells->cells[cell].length = 0;
    }
    atomic_thread_fence(memory_order_release);
    cells->cells[first].stamp = stamp;
    cells->cells[first].length = length;
    return (char *)cells->memory->bytes + first * CELL_SIZE;
}

void cells_fill(cells_t *cells, int first, uint64_t multicast, const char *source, size_t length) {
    copier_publish(&cells->copier, cells_begin_filling(cells, first, length), source, length);
    cells->cells[first].multicast = multicast;
    cells->cells[first].source = source;
}

uint64_t cells_hold(cells_t *cells, holder_t *holder, int first, uint64_t position) {
    cell_set_t run = run_of(first, cells->cells[first].length);
    if (!holder->held) list_append(&cells->holders, &holder->in_cells);
    for_each_cell(cell, run) {
        cells->cells[cell].holders += !(holder->held >> cell & 1);
        holder->until[cell] = position;
    }
    holder->held |= run;
    cells->held |= run;
    return cells->cells[first].stamp * CELL_COUNT + first;
}

size_t cells_bytes_held(const cells_t *cells, const holder_t *holder) {
    size_t bytes = 0;
    for_each_cell(cell, holder->held) bytes += cells->cells[cell].length;
    return bytes;
}

const char *ticket_bytes(const cell_memory_t *memory, uint64_t ticket, size_t length) {
    size_t first = ticket % CELL_COUNT;
    if (first + cells_for(length) > CELL_COUNT) return NULL;
    __builtin_prefetch(&memory->stamps[first]);
    return (const char *)memory->bytes + first * CELL_SIZE;
}

bool ticket_still_stands(const cell_memory_t *memory, uint64_t ticket, size_t length) {
    atomic_thread_fence(memory_order_acquire);
    for_each_cell(cell, run_of(ticket % CELL_COUNT, length)) {
        if (atomic_load_explicit(&memory->stamps[cell].number, memory_order_relaxed) != ticket / CELL_COUNT)
            return false;
    }
    return true;
}
