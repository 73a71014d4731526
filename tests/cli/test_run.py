import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from click.testing import CliRunner

from aiocoll._launch.job import Exit
from aiocoll.cli import main
from aiocoll.cli._run.blame import root_cause
from aiocoll_transports.net.processors import these_processors
from support.commands import AIOCOLL, aiocoll_command
from support.processes import survivors

PREAMBLE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['AIOCOLL_RANK'])\n"


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "script.py"
        path.write_text(PREAMBLE + textwrap.dedent(body))
        return path

    return write


@contextlib.contextmanager
def launcher(*args):
    command = [*AIOCOLL, "run", *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ranks_get_their_place_arguments_and_input(script, tmp_path):
    script("""
        names = "AIOCOLL_SIZE", "OMP_NUM_THREADS", "AIOCOLL_TOKEN", "AIOCOLL_STORE"
        print(rank, sys.argv[1:], repr(sys.stdin.read()), *(os.environ[name] for name in names), sep="|")
        print("aside", file=sys.stderr)
    """)
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment["AIOCOLL_TOKEN"] = "stale"
    done = aiocoll_command(
        "run", "-n", 2, "-m", "script", "-n", "--help", input="fed", cwd=tmp_path, env=environment
    )
    assert done.returncode == 0
    assert sorted(done.stderr.splitlines()) == ["[0] aside", "[1] aside"]
    first, second = (line.split("|") for line in sorted(done.stdout.splitlines()))
    threads = str(max(1, int(these_processors().capacity) // 2))
    assert first[:5] == ["[0] 0", "['-n', '--help']", "'fed'", "2", threads]
    assert second[:3] == ["[1] 1", "['-n', '--help']", "''"]
    assert first[5:] == second[5:]
    assert len(first[5]) >= 32
    assert first[6].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("flags", ["-np 2", "--nproc_per_node=2 --node_rank 0"])
def test_spellings_of_other_launchers(flags):
    done = aiocoll_command("run", *flags.split(), "--no-prefix", "--no-python", "echo", "--a_b")
    assert done.stdout == "--a_b\n" * 2


def test_bytes_long_lines_and_unfinished_lines_come_through(script):
    path = script(r"""
        sys.stdout.buffer.write(b"\xff\x00[bold]\r\n\n" + b"%d" % rank * 1_000_000 + b"\nno end")
    """)
    lines = aiocoll_command("run", "-n", 2, path, text=False).stdout.split(b"\n")
    for rank in b"0", b"1":
        own = [line[4:] for line in lines if line.startswith(b"[%s] " % rank)]
        assert own == [b"\xff\x00[bold]\r", b"", rank * 1_000_000, b"no end"]
    assert len(lines) == 9


def test_unfinished_line_shows_while_the_rank_runs(script):
    with launcher("-n", 1, script("print('wait', end=''); time.sleep(600)")) as process:
        assert process.stdout.read(8) == "[0] wait"


def test_root_cause_is_reported_though_its_peer_ends_first(script):
    path = script("""
        import aiocoll, psutil

        async def main():
            async with aiocoll.connect() as ctx:
                peer = psutil.Process(await ctx.broadcast_object(os.getpid()))
                if rank == 1:
                    ctx.abort()
                    peer.wait()
                    raise KeyError("the real problem")
                await ctx.barrier()

        aiocoll.run(main())
    """)
    done = aiocoll_command("run", "-n", 2, "--grace", 20, path)
    assert done.returncode == 1
    assert "[0] aiocoll.PeerLostError" in done.stderr or "[0] aiocoll.AbortedError" in done.stderr
    assert done.stderr.splitlines()[-2:] == [
        "KeyError: 'the real problem'",
        "aiocoll: rank 1 exited with code 1; then rank 0 ended",
    ]


GROUP = b"""  + Exception Group Traceback (most recent call last):
  |   File "x.py", line 1, in <module>
  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)
  +-+---------------- 1 ----------------
    | Traceback (most recent call last):
    |   File "x.py", line 5, in work
    | %s: text
    +------------------------------------
"""
PLAIN = b'Traceback (most recent call last):\n  File "x.py", line 1\n    f()\n%s: text\nmore: text\n'


@pytest.mark.parametrize("form", [PLAIN, GROUP, PLAIN % b"OSError" + PLAIN], ids=["plain", "group", "chain"])
@pytest.mark.parametrize(
    ("raised", "blamed"), [(b"aiocoll.PeerLostError", 1), (b"aiocoll.AbortedError", 1), (b"KeyError", 0)]
)
def test_blame_passes_over_ranks_that_only_lost_a_peer(form, raised, blamed):
    exits = [Exit(0, 1, told_to_stop=False), Exit(1, 3, told_to_stop=False)]
    assert root_cause(exits, {0: form % raised, 1: b""}).rank == blamed


def test_killed_rank_sets_the_status_and_a_stubborn_one_gets_term_then_kill(script, tmp_path, capfd):
    os.mkfifo(tmp_path / "ready")
    path = script("""
        if rank == 1:
            open(sys.argv[1]).close()
            os.kill(os.getpid(), signal.SIGALRM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpgrp())
        time.sleep(600)
    """)
    with launcher("-n", 2, "--grace", "300ms", path, tmp_path / "ready") as process:
        # A handler might not get to run within the grace. This one's status tells which signal came first.
        witness = subprocess.Popen(["sleep", "600"], process_group=int(process.stdout.readline().split()[1]))
        (tmp_path / "ready").write_text("")
        assert witness.wait() == -signal.SIGTERM
        assert process.wait() == 128 + signal.SIGALRM
    assert "rank 1 was killed by SIGALRM" in capfd.readouterr().err


def test_keep_going_lets_survivors_finish(script):
    path = script("sys.exit(7) if rank else time.sleep(0.3); print('finished')")
    done = aiocoll_command("run", "-n", 2, "--keep-going", "--grace", 0, path)
    assert (done.returncode, done.stdout) == (7, "[0] finished\n")


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM], ids=lambda signum: signum.name)
def test_signal_reaches_each_rank_once(script, signum):
    path = script("""
        wanted = {signal.SIGINT, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready")
        print(signal.sigwait(wanted).name, signal.sigtimedwait(wanted, 0.2))
        sys.exit(1)
    """)
    with launcher("-n", 2, path) as process:
        for _ in range(2):
            process.stdout.readline()
        os.killpg(process.pid, signum)  # as a terminal does
        process.send_signal(signum)  # as a wrapper does
        assert sorted(process.stdout) == [f"[{rank}] {signum.name} None\n" for rank in range(2)]
        assert process.wait() == 128 + signum


def test_signal_that_lands_on_another_thread_of_the_launcher_stops_the_job():
    """As it may when SIGCONT follows at once, which `timeout` and systemd send."""
    with launcher("-n", 1, "--no-python", "sh", "-c", "echo ready; sleep 600") as process:
        process.stdout.readline()
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
            pass
        os.kill(psutil.Process(process.pid).threads()[-1].id, signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize("launcher_is_killed", [False, True])
def test_no_descendant_outlives_the_launcher(script, launcher_is_killed):
    path = script(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
        time.sleep({600 * launcher_is_killed})
    """)
    with launcher("-n", 2, path) as process:
        pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()[1:]]
        if launcher_is_killed:
            process.kill()
        assert process.wait() == (-signal.SIGKILL if launcher_is_killed else 0)
    assert len(pids) == 4
    assert survivors(pids) == []


def test_job_ends_when_its_output_is_no_longer_read():
    with launcher("-n", 2, "--no-python", "yes") as process:
        assert process.stdout.readline().endswith("] y\n")
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "-n", "0", "x.py"], "0 is not in the range"),
        (["run", "-n", "2", "absent.py"], "no file 'absent.py'"),
        (["run", "-n", "2", "--no-python", "./absent"], "'./absent' is not a program"),
        (["run", "-n", "2", "--grace", "soon", "x.py"], "'soon' is not a duration"),
        (["run", "x.py", "-n", "2"], "ranks before the script"),
        (["store", "--host", "127.0.0.1:29400"], "give the port with --port"),
        (["rnu"], "Did you mean 'run'"),
    ],
)
def test_bad_arguments_are_explained(args, message):
    result = CliRunner().invoke(main, args)
    assert result.exit_code == 2
    assert message in result.stderr


def test_subcommands_load_only_when_used():
    code = (
        "import sys, aiocoll.cli._run; print({'rich', 'ml_dtypes', 'aiocoll.cli._bench'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
