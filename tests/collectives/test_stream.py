"""`broadcast_stream`: what arrives, how much is held meanwhile, and every way of ending early."""

import asyncio
import contextlib
import gc
import itertools
import weakref

import ml_dtypes
import msgspec
import numpy as np
import pytest

from aiocoll import (
    AbortedError,
    AiocollError,
    ClosedError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    TransportError,
    testing,
)
from aiocoll._buffers.descriptions import MAX_TEXT
from aiocoll._collectives import manifests, stream_ends
from aiocoll.algorithms import names
from support.clock import count_time_in_turns
from support.groups import LARGE, PATIENCE, Setup, assert_same, assert_usable, on_every_link, values

run = Setup("inproc", "asyncio")
MiB = 1024 * 1024


def model():
    record = np.zeros(3, [("x", "f4", 2), ("n", ">i2")])
    record["n"] = 1, 2, 3
    return [
        ("odd", values(1, 7, np.uint8)),
        ("large", values(2, LARGE)),
        ("scalar", np.array(2.5)),
        ("", np.empty((0, 3), np.int16)),
        ("half", values(3, (5, 3), ml_dtypes.bfloat16)),
        ("strided", values(4, (9, 8))[::2, ::-1]),
        ("transposed", values(5, (300, 400)).T),
        ("größe\0\ud800", record),
        ("n" * manifests.MAX_NAME_BYTES, np.array(["text", "é"])),
        *((f"bias{index % 200}", values(index, index)) for index in range(300)),
        *(
            (f"edge{extra}", values(6, manifests.LARGEST_FUSED + extra, np.uint8))
            for extra in (0, 0, 0, 0, 1)
        ),
    ]


async def slowly(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


def endless(elements):
    return (("w" * 1000, np.zeros(elements, np.uint8)) for _ in itertools.count())


def stream_of(ctx, items, root=0, **options):
    return ctx.broadcast_stream(items if ctx.rank == root else None, root, **options)


async def collect(stream):
    async with stream:
        return [item async for item in stream]


def assert_same_items(actual, expected):
    assert [name for name, _ in actual] == [name for name, _ in expected]
    for (_, array), (_, original) in zip(actual, expected, strict=True):
        assert_same(array, original)


async def assert_fails(stream, kind, match):
    """The stream raises, and goes on raising rather than ending."""
    async with stream:
        with pytest.raises(kind, match=match):
            async for _ in stream:
                pass
        with pytest.raises(AiocollError):
            await anext(stream)


@on_every_link
@pytest.mark.parametrize("source", [iter, slowly])
def test_every_rank_gets_every_array_in_order(run, source):
    items = model()

    async def rank(ctx):
        got = await collect(stream_of(ctx, source(items), root=1))
        assert_same_items(got, items)
        if ctx.rank == 1:
            assert all(array is original for (_, array), (_, original) in zip(got, items, strict=True))
        else:
            assert all(array.flags.writeable for _, array in got)
            assert [name for name, array in got if not array.flags.owndata] == ["large"]
            assert dict(got)["large"].ctypes.data % (2 * MiB) == 0
        assert ctx.stats().calls == 1

    run(rank, 3)


@pytest.mark.parametrize(("size", "algorithm"), [(1, "auto"), *((5, name) for name in names("broadcast"))])
def test_each_algorithm_and_arrays_of_several_parts(size, algorithm, monkeypatch):
    monkeypatch.setattr(stream_ends, "_LARGEST_PART", 300_000)
    items = model()[:12]

    async def rank(ctx):
        assert_same_items(await collect(stream_of(ctx, dict(items), size - 1, algorithm=algorithm)), items)
        assert await collect(stream_of(ctx, [], algorithm=algorithm)) == []

    run(rank, size)


def test_the_longest_manifest_is_within_the_limit():
    wide = np.dtype([("f" * (MAX_TEXT - 1100), "u1")])
    name = "n" * manifests.MAX_NAME_BYTES
    items = [(name, np.ones(1))] * 63 + [(name, np.ones(1, wide))] * 3

    async def rank(ctx):
        assert_same_items(await collect(stream_of(ctx, items)), items)

    run(rank, 2)


def test_small_arrays_are_fused(monkeypatch):
    batches, decode = [], manifests.decode
    monkeypatch.setattr(manifests, "decode", lambda data: batches.append(data) or decode(data))
    monkeypatch.setattr("aiocoll._collectives.stream._TURN_EVERY", 1e9)
    run(lambda ctx: collect(stream_of(ctx, [("w", np.ones(4))] * 10 * manifests.MOST_FUSED)), 2)
    assert len(batches) == 11


def test_fusing_does_not_wait_for_the_source():
    async def rank(ctx):
        async def source():
            for index in range(3):
                yield "w", np.array(index)
                await ctx.barrier()  # of the same tag, and reached only once the array has arrived

        async with stream_of(ctx, source()) as stream:
            async for _ in stream:
                if ctx.rank:
                    await ctx.barrier()
        return ctx.stats().calls

    assert run(rank, 2) == [4, 4]


def test_streams_pair_up_by_the_order_of_calls_and_by_tag():
    async def rank(ctx):
        def named(name, **options):
            return stream_of(ctx, {name: np.ones(LARGE)}, **options)

        early = named("tagged", tag="t") if ctx.rank else None
        streams = [named("first"), named("second"), early or named("tagged", tag="t")]
        got = await asyncio.gather(*map(collect, streams[::-1] if ctx.rank else streams))
        return [items[0][0] for items in got]

    assert run(rank, 2) == [["first", "second", "tagged"], ["tagged", "second", "first"]]


@pytest.mark.parametrize("elements", [10, LARGE])
def test_the_source_may_reuse_its_buffer(elements):
    def source():
        buffer = np.empty(elements)
        for index in range(5):
            buffer.fill(index)
            yield "w", buffer

    got = run(lambda ctx: collect(stream_of(ctx, source())), 2)[1]
    assert_same_items(got, [("w", np.full(elements, float(index))) for index in range(5)])


def test_out_is_filled_in_place():
    items = dict(model()[:9])

    async def rank(ctx):
        out = {name: np.zeros_like(array, order="F") for name, array in items.items()}
        got = await collect(stream_of(ctx, items, out=out))
        if ctx.rank:
            assert all(array is out[name] for name, array in got)
            assert_same_items(got, list(items.items()))
        else:
            assert not out["large"].any()

    run(rank, 2)


@pytest.mark.slow
def test_tensors():
    torch = pytest.importorskip("torch")
    state = torch.nn.Linear(1100, 1000).to(torch.bfloat16).state_dict()
    got = dict(run(lambda ctx: collect(stream_of(ctx, state, like=torch)), 2)[1])
    torch.testing.assert_close(got, dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("nbytes", [0, 100_000, 3 * MiB, 20 * MiB])
def test_a_slow_receiver_holds_the_source_back(nbytes, monkeypatch):
    monkeypatch.setattr(stream_ends, "READ_AHEAD", 4 * MiB)
    monkeypatch.setattr(stream_ends, "_OVERHEAD", 20_000)
    made = 0

    def source():
        nonlocal made
        for item in endless(nbytes):
            made += 1
            yield item

    async def rank(ctx):
        count_time_in_turns()
        if ctx.rank == 0:
            return await assert_fails(
                stream_of(ctx, source()), AbortedError, "rank 1 .* left the stream early"
            )
        async with ctx.broadcast_stream() as stream:
            await anext(stream)
            before = None
            while made != before:
                before = made
                await asyncio.sleep(0.05)
                assert (made - 4) * nbytes <= 12 * MiB
            for _ in range(before + 1 if nbytes else 300):  # and lets it go on
                await anext(stream)
        return None

    run(rank, 2)


@pytest.mark.parametrize("complete", [True, False])
def test_a_stream_keeps_no_array_alive(complete):
    async def rank(ctx):
        seen = []
        with contextlib.suppress(AbortedError):
            async with stream_of(ctx, itertools.islice(endless(MiB), 40)) as stream:
                async for item in stream:
                    seen.append(weakref.ref(item[1]))
                    del item
                    assert not any(array() is not None for array in seen[:-1])
                    if len(seen) == 5 and ctx.rank and not complete:
                        break
        end = weakref.ref(stream._end)
        del stream
        await ctx.barrier()
        async with asyncio.timeout(PATIENCE):
            while end() is not None:
                await asyncio.sleep(0.01)
                gc.collect()

    run(rank, 2)


@on_every_link
@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize("elements", [1, LARGE])
@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_rank_that_leaves_early_aborts_the_others(run, leaver, elements, taken):
    async def rank(ctx):
        stream = stream_of(ctx, [("w", np.ones(elements))] * 3)
        if ctx.rank == leaver:
            async with stream:
                for _ in range(taken):
                    await anext(stream)
            with pytest.raises(AbortedError):
                await anext(stream)
        else:
            await assert_fails(stream, AbortedError, f"rank {leaver} .* left the stream early")
        await assert_usable(ctx)

    run(rank, 3)


def raising(error):
    def fail(_):
        raise error

    return map(fail, [0])


BAD_SOURCES = [
    (lambda: raising(OSError("disk full")), OSError, "disk full"),
    (lambda: raising(TimeoutError("its own")), TimeoutError, "its own"),
    (lambda: raising(StopAsyncIteration()), RuntimeError, "StopAsyncIteration"),
    (lambda: [np.ones(2)], TypeError, "not a pair"),
    (lambda: [None], TypeError, "not a pair"),
    (lambda: [(3, np.ones(2))], TypeError, "names are str"),
    (lambda: [("é" * 513, np.ones(2))], ValueError, "more than 1024 bytes"),
    (lambda: [("w", [1, 2])], TypeError, r"items\['w'\] is a list"),
    (lambda: [("w", np.array([None]))], TypeError, "Python objects"),
]


@pytest.mark.parametrize("source", [iter, slowly])
@pytest.mark.parametrize(("rest", "kind", "text"), BAD_SOURCES)
def test_a_source_that_fails_aborts_the_receivers(source, rest, kind, text):
    async def rank(ctx):
        items = itertools.chain([("large", np.ones(LARGE)), ("small", np.ones(1))], rest())
        await assert_fails(stream_of(ctx, source(items)), AbortedError if ctx.rank else kind, text)
        await assert_usable(ctx)

    run(rank, 3)


@pytest.mark.parametrize(
    ("out", "kind", "text"),
    [
        ({}, ValueError, r"out has no 'w', which the root sends as float64\[2\]"),
        ({"w": np.ones(3)}, ValueError, r"out\['w'\] is float64\[3\]"),
        ({"w": np.ones(2, int)}, TypeError, r"out\['w'\] is int64\[2\]"),
        ({"w": bytes(16)}, ValueError, "read-only"),
    ],
)
def test_an_out_that_does_not_fit(out, kind, text):
    async def rank(ctx):
        await assert_fails(
            stream_of(ctx, {"w": np.ones(2)}, out=out), kind if ctx.rank else AbortedError, text
        )
        await assert_usable(ctx)

    run(rank, 2)


@pytest.mark.parametrize(
    ("culprit", "arguments", "kind", "text"),
    [
        (0, {"items": None}, TypeError, "items is a NoneType on the root"),
        (0, {"items": np.ones((2, 2))}, TypeError, "items is a ndarray on the root"),
        (1, {"items": []}, TypeError, "items is for the root"),
        (1, {"out": [np.ones(1)]}, TypeError, "out is a list"),
        (1, {"root": 2}, ValueError, "root=2"),
        (1, {"algorithm": "ring"}, ValueError, "algorithm='ring'"),
    ],
)
def test_bad_arguments_are_refused_by_the_call(culprit, arguments, kind, text):
    async def rank(ctx):
        if ctx.rank == culprit:
            with pytest.raises(kind, match=text):
                ctx.broadcast_stream(**arguments)
        else:
            await assert_fails(stream_of(ctx, []), AbortedError, text)
        await assert_usable(ctx)

    run(rank, 2)


def test_ranks_that_disagree_on_the_root():
    async def rank(ctx):
        await assert_fails(ctx.broadcast_stream({"w": np.ones(1)}, ctx.rank), MismatchError, "root=0.*root=1")
        await assert_usable(ctx)

    run(rank, 2)


@pytest.mark.parametrize("how", ["cancel", "timeout", "raise"])
def test_a_stuck_source_does_not_hide_a_failure(how):
    closed = []

    async def source():
        try:
            yield "w", np.ones(1)
            await asyncio.Event().wait()
        finally:
            closed.append(True)

    async def rank(ctx):
        count_time_in_turns()
        stream = stream_of(ctx, source(), timeout=0.2 if how == "timeout" else None)
        if how == "timeout":
            await assert_fails(stream, CollectiveTimeoutError, "timed out")
        elif ctx.rank == 0:
            await assert_fails(stream, AbortedError, "rank 1 cancelled" if how == "cancel" else "KeyError")
        else:
            with pytest.raises(TimeoutError if how == "cancel" else KeyError):
                await give_up(stream)
        assert not asyncio.current_task().cancelling()
        await assert_usable(ctx)

    async def give_up(stream):
        async with stream:
            await anext(stream)
            if how == "raise":
                raise KeyError
            await asyncio.wait_for(anext(stream), 0.01)

    run(rank, 2)
    assert closed == [True]


@pytest.mark.parametrize("source", [iter, slowly])
def test_leaving_closes_a_generator(source):
    async def rank(ctx):
        items = source(endless(1))
        async with ctx.broadcast_stream(items) as stream:
            await anext(stream)
        return items.gi_frame if source is iter else items.ag_frame

    assert run(rank, 1) == [None]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_mid_stream(victim):
    async def rank(ctx):
        if ctx.rank == victim:
            testing.kill(ctx, after_bytes=5 * MiB)
            await collect(stream_of(ctx, endless(2 * MiB), algorithm="pipeline"))
        await assert_fails(
            stream_of(ctx, endless(2 * MiB), algorithm="pipeline"), PeerLostError, f"rank {victim}"
        )
        async with await ctx.shrink() as survivors:
            return len(await collect(stream_of(survivors, {"w": np.ones(LARGE)})))

    results = run(rank, 3)
    del results[victim]
    assert results == [1, 1]


def test_misuse_is_an_error_and_never_an_end():
    async def rank(ctx):
        with pytest.raises(RuntimeError, match="inside `async with"):
            await anext(ctx.broadcast_stream([]))
        async with ctx.broadcast_stream(slowly([("w", np.ones(1))])) as stream:
            first, second = await asyncio.gather(anext(stream), anext(stream), return_exceptions=True)
            assert first[0] == "w"
            assert "another task" in str(second)
            with pytest.raises(RuntimeError, match="only once"):
                await stream.__aenter__()
        stream = ctx.broadcast_stream([])
        await ctx.close()
        await assert_fails(stream, ClosedError, "closed")

    run(rank, 1)


@pytest.mark.parametrize(
    "manifest",
    [
        b"\xc1",
        bytes(manifests.MAX_MANIFEST_BYTES + 1),
        [[[b"w", "int8[1]"]] * (manifests.MOST_FUSED + 1)],
        [[[b"w" * (manifests.MAX_NAME_BYTES + 1), "int8[1]"]]],
        [[[b"\xff", "int8[1]"]]],
        [[[b"w", f"int8[{manifests.BUCKET_BYTES + 1}]"]]],
        [[], [b"w", "object[1]"]],
        [[], [b"w", f"int64[{2**47}]"]],
    ],
    ids=itertools.count(),
)
def test_a_manifest_past_the_limits_is_refused(manifest, monkeypatch):
    encoded = manifest if isinstance(manifest, bytes) else msgspec.msgpack.encode(manifest)
    monkeypatch.setattr(manifests, "encode", lambda _: encoded)

    async def rank(ctx):
        await assert_fails(stream_of(ctx, []), (TransportError, AbortedError), "makes no sense|announced")
        await assert_usable(ctx)

    run(rank, 2)


@pytest.mark.parametrize("slow", [0, 1, 3])
@pytest.mark.parametrize("count", [3, 40])  # within what a receiver reads ahead, and beyond
def test_a_timeout_names_the_rank_that_does_not_keep_up(slow, count):
    async def rank(ctx):
        with pytest.raises(CollectiveTimeoutError, match=f"rank {slow} did not keep up") as caught:
            await dawdle(ctx, stream_of(ctx, [("w", np.ones(MiB, np.uint8))] * count, timeout=5))
        return caught.value.missing

    async def dawdle(ctx, stream):
        async with stream:
            async for _ in stream:
                await asyncio.sleep(9 * (ctx.rank == slow))

    missing = testing.Network().run(rank, 4, return_exceptions=True)
    assert missing == [[slow]] * 4
