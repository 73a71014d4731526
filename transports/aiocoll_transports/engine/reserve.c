#include "reserve.h"

#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "clock.h"

enum {
    HEADROOM = 4 << 20, /* Python and malloc each grow by a MiB at a time */
    BYTES_BETWEEN_CHECKS = 4 << 20,
    NS_BETWEEN_CHECKS = MS,
};

static void *map_untouched(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static bool has_room(size_t size) {
    void *trial = map_untouched(size);
    return trial && !munmap(trial, size);
}

static bool release_piece(reserve_t *reserve) {
    for (int index = 0; index < RESERVE_PIECES; index++) {
        void *piece = atomic_exchange(&reserve->pieces[index], NULL);
        if (piece) return !munmap(piece, RESERVE_PIECE_BYTES);
    }
    return false;
}

void reserve_balance(reserve_t *reserve) {
    reserve->unchecked_bytes = 0;
    reserve->next_check = now_ns() + NS_BETWEEN_CHECKS;
    while (!has_room(HEADROOM) && release_piece(reserve)) continue;
    for (int index = 0; index < RESERVE_PIECES; index++) {
        if (reserve->pieces[index]) continue;
        if (!has_room(HEADROOM + RESERVE_PIECE_BYTES)) return;
        void *rival = atomic_exchange(&reserve->pieces[index], map_untouched(RESERVE_PIECE_BYTES));
        if (rival) munmap(rival, RESERVE_PIECE_BYTES);
    }
}

size_t reserve_held(reserve_t *reserve) {
    size_t held = 0;
    for (int index = 0; index < RESERVE_PIECES; index++)
        held += reserve->pieces[index] ? RESERVE_PIECE_BYTES : 0;
    return held;
}

void *reserve_realloc(reserve_t *reserve, void *memory, size_t size) {
    size_t unchecked = atomic_fetch_add(&reserve->unchecked_bytes, size) + size;
    if (unchecked > BYTES_BETWEEN_CHECKS || now_ns() > reserve->next_check) reserve_balance(reserve);
    void *result;
    while (!(result = realloc(memory, size ? size : 1)) && release_piece(reserve)) continue;
    return result;
}
