"""What a compressed call returns, sends and refuses."""

import asyncio
import time
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import aiocoll
import aiocoll.blocking
from aiocoll._collectives import reduce
from aiocoll.testing import Network
from support.compression import assert_within_bound, in_each_format, noise, simulate
from support.groups import PATIENCE, assert_usable

FLOATS = [np.dtype(each) for each in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]


@st.composite
def inputs_of(draw, ranks):
    """Of any magnitude at which the sum fits: noise, with some elements that Hypothesis chooses."""
    dtype, length = draw(st.sampled_from(FLOATS)), draw(st.integers(0, 1500))
    exponents = st.integers(-26, 9) if dtype == np.float16 else st.integers(-152, 120)
    shared = draw(exponents)
    inputs = []
    for _ in range(ranks):
        chosen = draw(hnp.arrays(np.float64, length, elements=st.floats(-4, 4)))
        values = chosen + draw(st.sampled_from([0, 1e-3, 1])) * noise(draw(st.integers(0, 99)), length, "f8")
        inputs.append((values * 2.0 ** draw(st.just(shared) | exponents)).astype(dtype))
    return inputs


@pytest.mark.slow
@settings(max_examples=150, deadline=None)
@given(
    hosts=st.text("abcd", min_size=2, max_size=6).filter(lambda hosts: len(set(hosts)) > 1),
    compress=st.sampled_from(["bfloat16", "int8"]),
    op=st.sampled_from(["sum", "avg"]),
    chunk_size=st.sampled_from(["512", "256K"]),
    seed=st.integers(0, 9),
    data=st.data(),
)
def test_the_error_is_within_the_manuals_bound(hosts, compress, op, chunk_size, seed, data):
    inputs = data.draw(inputs_of(len(hosts)))
    results = Network(seed=seed).run(
        lambda ctx: ctx.allreduce(inputs[ctx.rank].copy(), op, compress=compress),
        len(hosts),
        hosts=list(hosts),
        chunk_size=chunk_size,
    )
    assert_within_bound(results, inputs, compress, op)


@in_each_format
@pytest.mark.parametrize("hosts", ["ab", "abcd", "abab", "aabbb"])
def test_only_what_leaves_a_host_is_compressed(hosts, compress):
    network, count, share = Network(), 2**15, {"bfloat16": 1 / 2, "int8": 132 / 512}[compress]

    async def rank(ctx):
        await ctx.allreduce(noise(ctx.rank, count), compress=compress)

    network.run(rank, len(hosts), hosts=list(hosts), chunk_size="8K")
    between = network.traffic(between_hosts=True).bytes
    assert between == 2 * (len(set(hosts)) - 1) * 4 * count * share
    assert network.traffic().bytes - between == 2 * (len(hosts) - len(set(hosts))) * 4 * count


@in_each_format
@pytest.mark.parametrize("hosts", ["a", "aaa"])
def test_one_host_gets_the_uncompressed_result(hosts, compress):
    async def rank(ctx):
        values = noise(ctx.rank, dtype=np.float64)
        plain = await ctx.allreduce(values.copy(), "avg")
        for options in {}, {"residual": aiocoll.Residual()}:
            assert np.array_equal(
                await ctx.allreduce(values.copy(), "avg", compress=compress, **options), plain
            )
        assert np.array_equal((await ctx.allreduce_many([values], "avg", compress=compress))[0], plain)

    simulate(rank, hosts)


@in_each_format
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("hosts", ["abc", "aab"])
def test_what_is_not_finite_is_never_lost_and_spoils_at_most_its_block(hosts, dtype, compress):
    # Each rank has one in each rank's piece.
    places = {128 * (3 * owner + rank) + 5: rank for owner in range(3) for rank in range(3)}
    for value in np.nan, np.inf, -np.inf:

        async def rank(ctx, value=value):
            buf = np.ones(128 * 10, dtype)
            buf[[place for place, holder in places.items() if holder == ctx.rank]] = value
            return (await ctx.allreduce(buf, compress=compress)).astype(np.float64)

        expected = np.full(128 * 10, 3.0)
        expected[list(places)] = value
        if compress == "int8":
            expected[: 128 * 9] = np.nan
        for result in simulate(rank, hosts):
            np.testing.assert_allclose(result, expected, rtol=1e-6)


@in_each_format
def test_extremes(compress):
    largest = np.finfo(np.float32).max

    def reduced(first, others, dtype, op="sum"):
        async def rank(ctx):
            return await ctx.allreduce(
                np.full(500, others if ctx.rank else first, dtype), op, compress=compress
            )

        return simulate(rank)[0].astype(np.float64)

    assert not reduced(0, 0, np.float32).any()
    assert reduced(-largest, 0, np.float32) == pytest.approx(-float(largest), rel=1 / 127)
    assert not np.isfinite(reduced(largest, largest, np.float32)).any()
    assert not np.isfinite(reduced(1e39, 0, np.float64)).any()
    assert not reduced(1e-60, 1e-60, np.float64).any()
    assert reduced(60_000, 60_000, np.float16, "avg") == pytest.approx(60_000, rel=1 / 127)
    assert np.isinf(reduced(60_000, 60_000, np.float16)).all()


@in_each_format
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (40, 50)], ids=str)
def test_every_way_of_passing_a_buffer_gives_the_same_bits(shape, compress):
    async def rank(ctx):
        values = noise(ctx.rank, shape)
        first = await ctx.allreduce(values.copy(), "avg", compress=compress)
        values.flags.writeable = False

        def strided(array):
            return np.stack([array, array], axis=-1)[..., 0]

        for buf, out in [
            (values.copy(), None),
            (strided(values), None),
            (values, np.empty_like(values)),
            (values, np.empty_like(values)),
            (strided(values), strided(values)),
        ]:
            for residual in None, aiocoll.Residual():
                if out is None:
                    buf[...] = values
                result = await ctx.allreduce(buf, "avg", out=out, compress=compress, residual=residual)
                assert result is (buf if out is None else out)
                assert result.tobytes() == first.tobytes()
                assert out is None or np.array_equal(buf, values)
        return first

    assert_within_bound(simulate(rank), [noise(rank, shape) for rank in range(3)], compress, "avg")


def test_replicas_count_towards_the_mean_and_are_summed_in_float32():
    async def rank(ctx):
        replicas = [np.full(300, value, np.float16) for value in (60_000, 20_000)]
        await ctx.allreduce(aiocoll.Replicas(replicas), "avg", compress="int8")
        return set(np.concatenate(replicas))

    assert simulate(rank) == [{40_000}] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_tensors(dtype):
    torch = pytest.importorskip("torch")

    async def rank(ctx):
        tensor = torch.from_numpy(noise(ctx.rank)).to(getattr(torch, dtype))
        expected = await ctx.allreduce(tensor.float().numpy().astype(dtype), compress="int8")
        for _ in range(2):  # the second finds the first's plan
            result = await ctx.allreduce(tensor.clone(), compress="int8")
            assert np.array_equal(result.float(), expected.astype(np.float32))

    simulate(rank)


@in_each_format
def test_many_arrays_each_keep_their_own_bound(compress):
    def arrays(rank):
        small = {size: noise(rank + size, size) * 1e3 ** (size % 5) for size in (0, 1, 2, 3, 127, 129, 700)}
        return small | {
            "half": noise(rank, (5, 7), np.float16),
            "strided": noise(rank, (30, 20), np.float64).T,
            "large": noise(rank, 300_000),
        }

    results = simulate(lambda ctx: ctx.allreduce_many(arrays(ctx.rank), "avg", compress=compress), "abb")
    inputs = [arrays(rank) for rank in range(3)]
    for key in inputs[0]:
        assert_within_bound([each[key] for each in results], [each[key] for each in inputs], compress, "avg")
    assert not np.allclose(results[0]["large"], sum(each["large"] for each in inputs) / 3, atol=1e-4)


def test_scratch_does_not_grow_with_the_buffer():
    async def rank(ctx, count):
        await ctx.allreduce(np.ones(count, np.float16), compress="int8")
        return ctx._comm.pool.used

    small, large = (simulate(partial(rank, count=count), chunk_size="16K") for count in (400_000, 4_000_000))
    assert 0 < max(large) <= max(small) < 1024 * 1024


def test_a_repeated_call_is_not_planned_again_nor_taken_for_another(monkeypatch):
    planned = []
    monkeypatch.setattr(reduce, "_targets", lambda sources, out: planned.append(1) or sources)

    async def rank(ctx):
        return [
            (await ctx.allreduce(noise(ctx.rank), compress=compress, residual=None)).tobytes()
            for compress in [None, "int8", "bfloat16"] * 2
        ]

    results = simulate(rank, "ab")[0]
    assert (len(planned), len(set(results)), results[:3]) == (2 * 3, 3, results[3:])


@pytest.mark.parametrize("hosts", ["abc", "aaa"])
@pytest.mark.parametrize("other", [None, "bfloat16"])
@pytest.mark.parametrize("length", [0, 1000])
def test_ranks_that_differ_get_a_mismatch(length, other, hosts):
    async def rank(ctx):
        buf, compress = noise(0, length), other if ctx.rank else "int8"
        with pytest.raises(aiocoll.MismatchError, match="compress=int8"):
            await ctx.allreduce(buf, compress=compress)
        with pytest.raises(aiocoll.MismatchError, match="compress=int8"):
            await ctx.allreduce_many([buf], compress=compress)
        await assert_usable(ctx)

    simulate(rank, hosts)


@pytest.mark.parametrize("hosts", ["ab", "aa"])
@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        ("f4", {"compress": "int4"}, ValueError, "'int4' is not a format; give 'bfloat16' or 'int8'"),
        ("f4", {"compress": True}, TypeError, "True is not a format"),
        ("i4", {}, TypeError, r"but (buf|arrays\[0\]) is int32; convert it"),
        ("c8", {}, TypeError, "is complex64; convert it"),
        ("f4", {"op": "max"}, ValueError, "not op='max'; leave compress out"),
        ("f4", {"op": np.add}, ValueError, "is for 'sum' and 'avg'"),
        ("f4", {"algorithm": "ring"}, ValueError, "leave out algorithm='ring'"),
        ("f4", {"base": 3}, ValueError, "base=3 means nothing"),
        ("f4", {"compress": None, "residual": aiocoll.Residual()}, ValueError, "but compress is None; give"),
        ("f4", {"residual": True}, TypeError, r"make one with aiocoll.Residual\(\)"),
    ],
)
def test_a_refused_call_says_why_and_takes_its_place(dtype, options, error, message, hosts):
    async def rank(ctx):
        for call, wrap in (ctx.allreduce, np.asarray), (ctx.allreduce_many, lambda array: [array]):
            if ctx.rank == 0:
                with pytest.raises(error, match=message):
                    call(wrap(np.ones(300, dtype)), **{"compress": "int8"} | options)
            else:
                with pytest.raises(aiocoll.AbortedError):
                    await call(wrap(np.ones(300, "f4")), compress="int8")
            await assert_usable(ctx)

    simulate(rank, hosts)


async def test_real_links_within_and_between_hosts(tmp_path):
    inputs, store = [noise(rank, 700_000) for rank in range(4)], (tmp_path / "store").as_uri()
    options = {"size": 4, "advertise": "127.0.0.1", "token": "test", "timeout": PATIENCE}

    async def be_rank(rank):
        async with aiocoll.connect(store, rank=rank, host="abab"[rank], **options) as ctx:
            assert {ctx.transport_to(peer) for peer in range(4) if peer != rank} == {"shm", "tcp"}
            calls = [ctx.allreduce(inputs[rank].copy(), compress=each) for each in ("int8", "bfloat16")]
            return await asyncio.gather(*calls)

    results = await asyncio.gather(*map(be_rank, range(4)))
    for compress, each in zip(["int8", "bfloat16"], zip(*results, strict=True), strict=True):
        assert_within_bound(each, inputs, compress)


@pytest.mark.slow
def test_a_blocking_rank_and_one_that_computes_instead_of_awaiting(tmp_path):
    async def rank(ctx):
        buf, done = noise(ctx.rank, 2_000_000), tmp_path / "done"
        options = {"rank": ctx.rank, "size": 2, "host": f"host{ctx.rank}", "advertise": "127.0.0.1"}
        store = (tmp_path / "store").as_uri()
        if ctx.rank:
            with aiocoll.blocking.connect(store, **options) as apart:
                apart.barrier()
                apart.allreduce(buf, compress="int8", residual=aiocoll.Residual())
                done.touch()
        else:
            async with aiocoll.connect(store, **options) as apart:
                await apart.barrier()
                call, deadline = apart.allreduce(buf, compress="int8"), time.monotonic() + PATIENCE
                while not done.exists():
                    assert time.monotonic() < deadline, "the call has not advanced"
                await call
        return buf

    assert_within_bound(aiocoll.spawn(rank, 2), [noise(rank, 2_000_000) for rank in range(2)], "int8")
