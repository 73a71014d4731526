#include "pieces.h"

#include "copy.h"

static const piece_t *piece_at(const pieces_t *pieces, size_t offset) {
    size_t low = 0, high = pieces->count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (pieces->parts[middle].end <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return &pieces->parts[low];
}

static inline void move(const pieces_t *pieces, size_t offset, char *flat, size_t size, bool gathers) {
    if (!size) return;
    const piece_t *piece = piece_at(pieces, offset);
    size_t within = offset - (piece == pieces->parts ? 0 : piece[-1].end), skipped = within % piece->run;
    for (size_t row = within / piece->run;; row++, skipped = 0) {
        char *place = piece->address + (ptrdiff_t)row * piece->stride + skipped;
        size_t length = piece->run - skipped < size ? piece->run - skipped : size;
        gathers ? copy_bytes(flat, place, length) : copy_bytes(place, flat, length);
        if (!(size -= length)) return;
        flat += length;
        if ((offset += length) == piece->end) piece++, row = -1;
    }
}

void pieces_gather(const pieces_t *pieces, size_t offset, char *to, size_t size) {
    move(pieces, offset, to, size, true);
}

void pieces_scatter(const pieces_t *pieces, size_t offset, const char *from, size_t size) {
    move(pieces, offset, (char *)from, size, false);
}
