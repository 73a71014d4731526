"""torch's host tensors: types that NumPy lacks, lazy views, and resizing under a call."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from support.groups import LARGE, assert_same, on_every_link, total, values
from support.kinds import allocating_calls

torch = pytest.importorskip("torch")

PACKED = [
    "float4_e2m1fn_x2",
    "uint4",
    "int4",
    "uint1",
    "int7",
    "bits8",
    "bits1x8",
    "bits2x4",
    "bits4x2",
    "bits16",
]


@pytest.mark.parametrize("name", PACKED)
async def test_packed_types_are_moved_but_not_reduced(name):
    dtype = getattr(torch, name)

    async def rank(ctx):
        def mine(dtype=dtype):
            return torch.from_numpy(values(ctx.rank, (4, 6), np.uint8)).view(dtype)

        gathered = await ctx.allgather(mine()[::2])
        assert gathered.dtype == dtype
        assert_same(
            gathered.view(torch.uint8).numpy(), np.stack([values(r, (4, 6), "u1")[::2] for r in (0, 1)])
        )
        data, _ = await ctx.sendrecv(mine(), 1 - ctx.rank)
        assert data.dtype == dtype
        assert_same(data.view(torch.uint8).numpy(), values(1 - ctx.rank, (4, 6), np.uint8))
        for tensor in await ctx.broadcast_many([mine(), mine()]):
            assert_same(tensor.view(torch.uint8).numpy(), values(0, (4, 6), np.uint8))
        for op in "sum", "bor", np.add:
            with pytest.raises(TypeError, match=f"^torch.{name} is a packed type.*not reduced"):
                ctx.allreduce(mine(), op)
        for other in torch.uint8, torch.uint3:
            with pytest.raises(aiocoll.MismatchError, match=rf"torch.{name}\[4,"):
                await ctx.allgather(mine(other if ctx.rank else dtype))

    await run_ranks(rank, 2)


@pytest.mark.parametrize("part", ["conjugated", "negated"])
async def test_a_large_lazy_view_is_read_by_value_in_every_call(part):
    def make(array):
        if part == "negated":
            return torch.from_numpy(-1j * array).conj().imag
        return torch.from_numpy(array * (1 + 1j)).conj()

    factor = 1 if part == "negated" else 1 - 1j

    async def rank(ctx):
        async for call, result, expected in allocating_calls(ctx, make, "torch", np.float64, 140_000):
            assert np.array_equal(result.resolve_conj().resolve_neg().numpy(), expected * factor), call
        lazy, expected = make(values(ctx.rank, LARGE)), total(2, LARGE) * factor
        assert_same(await ctx.allreduce(lazy, out=np.empty_like(expected)), expected)
        arrays = await ctx.broadcast_many([np.empty_like(expected) if ctx.rank else lazy])
        assert not ctx.rank or np.array_equal(arrays[0], values(0, LARGE) * factor)
        stored = torch.from_numpy(values(ctx.rank, LARGE) * 1j)
        await ctx.reduce(stored.conj(), out=stored)
        assert ctx.rank or np.array_equal(stored.numpy(), total(2, LARGE) * -1j)

    await run_ranks(rank, 2)


def is_resizable(tensor):
    return tensor.untyped_storage().resizable()


@on_every_link
def test_resizing_is_refused_while_any_call_owns_the_tensor(run):
    async def rank(ctx):
        tensor = torch.ones(2, LARGE)
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if ctx.rank:
            await ctx.barrier(tag="go")
        first, second = ctx.allreduce(tensor[0]), ctx.allreduce(tensor[1], tag=1) if not ctx.rank else None
        if not ctx.rank:
            for resize in lambda: tensor[:].resize_(4, LARGE), lambda: storage.resize_(0):
                with pytest.raises(RuntimeError, match="not resizable"):
                    resize()
            await ctx.barrier(tag="go")
        await first
        assert is_resizable(tensor) == bool(ctx.rank)
        await ctx.barrier(tag="go")
        await (second or ctx.allreduce(tensor[1], tag=1))
        assert tensor.data_ptr() == address
        assert (tensor.resize_(4, LARGE)[:2] == 2).all()
        assert storage.resize_(0).nbytes() == 0

    run(rank, 2)


@on_every_link
@pytest.mark.parametrize("count", [4, LARGE])
def test_a_tensor_is_resizable_as_soon_as_its_call_has_ended(run, count):
    async def rank(ctx):
        tensor, peer = torch.ones(2, count), 1 - ctx.rank
        calls = {
            "allreduce": lambda: ctx.allreduce(tensor),
            "strided": lambda: ctx.allreduce(tensor.T),
            "broadcast": lambda: ctx.broadcast(tensor),
            "many": lambda: ctx.allreduce_many(list(tensor)),
            "alltoall": lambda: ctx.alltoall(tensor, out=tensor),
            "allgatherv": lambda: ctx.allgatherv(torch.ones(0, count), out=tensor),
            "scatter": lambda: ctx.scatter(None if ctx.rank else tensor, out=tensor[0]),
            "sendrecv": lambda: ctx.sendrecv(tensor, peer, tensor, peer),
            "message": lambda: ctx.recv(tensor) if ctx.rank else ctx.send(tensor, 1),
            "strided message": lambda: ctx.recv(tensor.T) if ctx.rank else ctx.send(tensor.T, 1),
        }
        kept = []
        for name, call in calls.items():
            kept.append(operation := call())
            await operation
            assert is_resizable(tensor), name
        async with ctx.broadcast_stream(None if ctx.rank else {"w": tensor}, out={"w": tensor}) as stream:
            async for _ in stream:
                assert is_resizable(tensor)
        for name, call in calls.items() if ctx.rank else ():
            kept.append(operation := call())
            operation.cancel()
            kept.append(await asyncio.gather(operation, return_exceptions=True) if operation.done() else None)
            assert is_resizable(tensor), name

    run(rank, 2)


async def test_a_tensor_is_resizable_while_its_calls_error_is_handled():
    async def rank(ctx):
        tensor = torch.ones(LARGE)
        with pytest.raises(ValueError, match="not a reduction") as refusal:
            ctx.allreduce(tensor, "mean?")
        with pytest.raises((ZeroDivisionError, aiocoll.AbortedError)) as failure:
            await ctx.allreduce(tensor, lambda a, b, out: 1 // 0)
        assert is_resizable(tensor), (refusal, failure)

    await run_ranks(rank, 2)


@pytest.mark.parametrize("move", [lambda t: t.set_(torch.zeros(3)), torch.Tensor.share_memory_])
async def test_memory_that_a_tensor_leaves_stays_alive_for_the_call(move):
    async def rank(ctx):
        tensor = torch.full((10 * LARGE,), 7.0)
        sending = ctx.send(tensor, 0)
        move(tensor)
        address = tensor.data_ptr()
        assert ((await ctx.recv()).data == 7).all()
        await sending
        assert tensor.data_ptr() == address

    await run_ranks(rank, 1)


async def test_a_shared_tensor_can_be_passed_to_another_process_during_its_call():
    async def rank(ctx):
        tensor = torch.ones(4).share_memory_()
        address, reducing = tensor.data_ptr(), ctx.allreduce(tensor)
        assert tensor.is_shared()
        tensor.share_memory_()  # as a queue of torch.multiprocessing does
        await reducing
        assert (tensor.tolist(), tensor.data_ptr()) == ([2.0] * 4, address)

    await run_ranks(rank, 2)


async def test_a_tensor_that_has_outgrown_its_storage_is_refused():
    async def rank(ctx):
        tensor = torch.ones(4, 4)
        cuts = tensor, tensor[3], tensor[:, 0]
        tensor.untyped_storage().resize_(48)
        for cut in cuts:
            with pytest.raises(TypeError, match="only 48 bytes"):
                ctx.allreduce(cut)

    await run_ranks(rank, 1)


async def test_other_buffers_refuse_resizing_for_just_that_time():
    async def rank(ctx):
        data, array = bytearray(8), np.zeros(8)
        calls = ctx.recv(data), ctx.recv(array)
        with pytest.raises(BufferError):
            data.clear()
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(10**6)
        for call in calls:
            call.cancel()
        data.clear()
        array.resize(10**6)

    await run_ranks(rank, 1)


WITHOUT_ML_DTYPES = """
import asyncio, sys
import torch
from aiocoll.testing import run_ranks
from support.kinds import allocating_calls

async def rank(ctx):
    def make(array):
        return torch.from_numpy(array % 4).bfloat16()

    def mine(dtype=torch.bfloat16):
        return torch.full((3, 4), ctx.rank + 1.0).to(dtype)

    async for call, result, expected in allocating_calls(ctx, make, "torch"):
        assert result.dtype == torch.bfloat16, call
        assert "reduce" in call or torch.equal(result, make(expected)), call
    assert (await ctx.allreduce(mine().T, "avg", accumulate="float32") == 1.5).all()
    assert all((each == 3).all() for each in await ctx.allreduce_many([mine(), mine().T]))
    assert (await ctx.broadcast(mine(torch.float8_e4m3fn))).float().max() == 1
    assert "ml_dtypes" not in sys.modules
    await ctx.barrier()

    # These need the real type, which then meets a stand-in.
    scattering = ctx.scatter(None, out=mine()[0]) if ctx.rank else None
    await ctx.barrier(tag=1)
    data, _ = await ctx.sendrecv(mine(), 1 - ctx.rank, like="numpy")
    assert (data.dtype.name, data.max()) == ("bfloat16", 2 - ctx.rank)
    assert (await (scattering or ctx.scatter(mine()[:2])) == 1).all()

async def with_op(ctx):
    tensor = torch.full((3,), ctx.rank + 1.5, dtype=torch.bfloat16)
    assert (await ctx.allreduce(tensor, lambda a, b, out: a * b)).tolist() == [3.75] * 3

asyncio.run(run_ranks(globals()[sys.argv[1]], 2))
"""


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["rank", "with_op"])
def test_ml_dtypes_is_imported_only_for_numpy_code(rank):
    subprocess.run([sys.executable, "-c", WITHOUT_ML_DTYPES, rank], cwd=Path(__file__).parents[1], check=True)


async def test_a_packed_type_does_not_share_the_plan_of_the_bytes_that_hold_it():
    async def rank(ctx):
        whole = torch.full((4,), 15, dtype=torch.uint8)
        await ctx.allreduce(whole.clone())
        with pytest.raises(TypeError, match="packed"):
            ctx.allreduce(whole.view(torch.uint4))
        for tensor in whole.view(torch.uint4), whole:
            await ctx.send(tensor, 0)
            assert (await ctx.recv(like="torch")).data.dtype == tensor.dtype

    await run_ranks(rank, 1)
