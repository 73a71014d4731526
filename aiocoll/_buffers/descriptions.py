"""An array's type and shape as text, for signatures and for a receiver that must allocate.

    float32[3,4]    bfloat16[]    >int16[8]    U5[2]    datetime64[ns][7]    torch.uint4[6]
    {"names":["x","n"],"formats":[["float32",[3]],"int8"],"offsets":[0,12],"itemsize":13}[100]

`>` marks big-endian data, whatever the host. A layout has one spelling, so ranks can compare the text.
"""

import functools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiocoll_transports.devices.dtypes import STAND_INS, at_hand

MAX_TEXT = 256 * 1024
MAX_BYTES = 2**48

_SHAPE = re.compile(r"([0-9]{1,15}(,[0-9]{1,15}){0,63})?\]")
_NUMBER = re.compile(r"bool|(u?int|b?float|b?complex)[0-9]{1,3}(_[a-z0-9]{1,16})?")
_SIZED = re.compile(r"[SUV][0-9]{1,10}|(datetime|timedelta)64(\[([1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?")

# `dtype.name` takes microseconds. This holds only types without parameters, so it stays small.
_spellings: dict[np.dtype[Any], str] = {dtype: name for name, dtype in STAND_INS.items()}


def describe(dtype: np.dtype[Any], shape: Iterable[int]) -> str:
    """The text for an array of this type and shape, such as `float32[3,4]`."""
    spelling = _spellings.get(dtype)
    if spelling is None:
        if dtype.subdtype:
            return describe(dtype.subdtype[0], (*shape, *dtype.shape))
        spelling = _spell(dtype)
    return f"{spelling}[{','.join(map(str, shape))}]"


def parse(text: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The inverse of `describe`, for untrusted text: anything that it would not write is a ValueError."""
    try:
        if len(text) > MAX_TEXT:
            raise ValueError(f"it is longer than {MAX_TEXT} characters")
        spelling, _, lengths = text.rpartition("[")
        if not _SHAPE.fullmatch(lengths):
            raise ValueError("it must end in a shape of at most 64 lengths, none negative, such as [3,4]")
        shape = tuple(int(length) for length in lengths[:-1].split(",") if length)
        dtype = (
            at_hand(spelling)
            if spelling in STAND_INS
            else _decode(json.loads(spelling) if spelling.startswith("{") else spelling)
        )
        if math.prod(filter(None, (dtype.itemsize, *shape))) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        if describe(dtype, shape) != text:
            raise ValueError("it is not in the standard spelling")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"{text[:80]!r} does not describe an array: {str(error)[:120]!r}") from None
    return dtype, shape


def number_type(name: str) -> np.dtype[Any]:
    """The type called `name`, such as `int8` or `bfloat16`, or its stand-in; else a TypeError."""
    return at_hand(name) if name in STAND_INS else _number_type(name)


@functools.lru_cache(maxsize=128)
def _number_type(name: str) -> np.dtype[Any]:
    if _NUMBER.fullmatch(name):
        if hasattr(np, name):
            return np.dtype(name)
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            scalar_type: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(scalar_type)
    raise TypeError(f"there is no number type {name:.40}")


def _spell(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        raise TypeError(f"{dtype} holds Python objects, which mean nothing to another process")
    encoded = _encode(dtype)
    spelling = encoded if isinstance(encoded, str) else json.dumps(encoded, separators=(",", ":"))
    if len(spelling) > MAX_TEXT - 1024:
        raise ValueError(f"the type takes {len(spelling)} characters to describe; send fewer fields at once")
    if dtype.isbuiltin and dtype.kind not in "mM":
        _spellings[dtype] = spelling
    return spelling


def _encode(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_encode(dtype.subdtype[0]), dtype.shape]
    if dtype.fields is not None and dtype.kind == "V":
        names = dtype.names or ()
        fields: list[tuple[Any, ...]] = [(*dtype.fields[name], None) for name in names]
        record = {
            "names": names,
            "formats": [_encode(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
        titles = [field[2] for field in fields]
        return record | {"titles": titles} if any(title is not None for title in titles) else record
    order = ">" if dtype.str[0] == ">" and dtype.itemsize > 1 else ""
    return order + (dtype.str[1:] if issubclass(dtype.type, np.flexible) else dtype.name)


def _decode(encoded: Any) -> np.dtype[Any]:
    if isinstance(encoded, str):
        name = encoded.removeprefix(">")
        dtype = np.dtype(name) if _SIZED.fullmatch(name) else _number_type(name)
        big_endian = name != encoded
        return dtype.newbyteorder() if big_endian == np.little_endian else dtype
    if isinstance(encoded, list):
        base, shape = encoded
        return np.dtype((_decode(base), tuple(shape)))
    record = encoded | {"formats": [_decode(field) for field in encoded["formats"]]}
    for field, offset in zip(record["formats"], record["offsets"], strict=True):
        if not 0 <= offset <= record["itemsize"] - field.itemsize:
            raise ValueError("a field lies outside its record")
    structured: np.dtype[Any] = np.dtype(record)
    return structured
