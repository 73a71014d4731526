"""Spans and pooled scratch space."""

import gc
import weakref

import numpy as np
import pytest

from aiocoll_transports.devices.span import Pool, Span

LIKE = Span.of(np.empty(0, np.float32))


def values(spans):
    return [span.array.tolist() for span in spans]


def test_a_span_is_a_flat_view_that_keeps_its_memory():
    array = np.arange(6, dtype=np.int16).reshape(2, 3).copy()
    span = Span.of(array)
    assert (len(span), span.nbytes, span.itemsize, span.dtype) == (6, 12, 2, np.int16)
    view, alive = span[2:5].array, weakref.ref(array)
    view[0] = -1
    assert array[0, 2] == -1
    del array, span
    gc.collect(0)
    assert alive() is not None
    del view
    assert alive() is None


def test_slices_are_those_of_numpy():
    array, bounds = np.arange(5), [None, -(2**70), -6, -1, 0, 2, 5, 6, 2**70]
    for start in bounds:
        for stop in bounds:
            assert Span.of(array)[start:stop].array.tolist() == array[start:stop].tolist()


def test_parts_of_a_read_only_span_are_read_only():
    span = Span.of(np.frombuffer(bytes(8), np.uint8))
    for part in span[1:], *span.split(2), *span.cut([3]), *span.segments(2):
        assert not part.writable
        assert not part.array.flags.writeable


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_split_and_segments(count):
    array = np.arange(count, dtype=np.int32)
    span = Span.of(array)
    for parts in 1, 3, 13:
        assert values(span.split(parts)) == [part.tolist() for part in np.array_split(array, parts)]
    for max_bytes, most in (0, 1), (3, 1), (16, 4), (19, 4), (48, 12):
        assert values(span.segments(max_bytes)) == values(span.split(max(1, -(-count // most))))


def test_cut():
    assert values(Span.of(np.arange(5)).cut([2, 0, 3])) == [[0, 1], [], [2, 3, 4]]


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda span: Span.of(span.array[::2]), ValueError),
        (lambda span: Span.of(span.array.astype(object)), TypeError),
        (lambda span: span[0], TypeError),
        (lambda span: span[::2], ValueError),
        (lambda span: span.split(0), ValueError),
        (lambda span: span.cut([3, 3]), ValueError),
        (lambda span: span.cut([-1]), ValueError),
        (lambda span: Pool(64).take(span, -1), ValueError),
    ],
)
def test_misuse_is_refused(misuse, error):
    with pytest.raises(error):
        misuse(Span.of(np.arange(5)))


def test_pieces_of_a_pool_never_overlap_even_past_its_size():
    pool, counts = Pool(1024), [0, 1, 16, 17, 100, 64, 256, 1000, 3]
    spans = [pool.take(LIKE, count) for count in counts]
    for index, span in enumerate(spans):
        span.array[:] = index
    assert values(spans) == [[index] * count for index, count in enumerate(counts)]
    assert 0 < pool.used <= 1024


def test_a_block_goes_back_only_with_its_last_view():
    pool = Pool(1024)
    view = pool.take(LIKE, 16)[4:].array
    other = pool.take(LIKE, 16)
    assert not np.shares_memory(view, other.array)
    address = view.ctypes.data
    del view
    assert pool.take(LIKE, 16)[4:].array.ctypes.data == address
    assert pool.used == 128


def test_an_idle_pool_is_cut_anew_for_another_size():
    pool = Pool(1024)
    address = pool.take(LIKE, 1).array.ctypes.data
    assert pool.take(LIKE, 256).array.ctypes.data == address
    assert pool.used == 1024
