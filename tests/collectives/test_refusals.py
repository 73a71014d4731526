"""Bad input and ranks that disagree: a clear error, no peer left waiting, and a context that goes on."""

import pickle

import numpy as np
import pytest

from aiocoll import AbortedError, MismatchError, Replicas, TransportError
from aiocoll._collectives import objects
from aiocoll.algorithms._registry import BUILT_IN
from aiocoll.testing import run_ranks
from support.groups import PATIENCE, assert_usable


def f(*shape):
    return np.ones(shape, np.float32)


def i(*shape):
    return np.ones(shape, np.int32)


def shifted(call, length=4):
    memory = f(length + 3)
    return call(memory[:2], out=memory[1 : length + 1])


async def outcomes(*calls):
    """What each rank's call returns or raises. The context must work afterwards."""

    async def rank(ctx):
        try:
            outcome = await calls[ctx.rank](ctx)
        except Exception as error:
            outcome = error
        await assert_usable(ctx)
        return outcome

    return await run_ranks(rank, len(calls), timeout=PATIENCE)


BAD_INPUT = [
    (lambda c: c.reduce_scatter(f(4), counts=[5, -1]), ValueError, r"counts=\[5, -1\] has a negative"),
    (lambda c: c.reduce_scatter(f(4), counts=[4]), ValueError, "each of 2 ranks"),
    (lambda c: c.reduce_scatter(f(4), counts=range(10**15)), ValueError, "each of 2 ranks"),
    (lambda c: c.reduce_scatter(f(4, 2), counts=[4, 4]), ValueError, "adds up to 8 but buf has 4 rows"),
    (lambda c: c.alltoallv(f(4), [2.0, 2.0]), TypeError, "not a list of ints"),
    (lambda c: c.alltoallv(f(1), {0: 1, 1: 0}), TypeError, "not a list of ints"),
    (lambda c: c.scatterv(f(4), None), TypeError, "counts=None"),
    (lambda c: c.scatterv(f(4), [3, 1], out=f(2)), ValueError, "out has 2 rows but the result has 3"),
    (lambda c: c.scatter(f(2), 1), TypeError, "buf is for the root, rank 1"),
    (lambda c: c.scatter(f(3)), ValueError, "one row for each of 2 ranks.*scatterv"),
    (lambda c: c.alltoall(f()), ValueError, "one row for each of 2 ranks.*alltoallv"),
    (lambda c: c.allgatherv(f()), ValueError, "0-d"),
    (lambda c: c.reduce_scatter(f()), ValueError, "0-d"),
    (lambda c: c.reduce(f(4), 2), ValueError, "root=2 is out of range"),
    (lambda c: c.reduce(f(4), out=i(4)), TypeError, r"out is int32\[4\] but the result is float32\[4\]"),
    (lambda c: c.reduce_scatter(f(4), out=f(4)), ValueError, r"the result is float32\[2\]"),
    (lambda c: c.allgather(f(2, 3), out=f(3, 4)), ValueError, r"the result is float32\[2,2,3\]"),
    (lambda c: c.allgather(f(2), out=[f(2)]), ValueError, "one array for each"),
    (lambda c: c.gather(f(2), out=[f(2), i(2)]), TypeError, r"out\[1\] is int32"),
    (lambda c: c.gather(f(2), out=[f(2)] * 2), ValueError, r"out\[0\] and out\[1\] share memory"),
    (lambda c: c.gatherv(f(2, 3), out=f(9)), ValueError, r"the result is float32\[\*,3\]"),
    (lambda c: shifted(c.allgather), ValueError, "partly overlaps"),
    (lambda c: shifted(c.allgatherv), ValueError, "partly overlaps"),
    (lambda c: shifted(c.alltoall, 2), ValueError, "partly overlaps"),
    (lambda c: shifted(c.scan, 2), ValueError, "partly overlaps"),
    (lambda c: c.allgather(f(2), algorithm="tree"), ValueError, "choose from auto, ring, bruck"),
    (lambda c: c.allgatherv(f(2), algorithm=[]), TypeError, "choose from auto, ring, bruck"),
    (lambda c: c.allreduce(f(2), algorithm="bcube", base=1), ValueError, "base=1"),
    (lambda c: c.allreduce_many([f(2)], base=3), ValueError, "algorithm='bcube'"),
    (lambda c: c.allreduce([f(2), f(2)]), TypeError, "Replicas.*allreduce_many"),
    (lambda c: c.allreduce(Replicas([f(2), f(3)])), ValueError, r"buf\[1\] is float32\[3\] but buf\[0\]"),
    (lambda c: c.broadcast(Replicas([f(2), i(2)])), TypeError, r"buf\[1\] is int32"),
    (lambda c: c.allreduce(Replicas([f(2), last := f(2)]), out=last), ValueError, r"out overlaps buf\[1\]"),
    (lambda c: c.allreduce(Replicas([f(2)] * 2)), ValueError, "share memory"),
    (lambda c: c.reduce_scatter(Replicas([])), ValueError, "empty"),
    (lambda c: c.scan(i(2), "avg"), TypeError, "avg"),
    (lambda c: c.allreduce_many([f(2), i(2)], "avg"), TypeError, "avg"),
    (lambda c: c.allreduce_many([], "total"), ValueError, "total"),
    (lambda c: c.allreduce_many([f(2)], accumulate="int8"), ValueError, "accumulate='int8'"),
    (lambda c: c.allreduce_many(f(2, 2)), TypeError, "a list or dict"),
    (lambda c: c.allreduce_many({"w": f(2), "b": object()}), TypeError, r"arrays\['b'\]"),
    (lambda c: c.allreduce_many({object(): f(2)}), TypeError, "key"),
    (lambda c: c.allreduce_many([f(2), *[f(3)] * 2]), ValueError, r"arrays\[1\] and arrays\[2\] share"),
    (lambda c: c.broadcast_many([f(2), b"abc"], 1), ValueError, r"arrays\[1\].*read-only"),
    (lambda c: c.broadcast_object({1}), TypeError, "JSON.*codec=pickle"),
    (lambda c: c.allgather_object(1, codec="json"), TypeError, "codec='json' has no dumps"),
    (lambda c: c.split(1.5), TypeError, "color=1.5"),
    (lambda c: c.split(1, "a"), TypeError, "key='a'"),
    (lambda c: c.split(1, 2**63), ValueError, "64 bits"),
]


@pytest.mark.parametrize(("call", "kind", "text"), BAD_INPUT)
async def test_bad_input_is_raised_by_the_call_and_takes_its_place(call, kind, text):
    async def refused(ctx):
        with pytest.raises(kind, match=text):
            call(ctx)

    _, peer = await outcomes(refused, lambda ctx: ctx.barrier())
    assert isinstance(peer, AbortedError)
    assert peer.rank == 0


DISAGREEMENTS = [
    (lambda c: c.allreduce(f(4), algorithm="bcube"), lambda c: c.allreduce(f(4), algorithm="bcube", base=3)),
    (lambda c: c.allreduce(f(4), "avg"), lambda c: c.allreduce(Replicas([f(4), f(4)]), "avg")),
    (lambda c: c.reduce(f(4), 0), lambda c: c.reduce(f(4), 1)),
    (lambda c: c.reduce(f(4)), lambda c: c.reduce(f(4), op="max")),
    (lambda c: c.scan(f(4)), lambda c: c.allreduce(f(4))),
    (lambda c: c.reduce_scatter(f(4)), lambda c: c.reduce_scatter(i(4))),
    (lambda c: c.reduce_scatter(f(4), counts=[1, 3]), lambda c: c.reduce_scatter(f(4), counts=[3, 1])),
    (lambda c: c.broadcast(f(4), 1), lambda c: c.broadcast(i(4), 1)),
    (lambda c: c.allgather(f(2, 3)), lambda c: c.allgather(f(3, 2))),
    (lambda c: c.allgather(f(2), algorithm="ring"), lambda c: c.allgather(f(2), algorithm="bruck")),
    (lambda c: c.gather(f(2)), lambda c: c.gather(f(0))),
    (lambda c: c.scatter(None, 1), lambda c: c.scatter(None, 0)),
    (lambda c: c.scatterv(None, None, 1), lambda c: c.scatter(f(2), 1)),
    (lambda c: c.alltoall(f(2, 2)), lambda c: c.alltoall(i(2, 2))),
    (lambda c: c.allgatherv(f(2, 3)), lambda c: c.allgatherv(f(3, 2))),
    (lambda c: c.gatherv(f(2)), lambda c: c.gatherv(i(2))),
    (lambda c: c.alltoallv(f(2, 1), [1, 1]), lambda c: c.alltoallv(f(2), [1, 1])),
    (lambda c: c.allreduce_many({"a": f(2)}), lambda c: c.allreduce_many({"b": f(2)})),
    (lambda c: c.allreduce_many({1: f(2)}), lambda c: c.allreduce_many({"1": f(2)})),
    (lambda c: c.allreduce_many([]), lambda c: c.allreduce_many([f(2)])),
    (lambda c: c.allreduce_many([f(2)]), lambda c: c.allreduce_many([f(2)], "max")),
    (lambda c: c.allreduce_many([*f(9, 1), f(2), f(3)]), lambda c: c.allreduce_many([*f(9, 1), f(3), f(2)])),
    (
        lambda c: c.broadcast_many([*f(9, 1), i(2)], 1),
        lambda c: c.broadcast_many([*f(9, 1), i(2).view("u4")], 1),
    ),
    (lambda c: c.broadcast_object(None, 1), lambda c: c.broadcast_object(1, 1, codec=pickle)),
    (lambda c: c.allgather_object(1), lambda c: c.allgather_object(1, codec=pickle)),
    (lambda c: c.split(0), lambda c: c.barrier()),
    (lambda c: c.subgroup([0, 1]), lambda c: c.subgroup([1, 0])),
]


@pytest.mark.parametrize(("first", "second"), DISAGREEMENTS)
async def test_disagreement_is_a_mismatch(first, second):
    results = await outcomes(first, second)
    errors = [result for result in results if isinstance(result, Exception)]
    assert errors
    for error in errors:
        assert isinstance(error, MismatchError)
        assert "rank 0 called" in str(error)
        assert "rank 1 called" in str(error)


async def test_counts_that_say_the_default_agree_with_it():
    first, second = await outcomes(
        lambda c: c.reduce_scatter(f(3)), lambda c: c.reduce_scatter(f(3), counts=[2, 1])
    )
    assert (first.tolist(), second.tolist()) == ([2, 2], [2])


LARGE = 1_000_000  # too much to be sent before its receive is posted


@pytest.mark.parametrize(
    ("failing", "peer", "kind", "text"),
    [
        (lambda c: c.allgatherv(f(1), out=f(9)), lambda c: c.allgatherv(f(9)), ValueError, "out has 9 rows"),
        (lambda c: c.gatherv(f(1), out=f(9)), lambda c: c.gatherv(f(LARGE)), ValueError, "out has 9 rows"),
        (
            lambda c: c.alltoallv(f(2), [1, 1], out=f(1)),
            lambda c: c.alltoallv(f(2), [1, 1]),
            ValueError,
            "has 2",
        ),
        (
            lambda c: c.scatter(None, 1, out=i(LARGE)),
            lambda c: c.scatter(f(2, LARGE), 1),
            TypeError,
            "is int32",
        ),
        (
            lambda c: c.scatterv(None, None, 1, out=f(9)),
            lambda c: c.scatterv(f(LARGE), [LARGE, 0], 1),
            ValueError,
            "out has 9 rows",
        ),
    ],
)
async def test_an_out_found_wrong_later_fails_here_and_aborts_the_peer(failing, peer, kind, text):
    here, there = await outcomes(failing, peer)
    assert type(here) is kind
    assert text in str(here)
    assert isinstance(there, AbortedError)
    assert text in str(there)


async def test_an_operation_that_raises_fails_here_and_aborts_the_peers():
    def reduce_or_raise(ctx):
        def op(a, b, out):
            return np.add(a, b, out=out) if ctx.rank != 1 else 1 / 0

        return ctx.allreduce(f(30), op, algorithm="ring_chunked")

    results = await outcomes(*[reduce_or_raise] * 3)
    assert [type(result) for result in results] == [AbortedError, ZeroDivisionError, AbortedError]


async def test_an_object_past_the_limit_is_refused_by_its_sender(monkeypatch):
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES", 1000)
    assert await outcomes(*[lambda c: c.broadcast_object("x" * 998)] * 2) == ["x" * 998] * 2
    sender, receiver = await outcomes(*[lambda c: c.broadcast_object("x" * 999)] * 2)
    assert "takes 1001 bytes and the limit is 1000" in str(sender)
    assert isinstance(receiver, AbortedError)


@pytest.mark.parametrize("length", [-1, 2**62])
@pytest.mark.parametrize(
    "call", [lambda c: c.allgather_object(1), lambda c: c.allgatherv(f(1)), lambda c: c.alltoallv(f(1), [1])]
)
async def test_an_absurd_length_is_refused_before_allocation(call, length, monkeypatch):
    async def allgather(group, src, counts, dst):
        dst.array[0] = length

    async def alltoall(group, outgoing, incoming):
        incoming[0].array[0] = length

    monkeypatch.setitem(BUILT_IN, "allgather", dict.fromkeys(BUILT_IN["allgather"], allgather))
    monkeypatch.setitem(BUILT_IN, "alltoall", dict.fromkeys(BUILT_IN["alltoall"], alltoall))
    (error,) = await outcomes(call)
    assert isinstance(error, TransportError)
    assert f"announced {length}" in str(error)


def test_replicas_of_one_array_is_refused():
    with pytest.raises(TypeError, match=r"Replicas\(\[a, b\]\)"):
        Replicas(f(2, 2))
