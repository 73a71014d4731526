"""What `aiocoll run` says of a stuck job on SIGUSR1."""

import contextlib
import signal
import subprocess
import textwrap
import time

import pytest

from aiocoll._diagnostics.inspection import ContextReport, PendingCall, ProcessReport
from aiocoll.cli._run.verdict import verdict
from support.commands import AIOCOLL

JOB = """\
import asyncio, os, re, signal, time, numpy as np, psutil, aiocoll
async def main():
    async with aiocoll.connect() as ctx:
        await ctx.barrier()
        print("ready")
        last = ctx.rank == ctx.size - 1
{}
{}
aiocoll.run(main())
"""


@contextlib.contextmanager
def stuck_job(folder, ranks, body, before=""):
    """Returns a function that asks for the recorders and the verdict. `body` starts on line 7 of job.py."""
    (folder / "job.py").write_text(JOB.format(textwrap.indent(body, 8 * " "), before))
    command = [*AIOCOLL, "run", "-n", str(ranks), "--keep-going", "--grace", "0.1", "job.py"]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:

        def ask():
            job.send_signal(signal.SIGUSR1)
            lines = []
            for line in job.stderr:
                lines.append(line.rstrip("\n").replace(f"{folder}/", ""))
                if line.startswith("aiocoll: "):
                    return lines[:-1], lines[-1].removeprefix("aiocoll: ")
            raise AssertionError(f"the job has ended: {lines}")

        try:
            assert all("ready" in job.stdout.readline() for _ in range(ranks))
            yield ask
        finally:
            job.terminate()


def settles_on(ask, expected):
    """Asks until the ranks have reached the places where they stay, and returns the recorders."""
    deadline = time.monotonic() + 40
    recorders, said = ask()
    while said != expected and time.monotonic() < deadline:
        time.sleep(0.02)
        recorders, said = ask()
    assert said == expected
    return recorders


def test_the_stalled_rank_is_named_with_its_line(tmp_path):
    body = (
        "for step in range(1, 42):\n"
        "    if last and step == 41: time.sleep(600)\n"
        "    await ctx.allreduce(np.ones(4))"
    )
    expected = "ranks 0-2 wait in allreduce #41; rank 3 has not called it, and is running job.py:8"
    with stuck_job(tmp_path, 4, body) as ask:
        recorders = settles_on(ask, expected)
    for rank in range(4):
        assert any(line.startswith(f"[{rank}]   allreduce #40 (float64[4], op=sum") for line in recorders)


BARRIER = "ranks 0-1 wait in barrier #1; rank 2 "
CASES = {
    "suspended": (
        "await asyncio.Event().wait()",
        BARRIER + "has not called it, and is suspended at job.py:7",
    ),
    "in a library": (
        "psutil.Process().parent().wait()",
        BARRIER + "has not called it, and is running job.py:7",
    ),
    "in a recv": ("await ctx.recv(src=0)", BARRIER + "has not called it, and waits in recv for rank 0"),
    "stopped": ("os.kill(os.getpid(), signal.SIGSTOP)", BARRIER + "is stopped"),
    "holding the GIL": (
        "re.match('(a+)+$', 99 * 'a' + 'b')",
        BARRIER + "gave no answer in 2 s, as when a long computation holds the GIL",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("instead", "expected"), CASES.values(), ids=CASES)
def test_what_the_absent_rank_does_is_told(tmp_path, instead, expected):
    with stuck_job(tmp_path, 3, f"if last: {instead}\nawait ctx.barrier()") as ask:
        settles_on(ask, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(
            "call = ctx.allreduce(np.ones(2**24))\nif last: time.sleep(600)\nawait call",
            "ranks 0-1 wait in allreduce #1; rank 2 has called allreduce #1, and is running job.py:8",
            id="blocked after calling",
        ),
        pytest.param(
            "part = await ctx.split(min(ctx.rank, 1))\n"
            "if last: time.sleep(600)\n"
            "await (part.barrier(tag='\\x1b') if ctx.rank else asyncio.sleep(600))",
            r"rank 1 waits in barrier #0 with tag '\x1b' of ranks 1-2; "
            "rank 2 has not called it, and is running job.py:8",
            id="in a derived context",
        ),
        pytest.param(
            "await (asyncio.sleep(600) if last else ctx.subgroup(range(3)))",
            "ranks 0-1 wait in subgroup #0; rank 2 has not called it, and is suspended at job.py:7",
            id="in a context that one lacks",
        ),
        pytest.param(
            "if last: os._exit(3)\nawait asyncio.sleep(600)",
            "no rank that answered waits in a call; ranks 0-1 are suspended at job.py:8; "
            "rank 2 exited with code 3",
            id="dead",
        ),
    ],
)
def test_other_ways_to_be_stuck(tmp_path, body, expected):
    with stuck_job(tmp_path, 3, body) as ask:
        settles_on(ask, expected)


@pytest.mark.slow
def test_a_rank_that_never_connects_is_told_from_those_that_wait_for_it(tmp_path):
    late = "print('ready'); time.sleep(600 * (os.environ['AIOCOLL_RANK'] == '2'))"
    with stuck_job(tmp_path, 3, "pass", before=late) as ask:
        settles_on(
            ask,
            "no rank that answered waits in a call; ranks 0-1 are suspended at job.py:3; "
            "rank 2 has not connected",
        )


def report(rank, size, *pending, running=""):
    context = ContextReport((1, 0), rank, list(range(size)), "", list(pending), [])
    return ProcessReport(rank, running, bool(running), [], [context])


def test_a_long_chain_is_followed_to_its_end():
    chain = [report(rank, 50, PendingCall("recv", "", None, 100 - rank, [rank + 1])) for rank in range(49)]
    clauses = verdict([*chain, report(49, 50, running="job.py:1")], {}).split("; ")
    assert clauses[0] == "rank 0 waits in recv for rank 1"
    assert clauses[-2:] == ["rank 48 waits in recv for rank 49", "rank 49 is running job.py:1"]
    assert len(clauses) == 8


def test_a_circle_is_told_once():
    circle = [report(rank, 2, PendingCall("send", "", None, 2 - rank, [1 - rank])) for rank in range(2)]
    assert verdict(circle, {}) == "rank 0 waits in send for rank 1; rank 1 waits in send for rank 0"


def test_ranks_that_differ_and_ranks_elsewhere():
    calls = [PendingCall(f"{name} #0", f"{name}()", (b"c", 0), 1, []) for name in ("barrier", "scan")]
    assert verdict([report(rank, 5, call) for rank, call in enumerate(calls)], {2: "is stopped"}) == (
        "rank 0 waits in barrier #0; rank 1 waits in scan(); rank 2 is stopped; ranks 3-4 are on another host"
    )
