import array
import ctypes
import gc
import mmap
import subprocess
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from aiocoll._buffers import check_like, kind_of, made, view

SLICES = {
    "whole": lambda x: x,
    "column": lambda x: x[:, 1],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "new axis": lambda x: x[:, None, ::2],
    "0-d": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
}


def wrap_like(array, like):
    return made(check_like(like).wrap(array))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Padded(ctypes.Structure):
    _fields_ = (("flag", ctypes.c_int8), ("value", ctypes.c_double))


class Subclass(np.ndarray):
    pass


class Producer:
    """Offers DLPack and nothing else."""

    def __init__(self, inner, device=(1, 0)):
        self.inner, self.device = inner, device

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


@pytest.mark.parametrize("cut", [*SLICES.values(), lambda x: x[::-1, ::-1]], ids=[*SLICES, "reversed"])
@pytest.mark.parametrize("kind", [lambda x: x, lambda x: x.view(Subclass), memoryview, Producer])
def test_views_share_memory_and_strides(kind, cut):
    matrix, expected = np.arange(12.0).reshape(3, 4), np.arange(12.0).reshape(3, 4)
    seen = view(kind(cut(matrix)), "buf", writable=True)
    assert (type(seen), seen.shape) == (np.ndarray, cut(matrix).shape)
    seen += 100
    cut(expected)[...] += 100
    np.testing.assert_array_equal(matrix, expected)


@pytest.mark.parametrize(
    ("make", "dtype", "shape"),
    [
        (lambda: bytearray(5), "u1", (5,)),
        (bytearray, "u1", (0,)),
        (lambda: array.array("f", [0, 0]), "f4", (2,)),
        (lambda: mmap.mmap(-1, 16), "u1", (16,)),
        (ctypes.c_int16 * 3 * 2, "i2", (2, 3)),
        (ctypes.c_double, "f8", ()),
        (Padded * 2, np.dtype([("flag", "i1"), ("value", "f8")], align=True), (2,)),
    ],
)
def test_buffer_protocol(make, dtype, shape):
    obj = make()
    seen = view(obj, "buf", writable=True)
    assert (seen.dtype, seen.shape) == (dtype, shape)
    seen.reshape(-1).view("u1")[:] = 7
    assert bytes(obj) == b"\7" * seen.nbytes


def test_a_bytearray_cannot_be_resized_under_its_view():
    data = bytearray(b"abc")
    seen = view(data, "buf", writable=False)
    with pytest.raises(BufferError):
        data.clear()
    assert seen.tobytes() == b"abc"


@pytest.mark.parametrize(
    ("obj", "error", "message"),
    [
        (b"abc", ValueError, r"\(bytes of uint8\[3\]\) is read-only.*bytearray\(out\)"),
        (np.frombuffer(bytes(8), "f4"), ValueError, r"float32\[2\]\) is read-only.*np.array\(out\)"),
        (Producer(np.frombuffer(bytes(8), "f4")), ValueError, "read-only"),
        (np.broadcast_arrays(np.ones(3), np.ones((2, 3)))[0], ValueError, r"strides \(0, 8\).*share memory"),
        (sliding_window_view(np.ones(5), 2, writeable=True), ValueError, "share memory"),
        (1.5, TypeError, r"=1.5 is a scalar.*np.array\(out\)"),
        (np.float32(2), TypeError, "is a scalar"),
    ],
)
def test_inputs_that_cannot_be_outputs(obj, error, message):
    assert view(obj, "buf", writable=False).size > 0
    with pytest.raises(error, match=f"^out.*{message}"):
        view(obj, "out", writable=True)


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (np.array([None]), "Python objects.*astype"),
        (np.zeros(1, [("a", "i4"), ("b", [("c", object)])]), "Python objects"),
        (np.array(["text"], np.dtypes.StringDType()), "Python objects"),
        ((ctypes.py_object * 2)(), "objects?"),
        (2**100, "Python objects"),
        ([np.ones(2)] * 3, "list of 3 items.*Replicas.*allreduce_many"),
        ((1, 2), "tuple.*Replicas.*allreduce_many"),
        ({"w": np.ones(2)}, "dict.*Replicas.*allreduce_many"),
        (np.ma.array([1, 2], mask=[0, 1]), r"masked.*buf.filled"),
        (Producer(None, device=(10, 0)), "GPU.*copy it to the host"),
        (None, "=None cannot be used as a buffer.*NumPy array"),
        ("text", "='text' cannot be used as a buffer"),
    ],
)
def test_what_is_not_a_buffer(obj, message):
    with pytest.raises(TypeError, match=f"^buf.*{message}"):
        view(obj, "buf", writable=False)


@pytest.mark.parametrize("cut", SLICES.values(), ids=SLICES)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int64", "bool", "complex64"])
def test_tensors_there_and_back(torch, name, cut):
    tensor = cut(torch.arange(12).reshape(3, 4).to(getattr(torch, name)))
    seen = view(tensor, "buf", writable=True)
    assert (seen.dtype.name, seen.shape, seen.tolist()) == (name, tensor.shape, tensor.tolist())
    seen[...] = 0
    assert not np.any(tensor.tolist())

    result = np.zeros(seen.shape, seen.dtype)
    wrapped = wrap_like(result, tensor)
    result[...] = 1
    assert (wrapped.dtype, wrapped.shape, wrapped.tolist()) == (tensor.dtype, tensor.shape, result.tolist())


def test_a_parameter_is_written_in_place_and_stays_resizable(torch):
    parameter = torch.nn.Parameter(torch.zeros(2))
    view(parameter, "buf", writable=True)[:] = 3
    assert parameter.tolist() == [3, 3]
    assert parameter.untyped_storage().resizable()
    assert view(torch.empty(0, 3), "buf", writable=True).shape == (0, 3)


def test_a_view_keeps_a_tensors_memory_alive_and_no_longer(torch):
    memory = np.ones(4)
    alive = weakref.ref(memory)
    tensor = torch.from_numpy(memory)
    seen = view(tensor, "buf", writable=True)
    tensor.data = torch.zeros(1, dtype=torch.float64)
    del memory
    gc.collect()
    assert alive() is not None
    del seen
    assert alive() is None


def test_lazy_tensors_are_read_by_value_and_not_written(torch):
    conjugated = torch.tensor([1 + 2j]).conj()
    for tensor, values in ((conjugated, [1 - 2j]), (conjugated.imag, [-2])):
        assert view(tensor, "buf", writable=False).tolist() == values
        with pytest.raises(ValueError, match=r"^buf.*resolve_conj"):
            view(tensor, "buf", writable=True)
    with pytest.raises(ValueError, match="share memory"):
        view(torch.ones(1).expand(3), "buf", writable=True)


def test_tensors_without_plain_host_memory(torch):
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    for tensor, message in [
        (torch.ones(2, device="meta"), r"on meta.*buf.cpu\(\)"),
        (torch.ones(2).to_sparse(), r"sparse_coo.*buf.to_dense\(\)"),
        (torch.empty(2, dtype=torch.uint8).view(torch.quint8), "torch.quint8"),
        (freed, "no memory"),
    ]:
        with pytest.raises(TypeError, match=f"^buf.*{message}"):
            view(tensor, "buf", writable=False)


@pytest.mark.parametrize("producer", [Producer, OldProducer])
@pytest.mark.parametrize("name", ["bfloat16", "uint16"])
def test_bfloat16_over_dlpack(torch, producer, name):
    tensor = torch.arange(6).to(getattr(torch, name))[::2]
    seen = view(producer(tensor), "buf", writable=False)
    assert (seen.dtype.name, seen.tolist(), seen.ctypes.data) == (name, [0, 2, 4], tensor.data_ptr())

    library = SimpleNamespace(from_dlpack=lambda source: torch.from_dlpack(producer(source)))
    result = seen.copy()
    wrapped = wrap_like(result, SimpleNamespace(__array_namespace__=lambda: library))
    assert (wrapped.dtype, wrapped.tolist()) == (tensor.dtype, [0, 2, 4])
    assert wrapped.data_ptr() == result.ctypes.data


def test_like_may_be_a_type_or_a_module(torch):
    for like in (torch, "torch", " Torch ", torch.Tensor, torch.nn.Parameter(torch.ones(1))):
        assert type(wrap_like(np.ones(2), like)) is torch.Tensor
    for dtype in ("U1", ">f4", np.dtype(ml_dtypes.bfloat16).newbyteorder(), ml_dtypes.int4):
        with pytest.raises(TypeError, match=r"torch cannot hold the result.*like=numpy"):
            wrap_like(np.zeros(2, dtype), torch)


@pytest.mark.parametrize("like", [None, np, "numpy", np.str_("x"), np.ndarray, np.ones(1), np.float32(1)])
def test_ways_to_ask_for_numpy(like):
    result = np.ones(2)
    assert wrap_like(result, like) is result


@pytest.mark.parametrize("buf", [b"", bytearray(), 1, 2.5, np.str_("x"), memoryview(b""), Producer(None)])
def test_inputs_of_other_kinds_have_numpy_results(buf):
    result = np.ones(2)
    assert kind_of(buf).wrap(result) is result


def test_nothing_heavy_is_imported():
    script = """
import sys
from aiocoll._buffers import *
array = kind_of(bytearray()).wrap(view(bytearray(4), "buf", writable=True))
parse(describe(array.dtype, array.shape))
print(*{"torch", "ml_dtypes", "numpy.ma"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
