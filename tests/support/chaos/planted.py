"""Faults to plant in the product, each with the check that must catch it and a program that shows it.

A plant returns functions that replace the methods of `Context` of the same names.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import aiocoll
from support.calls import Case
from support.chaos.program import Partition, Program, Round, Signal, Step

real = SimpleNamespace(**{name: getattr(aiocoll.Context, name) for name in dir(aiocoll.Context)})


class Plant(NamedTuple):
    check: str
    program: Program
    stages: tuple[str, ...]
    methods: Callable


PLANTS = {}


@contextlib.contextmanager
def planted(name):
    with contextlib.ExitStack() as stack:
        for method in PLANTS[name].methods():
            stack.enter_context(mock.patch.object(aiocoll.Context, method.__name__, method))
        yield


def _plant(check, *rounds, only=None):
    def register(methods):
        stages = (only,) if only else ("simulated", "processes")
        PLANTS[methods.__name__] = Plant(check, Program(3, list(rounds)), stages, methods)

    return register


def _one(call, fault=None, *, tag="lane", out=False, **disasters):
    return Round({tag: [Step(Case(call, out=out), fault)]}, **disasters)


_KILL = [Signal(0, 2, signal.SIGKILL)]


# Buffers


@_plant("value", _one("allreduce"))
def one_wrong_element():
    async def allreduce(ctx, buf, *args, **kwargs):
        await real.allreduce(ctx, buf, *args, **kwargs)
        buf[-1, -1] += ctx.rank == 1
        return buf

    return [allreduce]


@_plant("value", _one("broadcast"))
def read_after_the_end():
    put_off = {}

    async def broadcast(ctx, buf, root, **kwargs):
        if ctx.rank != root:
            return await real.broadcast(ctx, buf, root, **kwargs)
        put_off[ctx] = lambda: real.broadcast(ctx, buf, root, **kwargs)
        return buf

    async def agree(ctx, *args):
        if ctx in put_off:
            await put_off.pop(ctx)()
        return await real.agree(ctx, *args)

    return [broadcast, agree]


@_plant("value", _one("broadcast_stream"))
def stream_ends_short():
    def broadcast_stream(ctx, items, *args, **kwargs):
        return real.broadcast_stream(ctx, items and [next(items)], *args, **kwargs)

    return [broadcast_stream]


@_plant("value", _one("messages"))
def message_names_another_sender():
    async def recv(ctx, *args, **kwargs):
        message = await real.recv(ctx, *args, **kwargs)
        return message._replace(src=message.src + 1)

    return [recv]


@_plant("value", Round({"lane": [Step(Case("allreduce"), "bad tag"), Step(Case("allreduce", seed=1))]}))
def bad_tag_forgotten():
    def allreduce(ctx, *args, tag, **kwargs):
        if tag == 1.5:
            raise TypeError("planted")
        return real.allreduce(ctx, *args, tag=tag, **kwargs)

    return [allreduce]


@_plant("input", _one("allreduce", out=True))
def input_used_as_scratch():
    async def allreduce(ctx, buf, op, *, out, **kwargs):
        buf.flags.writeable = True
        out[...] = await real.allreduce(ctx, buf, op, **kwargs)
        return out

    return [allreduce]


@_plant("release", _one("allreduce"))
def written_after_the_end():
    kept = {}

    def allreduce(ctx, buf, *args, **kwargs):
        kept[ctx] = buf
        return real.allreduce(ctx, buf, *args, **kwargs)

    def agree(ctx, *args):
        kept[ctx][0, 0] = 0
        return real.agree(ctx, *args)

    return [allreduce, agree]


# Errors


@_plant("refusal", _one("barrier", "bad algorithm"))
def bad_argument_ignored():
    def barrier(ctx, *, tag, algorithm):
        return real.barrier(ctx, tag=tag)

    return [barrier]


@_plant("error", _one("barrier"))
def error_without_cause():
    async def barrier(ctx, **kwargs):
        raise aiocoll.AbortedError("planted", 0)

    return [barrier]


@_plant("error", _one("allreduce", "other shape"))
def mismatch_taken_for_a_death():
    async def allreduce(ctx, *args, **kwargs):
        with contextlib.suppress(aiocoll.MismatchError):
            return await real.allreduce(ctx, *args, **kwargs)
        raise aiocoll.PeerLostError("planted", [0])

    return [allreduce]


@_plant("blame", _one("barrier", signals=_KILL))
def living_rank_blamed():
    async def barrier(ctx, **kwargs):
        with contextlib.suppress(aiocoll.PeerLostError):
            while True:
                await real.barrier(ctx, **kwargs)
        raise aiocoll.PeerLostError("planted", [0])

    return [barrier]


# Waiting


@_plant("barrier", Round({"before": []}), _one("barrier"))
def barrier_waits_for_nobody():
    async def barrier(ctx, **kwargs):
        pass

    async def agree(ctx, flag, tag):
        """Holds rank 1 back until rank 0 is past the barrier."""
        if (ctx.rank, tag) == (0, "lane"):
            await ctx.send(b"", 1)
        answer = await real.agree(ctx, flag, tag)
        if (ctx.rank, tag) == (1, "before"):
            await ctx.recv(src=0)
            await asyncio.sleep(0.001)
        return answer

    return [barrier, agree]


@_plant("delay", _one("barrier"), only="simulated")
def slow_to_answer():
    async def barrier(ctx, **kwargs):
        await real.barrier(ctx, **kwargs)
        await asyncio.sleep(3)

    return [barrier]


@_plant("hang", _one("barrier", "bad algorithm"))
def refusal_loses_its_place():
    def barrier(ctx, *, tag, algorithm):
        if algorithm != "auto":
            raise ValueError("planted")
        return real.barrier(ctx, tag=tag)

    async def agree(ctx, *args):
        await real.barrier(ctx, tag="elsewhere")  # or agreeing would tell those who wait
        return await real.agree(ctx, *args)

    return [barrier, agree]


# Recovery


@_plant("false yes", _one("barrier", "skip"))
def votes_ignored():
    def agree(ctx, flag, tag):
        return real.agree(ctx, True, tag)

    return [agree]


@_plant("false no", _one("barrier"))
def never_agrees():
    def agree(ctx, flag, tag):
        return real.agree(ctx, False, tag)

    return [agree]


@_plant("consensus", Round({"lane": []}, signals=_KILL, ending="shrink"))
def answers_differ_after_a_death():
    async def agree(ctx, flag, tag):
        if tag != "lane":
            return await real.agree(ctx, flag, tag)
        with contextlib.suppress(aiocoll.PeerLostError):
            await ctx.recv(src=0 if ctx.rank == 2 else 2)
        await real.agree(ctx, flag, tag)
        return ctx.rank == 0

    return [agree]


@_plant("membership", _one("barrier", ending="shrink"))
def survivors_reordered():
    def shrink(ctx):
        return ctx.split(0, -ctx.rank)

    return [shrink]


@_plant("membership", _one("barrier", ending="exclude", outcast=1))
def outcast_kept():
    def shrink(ctx, exclude):
        return real.shrink(ctx)

    return [shrink]


@_plant("expulsion", _one("barrier"))
def member_turned_away():
    async def agree(ctx, flag, tag):
        answer = await real.agree(ctx, flag, tag)
        if (ctx.rank, tag) == (2, 0):
            raise aiocoll.PeerLostError("planted", [0, 1])
        return answer

    return [agree]


@_plant("split brain", _one("barrier", partition=Partition(0, [0], None), ending="shrink"), only="simulated")
def quorum_ignored():
    async def shrink(ctx):
        made = await real.shrink(ctx, quorum=False)
        await asyncio.sleep(100 * (made.size - 1))  # the majority is still at work
        return made

    return [shrink]


# The process


def _after_closing(action):
    async def close(ctx):
        await real.close(ctx)
        action()

    return [close]


@_plant("crash", _one("barrier"))
def unforeseen_exception():
    def agree(ctx, flag, tag):
        raise KeyError("planted")

    return [agree]


@_plant("crash", _one("barrier"), only="processes")
def dies_by_itself():
    return _after_closing(lambda: signal.raise_signal(signal.SIGKILL))


@_plant("crash", _one("barrier"), only="processes")
def warns():
    return _after_closing(lambda: warnings.warn("planted", ResourceWarning, stacklevel=1))


@_plant("descriptor", _one("barrier"), only="processes")
def socket_left_open():
    return _after_closing(lambda: socket.socket(socket.AF_UNIX).detach())


@_plant("leftover", _one("barrier"), only="processes")
def child_left_running():
    command = [sys.executable, "-S", "-c", "import signal; signal.pause()"]
    return _after_closing(lambda: os.posix_spawn(sys.executable, command, os.environ))
