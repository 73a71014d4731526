import math
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pytest

from aiocoll._settings import readers
from aiocoll._settings.units import parse_duration, parse_size


@pytest.mark.parametrize(
    "value",
    [
        4194304,
        4194304.0,
        np.int64(4194304),
        "4194304",
        "4_194_304",
        "4M",
        "4MiB",
        " 4 mb\n",
        "4096k",
        "4Mi",
        np.float32(4194304),
    ],
)
def test_spellings_of_four_mebibytes(value):
    size = parse_size(value)
    assert (size, type(size)) == (4 << 20, int)


def test_fractions_and_large_sizes_are_exact():
    assert [parse_size(text) for text in ("1.5K", ".5g", "0.1k", "1e3", "0")] == [1536, 1 << 29, 102, 1000, 0]
    assert parse_size(str(2**63 - 1)) == 2**63 - 1


@pytest.mark.parametrize(
    "value", ["", "M", "-1", -1, "4 MM", "1,5M", "1.5", 1.5, "inf", math.inf, math.nan, "1e999", "9" * 5000]
)
def test_bad_sizes(value):
    with pytest.raises(ValueError, match=r"^chunk_size=.{1,80} is not a size.*'4MiB'"):
        parse_size(value, "chunk_size")


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (30, 30),
        (np.float32(0.5), 0.5),
        ("30", 30),
        ("30S", 30),
        ("500ms", 0.5),
        (" 2 min ", 120),
        ("1.5 hours", 5400),
        ("1e-3", 0.001),
        (timedelta(minutes=1), 60),
        ("Inf", math.inf),
        (math.inf, math.inf),
        ("UNLIMITED", math.inf),
        ("1h30m", 5400),
        ("1H 30M 15.5S", 5415.5),
        ("1 hour, 1 minute and 30 seconds", 3690),
        ("1minute30s", 90),
        ("1m1e1s", 70),
        ("1.e3", 1000),
        ("2d12h", 216000),
        ("1s500ms", 1.5),
        ("00:10:00", 600),
        ("48:00:00.5", 172800.5),
        ("1-12:00:00", 129600),
        ("1-12:30", 131400),
        (str(timedelta(days=2, minutes=10)), 173400),
        ("0 days 00:10:00", 600),
        ("PT10M", 600),
        ("p1dt0.5s", 86400.5),
        (Decimal("1.5"), 1.5),
        (np.array(1.5), 1.5),
        (np.timedelta64(3 * 10**9, "ns"), 3),
        (np.array(3 * 10**9, "m8[ns]"), 3),
        (np.timedelta64(6, "500ms"), 3),
        (np.timedelta64(3), 3),
        (np.timedelta64(2**62, "D"), 2**62 * 86400),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value",
    [
        "",
        "soon",
        "nan",
        math.nan,
        -1,
        "-1s",
        "3 weeks",
        timedelta(-1),
        10**400,
        np.timedelta64("NaT"),
        np.timedelta64("NaT", "ns"),
        np.timedelta64(-1, "ns"),
        "30m1h",
        "1m1m",
        "1,5s",
        "1 000",
        "1h-5m",
        "5-10",
        "00:61:00",
        "1:2:3:4",
        "P",
        "PT",
        "-PT1S",
        "1s" * 5000,
    ],
)
def test_bad_durations(value):
    with pytest.raises(ValueError, match=r"^timeout=.* is not a duration.*'30s'"):
        parse_duration(value, "timeout")


@pytest.mark.parametrize("unit", ["W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"])
def test_every_unit_of_numpy(unit):
    span = np.timedelta64(3, unit)
    expected = 3e-18 if unit == "as" else span / np.timedelta64(1, "s")  # NumPy overflows there.
    assert parse_duration(span) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("10:30", "'10h30m' or '10m30s'"),
        ("1h30", "a unit"),
        ("P10M", "'PT10M'"),
        ("P1Y", "give days"),
        (np.timedelta64(1, "M"), "give days"),
        (np.timedelta64(1, "Y"), "give days"),
    ],
)
def test_ambiguous_durations(value, advice):
    with pytest.raises(ValueError, match=f"^timeout=.* is ambiguous.*{advice}"):
        parse_duration(value, "timeout")


COUNTERS = [parse_size, readers.integer(0), lambda value, name: readers.ports(value, name)[0].start]


@pytest.mark.parametrize("parse", [*COUNTERS, parse_duration])
def test_numbers_of_array_libraries(parse):
    torch = pytest.importorskip("torch")
    for value in np.uint8(7), np.array(7), torch.tensor(7):
        assert parse(value, "limit") == 7
    with pytest.raises(TypeError, match=r"^limit="):
        parse(torch.tensor(True), "limit")


@pytest.mark.parametrize("parse", COUNTERS)
@pytest.mark.parametrize("value", [np.timedelta64(7, "ns"), np.array(7, "m8[ns]"), timedelta(7)])
def test_a_time_is_no_count(parse, value):
    with pytest.raises(TypeError, match=r"^limit="):
        parse(value, "limit")


@pytest.mark.parametrize("parse", [*COUNTERS, parse_duration])
@pytest.mark.parametrize(
    "value", [True, np.True_, np.array(True), None, b"1", [[1]], np.ones(2, int), np.datetime64(7, "ns"), 1j]
)
def test_wrong_types(parse, value):
    with pytest.raises(TypeError, match=r"^limit="):
        parse(value, "limit")
