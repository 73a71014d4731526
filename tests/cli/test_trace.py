"""What `aiocoll trace` makes of slow and stuck jobs, and of files that are not as they were written."""

import asyncio
import gzip
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import aiocoll
from aiocoll.cli import main
from aiocoll.testing import run_ranks
from support.commands import ROOT

NASTY = '\x1b[2J"\n</script>\udc80'


def trace_command(*args):
    return CliRunner().invoke(main, ["trace", *map(str, args)])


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


def test_files_in_subfolders_and_gzipped_files_count_once(traces, tmp_path_factory):
    expected = trace_command(traces).stdout
    first, second, third = sorted(traces.glob("*.jsonl"))
    (nested := traces / "node0" / "traces").mkdir(parents=True)
    first.rename(nested / first.name)
    (nested / "loop").symlink_to(traces)
    (traces / "node1").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    (traces / "node1" / f"{second.name}.gz").write_bytes(gzip.compress(second.read_bytes()))
    second.unlink()
    result = trace_command(traces)
    assert (result.stdout, result.stderr) == (expected, "")

    packed = gzip.compress(third.read_bytes())
    third.with_suffix(".jsonl.gz").write_bytes(packed[:-30])
    (traces / "plain.jsonl.gz").write_text("not gzip")
    result = trace_command(traces)
    assert result.stdout == expected
    assert "jsonl.gz' is a copy" in result.stderr
    assert "plain.jsonl.gz' is no trace" in result.stderr
    third.unlink()
    result = trace_command(traces)
    assert result.exit_code == 0
    assert "jsonl.gz' is cut short" in result.stderr


def test_a_file_is_read_as_far_as_it_goes(traces):
    (path,) = traces.glob("rank-2-*")
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:10]) + lines[10][:25])
    (traces / "empty.jsonl").touch()
    (traces / "deep.jsonl").write_text("[" * 5000)
    (traces / "folder.jsonl").mkdir()
    shutil.copy(path, traces / f"{path.stem} (1).jsonl")
    result = trace_command(traces, "-o", traces / "out.json")
    assert "cut short or damaged: 1 of its lines" in result.stderr
    for complaint in "empty.jsonl' is no trace", "deep.jsonl' is no trace", "folder.jsonl' cannot be read":
        assert complaint in result.stderr
    assert "(1).jsonl' is a copy" in result.stderr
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


async def test_a_failure_is_told_in_the_ranks_of_the_job(tmp_path):
    async def rank(ctx):
        async with await ctx.split(min(ctx.rank, 1)) as part:
            if ctx.rank == 1:
                with pytest.raises(TimeoutError):
                    await part.barrier(timeout=0.01)
            await ctx.barrier()

    await run_ranks(rank, 3, trace=tmp_path)
    (line,) = [line for line in trace_command(tmp_path).stdout.splitlines() if "failed" in line]
    assert line.startswith("  barrier(algorithm=shared) failed on rank 1: ")
    assert line.endswith("; there is no trace of it on rank 2")


async def test_a_rank_that_blocks_after_a_wait_is_not_shown_waiting(tmp_path):
    async with aiocoll.local_group(2, trace=tmp_path) as (early, late):
        barrier = early.barrier()
        while "never ended" not in trace_command(tmp_path).stdout:
            await asyncio.sleep(0.01)
        await asyncio.gather(barrier, late.barrier())
        assert "never ended" not in trace_command(tmp_path).stdout


async def test_messages_that_never_end_are_shown(tmp_path):
    async with aiocoll.local_group(2, trace=tmp_path) as contexts:
        receives = [ctx.recv(src=1 - ctx.rank, tag=5) for ctx in contexts]
        while sum(b"null" in path.read_bytes() for path in tmp_path.iterdir()) < 2:
            await asyncio.sleep(0.01)
        assert "  recv with tag 5 never ended on ranks 0-1\n" in trace_command(tmp_path).stdout
        for receive in receives:
            receive.cancel()


async def test_ranks_that_take_turns_are_not_blamed(tmp_path):
    async with aiocoll.local_group(3, trace=tmp_path) as contexts:
        for turn in 0, 1, 2, 0:
            await asyncio.gather(*(ctx.barrier() for ctx in contexts[turn:] + contexts[:turn]))
    assert "no rank is usually last" in trace_command(tmp_path).stdout


def test_runs_are_told_apart_and_missing_files_noticed(traces, monkeypatch):
    shutil.copy(next((ROOT / "tests/cli/traces-v1").glob("rank-0-*")), traces)
    monkeypatch.setenv("HOME", str(traces))
    output = trace_command("~", "--output=~/all runs.json").stdout
    assert output.count("group ") == 2
    assert output.count("only 1 of 2 ranks have a file") == output.count("rank 1 is usually last") == 1
    assert "default: rank 0 on node0, run 1a0f7f0401d2e140" in (traces / "all runs.json").read_text()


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
