"""A stalled rank and a slow one, each found by the tools."""

import asyncio
import json
import signal
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import aiocoll
from aiocoll.cli import main
from aiocoll.testing import run_ranks
from support.commands import AIOCOLL, ROOT

STALLING = """\
import os, time, numpy as np, aiocoll
async def main():
    async with aiocoll.connect() as ctx:
        for step in range(42):
            if (ctx.rank, step) == (3, 41):
                os.write(1, b"ready\\n"); time.sleep(60)
            operation = ctx.allreduce(np.ones(4))
            if step == 41:
                print("ready")
            await operation
aiocoll.run(main())
"""
NASTY = '\x1b[2J"\n</script>\udc80'


def trace_command(*args):
    return CliRunner().invoke(main, ["trace", *map(str, args)])


def read_until(stream, beginning):
    lines = []
    for line in stream:
        lines.append(line.rstrip("\n"))
        if line.startswith(beginning):
            return lines
    raise AssertionError(f"no line began with {beginning!r}: {lines}")


def test_sigusr1_names_the_stalled_rank_and_its_line(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(STALLING)
    command = [*AIOCOLL, "run", "-n", "4", "--grace", "0.1", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert all("ready" in job.stdout.readline() for _ in range(4))
            job.send_signal(signal.SIGUSR1)
            *recorders, verdict = read_until(job.stderr, "aiocoll: ranks")
            blame = f"rank 3 has not called it, and is running {script}:6"
            assert verdict == f"aiocoll: ranks 0-2 wait in allreduce #41; {blame}"
            for rank in range(4):
                assert any(
                    line.startswith(f"[{rank}]   allreduce #40 (float64[4], op=sum") for line in recorders
                )
            job.send_signal(signal.SIGUSR1)
            assert read_until(job.stderr, "aiocoll: ranks")[-1] == verdict
        finally:
            job.terminate()


@pytest.fixture
def traces(tmp_path):
    async def rank(ctx):
        async with await ctx.split(ctx.rank % 2) as half:
            await half.barrier(tag=NASTY)
        await ctx.sendrecv(b"x", (ctx.rank + 1) % 3)
        for _ in range(20):
            await asyncio.sleep(0.025 * (ctx.rank == 1))
            await ctx.allreduce(np.ones(4))
        await ctx.agree()

    asyncio.run(run_ranks(rank, 3, trace=tmp_path, name=NASTY))
    return tmp_path


def test_a_trace_names_the_slow_rank(traces):
    result = trace_command(traces)
    assert result.exit_code == 0, result.output
    assert "rank 1 is usually last" in result.stdout
    assert any(line.split()[:2] == ["allreduce", "20"] for line in result.stdout.splitlines())
    assert "\x1b" not in result.output
    events = json.loads((traces / "merged.json").read_text())["traceEvents"]
    calls = [event for event in events if event["ph"] == "X"]
    assert len(calls) == 3 * 24
    assert {call["args"]["tag"] for call in calls} == {0, NASTY.replace("\udc80", "\\udc80")}
    assert {call["name"] for call in calls} == {"split", "barrier", "sendrecv", "allreduce", "agree"}


def test_a_host_whose_clock_is_an_hour_ahead_is_not_taken_for_slow(traces):
    (path,) = traces.glob("rank-0-*")
    header, *rest = path.read_text().splitlines()
    header = json.loads(header)
    header["wall_ns"] += 3600 * 10**9
    path.write_text("\n".join([json.dumps(header), *rest]))
    assert "rank 1 is usually last" in trace_command(traces).stdout
    events = json.loads((traces / "merged.json").read_text())["traceEvents"]
    assert max(event.get("ts", 0) for event in events) < 60e6


def test_a_file_is_read_as_far_as_it_goes(traces):
    (path,) = traces.glob("rank-2-*")
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:10]) + lines[10][:25])
    (traces / "empty.jsonl").touch()
    result = trace_command(traces, "-o", traces / "out.json")
    assert "cut short or damaged: 1 of its lines" in result.stderr
    assert "empty.jsonl' is no trace" in result.stderr
    events = json.loads((traces / "out.json").read_text())["traceEvents"]
    kept = {tuple(json.loads(line)[1:3]) for line in lines[1:10] if line.startswith(b'["call"')}
    assert sum(event["ph"] == "X" and event["pid"] == 3 for event in events) == len(kept) > 0


async def test_a_trace_shows_the_call_that_never_ended(tmp_path):
    async with aiocoll.local_group(3, trace=tmp_path) as contexts:
        stuck = [ctx.barrier(tag="step") for ctx in contexts[:2]]
        while sum(b"null" in path.read_bytes() for path in tmp_path.iterdir()) < 2:
            await asyncio.sleep(0.01)
        output = trace_command(tmp_path).stdout
        await asyncio.gather(*stuck, contexts[2].barrier(tag="step"))
    assert "with tag 'step' never ended on ranks 0-1; there is no trace of it on rank 2" in output
    assert "never ended" not in trace_command(tmp_path).stdout


async def test_a_trace_is_written_in_batches(tmp_path):
    async with aiocoll.connect(trace=tmp_path) as ctx:
        (path,) = tmp_path.iterdir()
        sizes, operations = set(), []
        for _ in range(2000):
            operations.append(ctx.barrier())
            sizes.add(path.stat().st_size)
        await asyncio.gather(*operations)
    assert 2 < len(sizes) < 20
    assert path.read_text().count('["call"') == 2000


def test_traces_of_version_1_open(tmp_path):
    result = trace_command(ROOT / "tests/cli/traces-v1", "-o", tmp_path / "merged.json")
    assert "rank 1 is usually last: in 3 of 3 collectives" in result.stdout


def test_bad_input(tmp_path):
    assert "AIOCOLL_TRACE" in trace_command(tmp_path).stderr
    (tmp_path / "later.jsonl").write_text('{"format": "aiocoll-trace", "version": 2}\n')
    assert "format version 2" in trace_command(tmp_path).stderr
    with pytest.raises(ValueError, match=r"trace=.* cannot be made a folder"):
        aiocoll.connect(trace=tmp_path / "later.jsonl")


def test_bench_plots(tmp_path):
    flags = ["bench", "allreduce", "-n", "1", "-e", "32", "--iters", "1", "--plot"]
    assert "must end in" in CliRunner().invoke(main, [*flags, "plot.txt"]).stderr
    assert CliRunner().invoke(main, [*flags, str(tmp_path / "plot.svg")]).exit_code == 0
    assert "bus bandwidth, GB/s" in (tmp_path / "plot.svg").read_text()
