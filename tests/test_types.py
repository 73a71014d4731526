"""What mypy and pyright, as they come, make of a user's program. They flag the lines marked as wrong."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """\
import asyncio
from concurrent.futures import Future
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import aiocoll
import aiocoll.blocking

Floats = NDArray[np.float32]


class Tensor:
    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


async def mistakes(ctx: aiocoll.Context, buf: Floats) -> None:
    ctx.allreduce(buf)  # wrong
    ctx.allreduce_many([buf])  # wrong
    ctx.barrier()  # wrong
    ctx.broadcast(buf)  # wrong
    ctx.allgather(buf, out=buf)  # wrong
    ctx.send(buf, 1)  # wrong
    ctx.recv(buf)  # wrong
    ctx.close()  # wrong
    await ctx.allreduce(buf, "summ")  # wrong
    await ctx.reduce(buf, 0, "average")  # wrong
    await ctx.allreduce_many([buf], op="SUM")  # wrong
    await ctx.allgather(buf, root=0)  # wrong
    ctx.allgather(buf).shape  # wrong
    async with ctx.allreduce(buf):  # wrong
        pass


async def results(ctx: aiocoll.Context, buf: Floats, tensor: Tensor, op: aiocoll.Op) -> None:
    assert_type(await ctx.allreduce(buf, op, tag="gradients"), Floats)
    assert_type(await ctx.allreduce(buf, np.logaddexp, out=tensor), Tensor)
    assert_type(await ctx.allreduce(float(buf.sum()), "mean"), float)
    assert_type(await ctx.allreduce(len(buf), "mean"), float)
    assert_type(await ctx.scan(len(buf), exclusive=True), int)
    assert_type(await ctx.allreduce_many({"loss": float(len(buf))}, "mean"), dict[str, float])
    assert_type(await ctx.broadcast_many([tensor], 1), list[Tensor])
    assert_type(await ctx.reduce(tensor), Tensor | None)
    assert_type(await ctx.allgather(buf), Floats)
    assert_type(await ctx.allgather(tensor), Tensor)
    assert_type(await ctx.allgather(buf, out=tensor), Tensor)
    assert_type(await ctx.gather(tensor, 1), Tensor | None)
    assert_type(await ctx.reduce_scatter(tensor, "max"), Tensor)
    assert_type(await ctx.alltoall(buf), Floats)
    assert_type(await ctx.scatter(None, like=tensor), Tensor)
    assert_type((await ctx.allgatherv(tensor)).data, Tensor)
    assert_type((await ctx.alltoallv([tensor, tensor])).split(), list[Tensor])
    assert_type(await ctx.scatterv([tensor, tensor]), Tensor)
    assert_type(await asyncio.create_task(ctx.broadcast(tensor)), Tensor)
    ragged: aiocoll.Ragged = await ctx.allgatherv(buf)
    print(ragged.counts)
    async with ctx.subgroup([0]) as group, ctx.split(None) as perhaps:
        assert_type(group, aiocoll.Context)
        assert_type(perhaps, aiocoll.Context | None)
    async with aiocoll.local_group(2) as contexts:
        assert_type(contexts, list[aiocoll.Context])
    assert_type(await aiocoll.local_group(2), list[aiocoll.Context])


def without_await(ctx: aiocoll.blocking.Context, tensor: Tensor) -> None:
    assert_type(ctx.rank, int)
    assert_type(ctx.allreduce(bytearray(1)), bytearray)
    assert_type(ctx.allgather(tensor, wait=False), Future[Tensor])
    assert_type(ctx.recv(wait=False), Future[aiocoll.Message])
    assert_type(ctx.shrink(), aiocoll.blocking.Context)
    assert_type(ctx.broadcast_stream(None), aiocoll.blocking.Stream)
    assert_type(ctx.broadcast_object(None), Any)
    ctx.barrier(root=1)  # wrong
    ctx.allreduce(tensor, "summ")  # wrong
    aiocoll.blocking.connect(rank="0")  # wrong
"""


def mypy(script):
    search = {"MYPYPATH": f"{ROOT}:{ROOT / 'transports'}"}
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    output = subprocess.run(command, cwd=script.parent, env=search, capture_output=True, text=True).stdout
    return {int(line) for line in re.findall(r"^typed\.py:(\d+): error", output, re.MULTILINE)}, output


def pyright(script):
    config = {"extraPaths": [str(ROOT), str(ROOT / "transports")]}
    script.with_name("pyrightconfig.json").write_text(json.dumps(config))
    # With --outputjson it does not look for a newer version of itself.
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, script]
    output = subprocess.run(command, cwd=script.parent, capture_output=True, text=True).stdout
    errors = [each for each in json.loads(output)["generalDiagnostics"] if each["severity"] == "error"]
    return {error["range"]["start"]["line"] + 1 for error in errors}, output


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("check", [mypy, pyright])
def test_mistakes_are_flagged_and_results_are_known(check, tmp_path):
    pytest.importorskip(check.__name__)
    subprocess.run([sys.executable, ROOT / "tools/blocking_stub.py"], check=True)
    (script := tmp_path / "typed.py").write_text(PROGRAM)
    flagged, output = check(script)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, output
