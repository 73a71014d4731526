"""Sizes and durations, as people type them."""

import contextlib
import math
import operator
import re
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any, SupportsIndex

import msgspec
import numpy as np

_NUMBER = r"(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-zµμ]*)")
# What separates the terms of "1h30m" or "1 hour, and 30 minutes".
_BETWEEN_TERMS = re.compile(r"(?<=[a-z])(?<![\d.]e)(?:,?\s+and\s+|,?\s*)(?=[\d.])")
# The days are as Slurm, Python or pandas writes them.
_CLOCK = re.compile(r"(?:(\d+)(?:-|\s*days?,?\s+))?(\d+):([0-5]?\d)(?::([0-5]?\d(?:\.\d+)?))?")
_LONGEST_TEXT = 64
_LARGEST_SIZE = 2**63 - 1

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    unit: seconds
    for seconds, units in {
        1e-9: ("ns", "nsec", "nanosecond", "nanoseconds"),
        1e-6: ("us", "µs", "μs", "microsecond", "microseconds"),
        1e-3: ("ms", "msec", "millisecond", "milliseconds"),
        1: ("", "s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for unit in units
}
_NUMPY_SECONDS = {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1, "generic": 1} | {
    unit: Fraction(1, 1000**power) for power, unit in enumerate(("ms", "us", "ns", "ps", "fs", "as"), start=1)
}
_NO_LIMIT = ("inf", "infinite", "infinity", "unlimited")


class _AmbiguousError(ValueError):
    """Says why a duration has more than one reading."""


def plain(value: Any) -> object:
    """Python's own value for a NumPy scalar or a 0-d array. A NumPy time stays, as it would lose its unit."""
    if isinstance(value, np.ndarray):
        value = value[()]
    elif hasattr(value, "__dlpack__") and getattr(value, "ndim", None) == 0:
        return value.item()
    is_number = isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64)
    return value.item() if is_number else value


def whole_number(value: object) -> int | None:
    """The value of an integer of any library. None for anything else, such as a truth value or a time."""
    value = plain(value)
    if isinstance(value, SupportsIndex) and not isinstance(value, bool | np.timedelta64):
        with contextlib.suppress(TypeError):  # Arrays have `__index__`, whatever their shape.
            return operator.index(value)
    return None


def parse_size(value: object, argument: str = "size") -> int:
    """Bytes, from a number or from text such as `4194304`, `4M`, `4MiB` or `4 mb`. All units are binary."""
    problem = f"{argument}={value!r:.80} is not a size; give whole bytes, or text such as '256K' or '4MiB'"
    size: float
    if isinstance(value, str):
        number, unit = _split(value)
        if unit not in _BYTES:
            raise ValueError(problem)
        size = (int(number) if number.isdigit() else float(number)) * _BYTES[unit]
    elif (whole := whole_number(value)) is not None:
        size = whole
    elif isinstance(value := plain(value), float):
        size, unit = value, ""
    else:
        raise TypeError(problem)
    # "0.1M" is rounded down to a byte; half a byte is a mistake.
    if not 0 <= size <= _LARGEST_SIZE or (size != int(size) and _BYTES[unit] == 1):
        raise ValueError(problem)
    return int(size)


def parse_duration(value: object, argument: str = "duration") -> float:
    """Seconds, from a number, a time span or text such as `30s`, `1h30m`, `00:10:00`, `PT10M` or `inf`."""
    if type(value) is float and value >= 0:  # Most calls' timeout.
        return value
    try:
        seconds = _seconds(value if type(value) is int else plain(value))
    except _AmbiguousError as error:
        raise ValueError(f"{argument}={value!r:.80} is ambiguous: {error}") from None
    if seconds is not None and seconds >= 0:
        return seconds
    raise (TypeError if seconds is None else ValueError)(
        f"{argument}={value!r:.80} is not a duration; "
        "give seconds, a timedelta, or text such as '30s', '500ms', '1h30m', '00:10:00' or 'inf'"
    )


def _seconds(value: object) -> float | None:
    """None for the wrong type, and NaN for a value that is no duration."""
    if isinstance(value, str):
        return _read_duration(value.strip().lower()) if len(value.strip()) <= _LONGEST_TEXT else math.nan
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, np.timedelta64):  # It passes for an integer.
        unit, multiple = np.datetime_data(value.dtype)
        if np.isnat(value):
            return math.nan
        if unit not in _NUMPY_SECONDS:
            raise _AmbiguousError("months and years differ in length; give days")
        return float(int(value.astype(np.int64)) * multiple * _NUMPY_SECONDS[unit])
    if isinstance(value, bool) or not isinstance(value, int | Real | Decimal):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.nan


def _read_duration(text: str) -> float:
    if text in _NO_LIMIT:
        return math.inf
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = clock.groups()
        if days is None and seconds is None:
            raise _AmbiguousError(f"write '{hours}h{minutes}m' or '{hours}m{minutes}s'")
        return ((int(days or 0) * 24 + int(hours)) * 60 + int(minutes)) * 60 + float(seconds or 0)
    if re.match(r"p[\d.dwy]*[my]", text):
        raise _AmbiguousError("months and years differ in length; give days, or minutes as in 'PT10M'")
    if text.startswith("p"):
        try:
            return msgspec.convert(text, timedelta).total_seconds()
        except msgspec.ValidationError:
            return math.nan
    numbers, units = zip(*map(_split, _BETWEEN_TERMS.split(text)), strict=True)
    if not _SECONDS.keys() >= set(units):
        return math.nan
    if len(units) > 1 and not units[-1]:
        raise _AmbiguousError("give the last number a unit too, as in '1h30m'")
    scales = [_SECONDS[unit] for unit in units]
    if any(first <= second for first, second in pairwise(scales)):
        return math.nan
    return sum(float(number) * scale for number, scale in zip(numbers, scales, strict=True))


def _split(text: str) -> tuple[str, str]:
    """The number and the unit in `text`. If it has another form, the unit is one that no table holds."""
    text = text.strip().lower()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
    return (match[1].replace("_", ""), match[2]) if match else ("", "?")
