"""The compiled deltas and checksums."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll._reshard import deltas

WIDTHS = st.sampled_from([1, 2, 4, 8])


def versions(seed, count, width, fraction):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 256, (count, width), np.uint8)
    new, changed = old.copy(), np.flatnonzero(rng.random(count) < fraction)
    new[changed, rng.integers(0, width, len(changed))] ^= rng.integers(1, 256, len(changed), np.uint8)
    return old.ravel(), new.ravel(), changed


@settings(deadline=None, max_examples=200)
@given(st.integers(0, 999), st.integers(1, 40_000), WIDTHS, st.sampled_from([0, 1e-4, 0.02, 0.5, 0.7, 1]))
def test_a_delta_is_lossless_and_has_the_size_of_its_gaps(seed, count, width, fraction):
    old, new, changed = versions(seed, count, width, fraction)
    gaps = np.diff(changed, prepend=-1) - 1
    size = deltas.HEADER_BYTES + sum(max(1, -(-int(gap).bit_length() // 7)) + width for gap in gaps)
    delta = deltas.encode(kept := old.copy(), new, width)
    assert np.array_equal(kept, new)
    if size >= len(new):
        assert delta is None
    else:
        assert len(delta) == size
        for _ in range(2):  # a second time changes nothing
            assert deltas.patch(old, delta, width)
            assert np.array_equal(old, new)


def test_bits_are_compared_and_not_values():
    old = np.array([0.0, np.nan] * 50, np.float32)
    new = old.copy()
    new[0] = -0.0
    assert len(deltas.encode(old.view(np.uint8), new.view(np.uint8), 4)) == deltas.HEADER_BYTES + 5


def test_a_wrong_base_is_left_alone_wherever_it_differs():
    old, new, _ = versions(0, 1300, 2, 0.02)
    delta = deltas.encode(old.copy(), new, 2)
    for place in range(len(old)):
        wrong = old.copy()
        wrong[place] ^= 1 << place % 8
        assert not deltas.patch(patched := wrong.copy(), delta, 2)
        assert np.array_equal(patched, wrong)


def test_the_checksum_depends_on_where_values_lie():
    sums = set()
    for place in range(0, 4096, 8):
        data = np.zeros(4096, np.uint8)
        data[place] = 1
        sums.add(deltas.checksum(data))
    assert len(sums) == 512


@settings(deadline=None)
@given(st.binary(max_size=40), WIDTHS)
def test_a_garbled_delta_writes_nothing_outside_and_is_noticed(garbage, width):
    old, new, _ = versions(0, 64, width, 0.1)
    memory = np.pad(old, 64)
    header = deltas.encode(old, new, width)[: deltas.HEADER_BYTES]
    assert not deltas.patch(memory[64:-64], np.append(header, np.frombuffer(garbage, np.uint8)), width)
    assert not memory[:64].any()
    assert not memory[-64:].any()


@pytest.mark.parametrize(("kept", "new", "width"), [(8, 16, 2), (9, 9, 2), (9, 9, 3)])
def test_lengths_are_checked(kept, new, width):
    with pytest.raises(ValueError, match="bytes"):
        deltas.encode(np.zeros(kept, np.uint8), np.zeros(new, np.uint8), width)
