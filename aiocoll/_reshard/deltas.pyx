# cython: boundscheck=False, wraparound=False
"""Lossless deltas between two versions of some bytes, which are values of 1, 2, 4 or 8 bytes.

A delta is the checksum of the old bytes, that of the new, and for each value whose bits differ: how many
values lie between it and the last such, as a LEB128 number, and then its new bits. With 2% of bfloat16
values changed, that is 3.1 bytes for each.
"""

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np


cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "deltas take the first value of a word from its low bits"
    #endif
    """
    ctypedef unsigned long long uint128_t "unsigned __int128"
    int trailing_zeros "__builtin_ctzll"(uint64_t word) noexcept nogil


cdef enum:
    HEADER = 16
    STRIPE = 1024
    STRIPE_WORDS = 128
    # What the changes in one word may write: a gap of 10 bytes, 7 gaps of 1, 8 values, and a word's overhang.
    MOST_FOR_A_WORD = 40

HEADER_BYTES = HEADER

cdef uint64_t KEYS[STRIPE_WORDS]
for index in range(STRIPE_WORDS):
    KEYS[index] = mix(index + 1)


def checksum(const uint8_t[::1] data):
    """64 bits that tell apart bytes of one length. They guard against accidents, not attackers."""
    return hash_bytes(&data[0], data.shape[0])


def encode(uint8_t[::1] kept, const uint8_t[::1] new, size_t width):
    """Make `kept` equal to `new`. Returns the delta, or None if that would be no smaller than `new`."""
    cdef size_t size = kept.shape[0], length = 0
    cdef uint64_t sums[2]
    check_width(size, width)
    if <size_t>new.shape[0] != size:
        raise ValueError(f"{size} bytes cannot be compared with {new.shape[0]}")
    room = np.empty(HEADER + size + MOST_FOR_A_WORD, np.uint8)
    cdef uint8_t[::1] out = room
    with nogil:
        sums[0] = hash_bytes(&kept[0], size)
        length = HEADER + list_changes(&kept[0], &new[0], size, width, &out[HEADER])
        if length < size:
            sums[1] = hash_bytes(&kept[0], size)
            memcpy(&out[0], sums, HEADER)
        else:
            memcpy(&kept[0], &new[0], size)
    return room[:length].copy() if length < size else None


def patch(uint8_t[::1] data, const uint8_t[::1] delta, size_t width):
    """Apply `delta`, but only to the bytes that it was made from. Returns whether `data` is now the new."""
    cdef size_t size = data.shape[0], length = delta.shape[0]
    cdef uint64_t sums[2]
    cdef uint64_t found
    check_width(size, width)
    if length < HEADER:
        return False
    memcpy(sums, &delta[0], HEADER)
    with nogil:
        found = hash_bytes(&data[0], size)
        if found == sums[0] and length > HEADER:
            apply_changes(&data[0], size // width, width, &delta[HEADER], &delta[0] + length)
            found = hash_bytes(&data[0], size)
    return found == sums[1]


cdef int check_width(size_t size, size_t width) except -1:
    if width not in (1, 2, 4, 8) or size % width:
        raise ValueError(f"{size} bytes are not values of {width} bytes")
    return 0


cdef inline uint64_t load(const uint8_t* place, size_t size) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, place, size)
    return word


cdef inline uint64_t mix(uint64_t word) noexcept nogil:
    """SplitMix64."""
    word *= 0x9E3779B97F4A7C15ULL
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ULL
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBULL
    return word ^ (word >> 31)


cdef inline uint64_t hash_stripe(const uint8_t* data, uint64_t earlier) noexcept nogil:
    """NH, as in VMAC: one wide multiplication for 16 bytes."""
    cdef uint128_t even = 0, odd = 0
    cdef int at
    for at in range(0, STRIPE_WORDS, 4):
        even += <uint128_t>keyed(data, at) * keyed(data, at + 1)
        odd += <uint128_t>keyed(data, at + 2) * keyed(data, at + 3)
    even += odd
    return mix(mix(earlier + <uint64_t>even) + <uint64_t>(even >> 64))


cdef inline uint64_t keyed(const uint8_t* data, size_t word) noexcept nogil:
    return load(data + 8 * word, 8) + KEYS[word]


cdef uint64_t hash_bytes(const uint8_t* data, size_t size) noexcept nogil:
    cdef uint8_t last[STRIPE]
    cdef uint64_t result = size
    while size >= STRIPE:
        result = hash_stripe(data, result)
        data, size = data + STRIPE, size - STRIPE
    memset(last, 0, STRIPE)
    memcpy(last, data, size)
    return hash_stripe(last, result)


cdef struct Changes:
    uint8_t* end
    size_t next_value
    int log_width


cdef size_t list_changes(
    uint8_t* kept, const uint8_t* new, size_t size, size_t width, uint8_t* out
) noexcept nogil:
    """Updates `kept` on the way. Returns the bytes written, and gives up once those reach `size`."""
    cdef Changes changes = Changes(out, 0, trailing_zeros(width))
    cdef size_t at = 0, tail = size % 8
    cdef uint64_t word, flipped
    while at + 8 <= size:
        word = load(new + at, 8)
        flipped = word ^ load(kept + at, 8)
        if flipped:
            memcpy(kept + at, &word, 8)
            list_word(&changes, at, word, flipped)
            if changes.end >= out + size:
                return size
        at += 8
    word = load(new + at, tail)
    list_word(&changes, at, word, word ^ load(kept + at, tail))
    memcpy(kept + at, &word, tail)
    return changes.end - out


cdef inline void list_word(Changes* changes, size_t at, uint64_t word, uint64_t flipped) noexcept nogil:
    cdef int bits = 8 << changes.log_width, shift
    cdef size_t value, gap
    cdef uint64_t new_bits
    while flipped:
        shift = trailing_zeros(flipped) & -bits
        value = (at + shift // 8) >> changes.log_width
        gap, changes.next_value = value - changes.next_value, value + 1
        while gap >= 0x80:
            changes.end[0] = <uint8_t>gap | 0x80
            changes.end, gap = changes.end + 1, gap >> 7
        changes.end[0], new_bits = <uint8_t>gap, word >> shift
        memcpy(changes.end + 1, &new_bits, 8)
        changes.end += 1 + bits // 8
        flipped &= ~(~0ULL >> (64 - bits) << shift)


cdef void apply_changes(
    uint8_t* data, size_t count, size_t width, const uint8_t* change, const uint8_t* end
) noexcept nogil:
    """Stops at a change that makes no sense, which the checksum then shows."""
    cdef size_t value = 0, gap
    cdef int shift
    while change < end:
        gap = shift = 0
        while change < end - 1 and change[0] >= 0x80 and shift < 56:
            gap |= <size_t>(change[0] & 0x7F) << shift
            change, shift = change + 1, shift + 7
        gap |= <size_t>change[0] << shift
        if gap >= count - value or <size_t>(end - change) <= width:
            return
        value += gap
        if width == 2:  # a size that the compiler knows saves a call
            memcpy(data + 2 * value, change + 1, 2)
        else:
            memcpy(data + width * value, change + 1, width)
        change, value = change + 1 + width, value + 1
