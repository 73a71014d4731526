"""`ctx.empty`: what it returns, how long that lives, and what happens when there is none to be had."""

import errno
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from aiocoll_transports.net import cgroups
from aiocoll_transports.shm import memfd
from aiocoll_transports.shm.heap import process_heap
from support import blocking, calls
from support.links import KiB, MiB
from support.shm import cell_bytes


@pytest.fixture
async def ctx():
    async with aiocoll.connect(size=1) as ctx:
        yield ctx


def reserved(heap):
    return 512 * os.fstat(heap.fileno()).st_blocks


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [(5, (5,)), ([2, 3], (2, 3)), (np.int8(4), (4,)), (np.array([1, 2]), (1, 2)), ((), ()), ((3, 0), (3, 0))],
)
def test_shapes_as_people_type_them(ctx, shape, lengths):
    array = ctx.empty(shape)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, lengths, np.float32)
    assert array.flags.c_contiguous & array.flags.writeable & array.flags.aligned


@pytest.mark.parametrize(
    ("dtype", "meant"),
    [
        ("f8", np.float64),
        (int, np.int64),
        (" Float16 ", np.float16),
        ("torch.int32", np.int32),
        ("bfloat16", ml_dtypes.bfloat16),
        (None, np.float32),
        ([("x", "i2"), ("y", "f4")], [("x", "i2"), ("y", "f4")]),
    ],
)
def test_types_as_people_type_them(ctx, dtype, meant):
    assert ctx.empty(3, dtype).dtype == np.dtype(meant)


def test_a_type_with_a_shape_adds_axes_as_in_numpy(ctx):
    array = ctx.empty(2000, (np.int32, 3))
    assert (array.shape, array.dtype) == ((2000, 3), np.int32)


def test_tensors(ctx):
    torch = pytest.importorskip("torch")
    for like in "torch", torch, torch.ones(1, dtype=torch.int8):
        tensor = ctx.empty(torch.Size([2, 3]), like=like)
        assert (type(tensor), tensor.shape, tensor.dtype) == (torch.Tensor, (2, 3), torch.float32)
    for dtype in torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2:
        assert ctx.empty(3, dtype, like="torch").dtype == dtype
    assert ctx.empty(3, torch.int16).dtype == np.int16


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"shape": -1}, ValueError, "negative length"),
        ({"shape": (2, 1.5)}, TypeError, "is not a shape"),
        ({"shape": "10"}, TypeError, "is not a shape"),
        ({"shape": 2, "dtype": 3}, TypeError, "dtype=3 is not a type"),
        ({"shape": 2, "dtype": "flaot32"}, TypeError, "is not a type"),
        ({"shape": 2, "dtype": object}, TypeError, "holds Python objects"),
        ({"shape": 2, "like": "pandas"}, ValueError, "names no kind of array"),
        ({"shape": 2**45}, MemoryError, "takes 140,737,488,355,328 bytes, and only .* are available"),
        ({"shape": (2**40, 2**40)}, MemoryError, "are available"),
    ],
)
def test_bad_input(ctx, arguments, kind, text):
    with pytest.raises(kind, match=text):
        ctx.empty(**arguments)


def test_an_array_that_cannot_be_written_is_refused(ctx):
    pytest.importorskip("jax")
    with pytest.raises(TypeError, match="cannot be written in place"):
        ctx.empty(3, like="jax")


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/job", "cgroup2 none rw", ["memory.max", "memory.current", ""]),
        (
            "4:memory:/job",
            "cgroup none rw,memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"],
        ),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    ctx, tmp_path, monkeypatch, membership, mount, files
):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - {mount}")
    (tmp_path / files[0]).write_text(str(100 * MiB))
    (tmp_path / files[1]).write_text(str(99 * MiB))
    (tmp_path / "memory.stat").write_text(f"{files[2]}active_file {MiB}\n{files[2]}inactive_file {2 * MiB}\n")
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert ctx.empty(4 * MiB, "u1").nbytes == 4 * MiB
    with pytest.raises(MemoryError, match="only 4,194,304 are available"):
        ctx.empty(4 * MiB + 1, "u1")


async def test_it_is_reserved_at_once_outlives_the_context_and_is_freed_with_its_last_view():
    heap = process_heap()
    before = reserved(heap)
    async with aiocoll.connect(size=1) as ctx:
        view = ctx.empty(MiB, "u1")[5:]
        assert reserved(heap) >= before + MiB
    view[:] = 7
    assert (view == 7).all()
    with pytest.raises(aiocoll.ClosedError):
        ctx.empty(1)
    del view
    assert reserved(heap) <= before


def test_buffers_never_overlap_as_threads_make_and_drop_them(ctx):
    def churn(seed):
        random, kept = np.random.default_rng(seed), {}
        for mark in range(500):
            kept[random.integers(20)] = array = ctx.empty(random.integers(1, 5000), "i8")
            array[:] = seed << 32 | mark
        return all((array == array[0]).all() and array[0] >> 32 == seed for array in kept.values())

    assert blocking.on_each(churn, [1, 2, 3]) == [True] * 3


async def fork_and_write(ctx):
    shared, dropped = ctx.empty(2, int), ctx.empty(5000, int)
    shared[:], dropped[:] = 0, 7
    if not (child := os.fork()):
        try:
            del dropped
            with pytest.raises(aiocoll.ClosedError, match="forked"):
                ctx.empty(1)
            own = np.frombuffer(process_heap().allocate(1))
            shared[:] = 1, abs(own.ctypes.data - shared.ctypes.data) > 64 * MiB
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return shared.tolist(), bool((dropped == 7).all())


@pytest.mark.slow
def test_a_forked_child_shares_it_and_cannot_free_it():
    assert aiocoll.spawn(fork_and_write, 1, progress="loop") == [([1, 1], True)]


async def fork_beside_a_thread_that_has_one(ctx):
    local, made, forked = threading.local(), threading.Event(), threading.Event()

    def keep():
        local.buffer = ctx.empty(5000)
        local.buffer[:] = 7
        made.set()
        forked.wait()
        return bool((local.buffer == 7).all())

    with ThreadPoolExecutor() as pool:
        is_whole = pool.submit(keep)
        made.wait()
        os.waitpid(os.fork() or os._exit(0), 0)
        forked.set()
        return is_whole.result()


@pytest.mark.slow
def test_a_forked_child_does_not_free_those_of_other_threads():
    assert aiocoll.spawn(fork_beside_a_thread_that_has_one, 1) == [True]


async def test_it_can_be_made_read_only_and_writable_again():
    async with aiocoll.local_group(1) as (ctx,):
        array = ctx.empty(3)
        array.flags.writeable = False
        with pytest.raises((TypeError, ValueError), match="read-only"):
            await ctx.allreduce(array)
        array.flags.writeable, array[:] = True, 2
        assert (await ctx.allreduce(array)).tolist() == [2, 2, 2]


async def without_a_heap(ctx):
    with mock.patch.object(memfd, "create", side_effect=OSError(errno.EMFILE, "Too many open files")):
        array = ctx.empty(100_000)
    array[:] = ctx.rank + 1
    assert (await ctx.allreduce(array) == 3).all()
    resource.setrlimit(resource.RLIMIT_AS, (1, resource.RLIM_INFINITY))
    try:
        with pytest.raises(MemoryError, match="cannot be mapped"):
            ctx.empty(MiB // 8)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.slow
def test_without_descriptors_it_falls_back_and_without_address_space_it_says_so():
    aiocoll.spawn(without_a_heap, 2, transport="tcp", progress="loop")


@pytest.mark.parametrize("like", [None, "torch"])
def test_peers_read_it_in_place_from_blocking_contexts(like):
    if like:
        pytest.importorskip("torch")
    together = threading.Barrier(2)

    def main(ctx):
        view = ctx.empty((3, MiB // 2), like=like)[1]
        view[:] = ctx.rank + 1
        together.wait()
        ctx.recv(view, 0) if ctx.rank else ctx.send(view, 1)
        return bool((view == 1).all()), cell_bytes(ctx._inner)

    with blocking.group(2, transport="shm") as ranks:
        assert blocking.on_each(main, ranks) == [(True, 0)] * 2


@pytest.mark.parametrize("shared", [(True,), (True, False), (False, False, True)], ids=["all", "half", "few"])
@pytest.mark.parametrize("size", [2, 5])
async def test_every_call_takes_it_whatever_the_others_pass(size, shared):
    cases = [calls.Case(call, shape=(5, 30 * KiB), shared=shared, root=1) for call in calls.CALLS]
    cases += [replace(case, out=True, seed=1) for case in cases]
    assert await run_ranks(lambda ctx: calls.check(ctx, *cases), size, transport="shm") == [len(cases)] * size


@pytest.mark.parametrize("count", [100, 20_000, 300_000])
async def test_where_a_buffer_lies_does_not_change_the_bits(count):
    async def main(ctx):
        ordinary, shared = np.random.default_rng(ctx.rank).normal(size=count), ctx.empty(count, float)
        shared[:] = ordinary
        return (await ctx.allreduce(ordinary)).tobytes(), (await ctx.allreduce(shared)).tobytes()

    assert len({bits for both in await run_ranks(main, 3, transport="shm") for bits in both}) == 1
