import contextlib
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aiocoll._buffers.descriptions import describe, parse

EXTENSIONS = [
    kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)
]
DISTINCT = [
    *EXTENSIONS,
    *("?", "i1", "u1", "<i2", ">i2", "u8", "f2", "f4", ">f4", "f8", "c8", "V1", "V2", "S2", "U2", ">U2"),
    *("M8", "M8[s]", "M8[ns]", ">M8[ns]", "M8[25us]", "m8[s]", "m8[D]"),
    np.dtype(ml_dtypes.bfloat16).newbyteorder(),
    [],
    [("x", "f4"), ("y", "i1")],
    [("y", "f4"), ("x", "i1")],
    [(("title", "x"), "f4"), ("y", "i1")],
    np.dtype([("x", "f4"), ("y", "i1")], align=True),
    {"names": ["x", "y"], "formats": ["f4", "i1"], "offsets": [1, 0]},
    [('é["\x1b\n', ml_dtypes.bfloat16, (2, 3)), ("inner", [("when", ">M8[D]")], (2,))],
]


def record(formats, offsets=(0,), itemsize=8, **more):
    fields = {"names": ["x"], "formats": formats, "offsets": offsets, "itemsize": itemsize, **more}
    return json.dumps(fields, separators=(",", ":")) + "[1]"


@pytest.mark.parametrize(
    ("dtype", "shape", "text"),
    [
        ("<f4", (3, 4), "float32[3,4]"),
        (ml_dtypes.bfloat16, (), "bfloat16[]"),
        (">i2", (0,), ">int16[0]"),
        (np.longlong, (2**32,), "int64[4294967296]"),
        ("<M8[ns]", (7,), "datetime64[ns][7]"),
        ([("x", "<f8")], (1,), record(["float64"])),
    ],
)
def test_spelling(dtype, shape, text):
    assert describe(np.dtype(dtype), shape) == text
    assert parse(text) == (np.dtype(dtype), shape)


def test_different_types_have_different_plain_text_and_come_back():
    dtypes = [np.dtype(dtype) for dtype in DISTINCT]
    texts = [describe(dtype, (2, 0)) for dtype in dtypes]
    assert len(set(texts)) == len(dtypes)
    assert all(text.isascii() and text.isprintable() for text in texts)
    assert [parse(text) for text in texts] == [(dtype, (2, 0)) for dtype in dtypes]


@pytest.mark.slow
@settings(max_examples=60, deadline=None)
@given(arrays.nested_dtypes(max_leaves=4), arrays.array_shapes(min_dims=0, min_side=0), st.data())
def test_any_type_comes_back_and_damaged_text_is_refused_or_means_what_it_says(dtype, shape, data):
    text = describe(dtype, shape)
    assert parse(text) == (dtype, shape)
    at = data.draw(st.integers(0, len(text)))
    damaged = text[:at] + data.draw(st.text('[]{}",:-09O>.', max_size=2)) + text[at + 1 :]
    with contextlib.suppress(ValueError):
        assert describe(*parse(damaged)) == damaged


@pytest.mark.parametrize(
    "text",
    [
        *("", "float32", "[3]", "float32[3", "float32[3]\n", "float32[3,]", "float32[03]", "float32[٣]"),
        *("float32[-1]", "float32[1e3]", "float32[99999999,99999999]", "V0[0,99999999,99999999]"),
        *("object[1]", "O[1]", "T[1]", "f4[1]", "float33[1]", "finfo[1]", ">int8[1]", "S9999999999[1]"),
        *("datetime64[0s][1]", "datetime64[xx][1]", "\x1b[2J[1]", "{}[1]", "{[1]"),
        "int8[" + ",".join(["1"] * 65) + "]",
        record(["object"]),
        record([["object", [1]]]),
        record([["int8", [-1]]]),
        record([["int8", [2**40]]], itemsize=2**40),
        record([None]),
        record(["int64"], offsets=[1]),
        record(["int64"], offsets=[2**31 - 1]),
        record(["int64"], offsets=[-8]),
        record(["int64"], itemsize=10**30),
        record(["int64"], metadata={}),
        '{"formats":' + "[" * 100_000,
        '{"formats":' + "[" * 100_000 + "1]",
        "x" * 1_000_000 + "[1]",
    ],
    ids=lambda text: ascii(text[:70]),
)
def test_bad_text(text):
    with pytest.raises(ValueError, match="does not describe an array") as caught:
        parse(text)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300


def test_what_could_not_be_parsed_is_not_described():
    with pytest.raises(TypeError, match="Python objects"):
        describe(np.dtype([("x", object)]), ())
    with pytest.raises(ValueError, match="fewer fields"):
        describe(np.dtype([("x" * 300_000, "i1")]), ())
