"""One unchanged script under real launchers, on test hosts."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from aiocoll.cli import main
from support.commands import AIOCOLL, ROOT
from support.hosts import Cluster
from support.launchers import need, run_on, running

HELLO = ROOT / "examples/hello.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPICH = Path(os.environ.get("MPICH_VENV", ROOT / ".venv-mpich"))
SECRET = {"AIOCOLL_TOKEN": "s3cret"}

# In ssh's place: runs a command on the test host that has the address given.
REMOTE_SHELL = """\
#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$((${{1##*.}} - 1))
shift
exec ip netns exec {prefix}$host unshare --uts sh -c "hostname host$host; $*"
"""
# The last rank puts the launcher's store through the conformance suite, while the others wait.
CONFORMANCE = """
    from support import stores
    async def main():
        async with aiocoll.connect() as ctx:
            if ctx.rank == ctx.size - 1:
                for check in stores.CHECKS:
                    await stores.run_check(check, ctx._member.settings.store)
                print("conforms")
            await ctx.barrier()
    aiocoll.run(main())
"""


@pytest.fixture
def cluster():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "script.py"
        path.write_text("import asyncio, os, sys, time, aiocoll\n" + textwrap.dedent(body))
        return path

    return write


def assert_greeted(output, size):
    total = " ".join(str(size * index + sum(range(size))) for index in range(3))
    greetings = re.findall(r"rank (\d+) of (\d+) has the sum \[ ?(.*?)\]", re.sub(" +", " ", output))
    assert sorted(greetings) == [(str(rank), str(size), total) for rank in range(size)], output


@pytest.fixture(params=["Open MPI", "MPICH"])
def mpirun(request, cluster, tmp_path):
    """Runs a Python script with as many ranks on each host as `slots` says, by a hostfile."""
    need("mpi4py")
    shell, hostfile = tmp_path / "remote-shell", tmp_path / "hostfile"
    shell.write_text(REMOTE_SHELL.format(prefix=cluster.namespace("")))
    shell.chmod(0o755)
    if request.param == "Open MPI":
        line = "{} slots={}\n"
        command = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--bind-to", "none"]
        command += ["--prtemca", "plm_ssh_agent", shell, "--hostfile", hostfile]
        variables = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_mpi_yield_when_idle": "1"}
    else:
        line = "{}:{}\n"
        command = [MPICH / "bin/mpiexec", "-launcher", "ssh", "-launcher-exec", shell, "-f", hostfile]
        command += ["-localhost", cluster.address(0)]
        variables = {
            "MPI4PY_LIBMPI": str(MPICH / "lib/libmpi.so.12"),
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
        }
    if not command[0].exists():
        pytest.skip(f"{request.param} is not installed")

    def run(slots, path, **options):
        hostfile.write_text("".join(line.format(cluster.address(h), n) for h, n in enumerate(slots)))
        return run_on(
            cluster, *command, "-n", sum(slots), sys.executable, path, **variables, **SECRET, **options
        )

    return run


@pytest.mark.slow
def test_mpirun_across_hosts(mpirun):
    assert_greeted(mpirun([2, 1], HELLO), 3)


@pytest.mark.slow
def test_mpi_store_conforms(mpirun, script):
    assert "conforms" in mpirun([2], script(CONFORMANCE))


@pytest.mark.slow
def test_the_loop_turns_while_mpi_starts_and_the_program_can_use_mpi(mpirun, script, tmp_path):
    path = script(f"""
        flag = {str(tmp_path / "turned")!r}
        async def main():
            if aiocoll._settings.resolve().rank:
                while not os.path.exists(flag):
                    time.sleep(0.01)
            connecting = asyncio.create_task(aiocoll.connect())
            while "mpi4py.MPI" not in sys.modules:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            open(flag, "w").close()
            async with await connecting as ctx:
                from mpi4py import MPI
                assert MPI.COMM_WORLD.allreduce(1) == ctx.size
                is_quiet = aiocoll._stores.mpi._courier()._quiet.is_set
                first_step = MPI.Comm.Create_keyval(delete_fn=lambda *_: print(f"quiet: {{is_quiet()}}"))
                MPI.COMM_SELF.Set_attr(first_step, None)
                MPI.Finalize()
                await ctx.barrier()
            try:
                await aiocoll.connect()
            except aiocoll.RendezvousError as error:
                print(error)
        aiocoll.run(main())
    """)
    output = mpirun([2], path)
    assert output.count("MPI has been finalized") == output.count("quiet: True") == 2


@pytest.mark.slow
def test_a_program_that_started_mpi_itself(mpirun, script):
    assert_greeted(mpirun([2], script("from mpi4py import MPI\n" + HELLO.read_text())), 2)


@pytest.mark.slow
def test_an_mpi_process_that_never_connects(mpirun, script):
    path = script("""
        if aiocoll._settings.resolve().rank:
            time.sleep(600)
        aiocoll.run(aiocoll.connect(connect_timeout=1))
    """)
    assert "some process has not started MPI" in mpirun([2], path, fails=True)


def test_mpirun_without_mpi4py(cluster, script):
    path = script("sys.modules['mpi4py'] = None\n" + HELLO.read_text())
    output = run_on(cluster, sys.executable, path, fails=True, PMI_RANK="0", PMI_SIZE="2")
    assert "pip install 'aiocoll[mpi]'" in output


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_torchrun_across_hosts(cluster):
    need("torch")
    command = [*TORCHRUN, "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={cluster.address(0)}:29400"]
    places = [
        (f"--rdzv-conf=is_host={host == 0}", f"--local-addr={cluster.address(host)}") for host in (0, 1)
    ]
    with (
        running(cluster, 0, *command, *places[0], HELLO, **SECRET) as first,
        running(cluster, 1, *command, *places[1], HELLO, **SECRET) as second,
    ):
        assert_greeted(first() + second(), 2)


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_torchrun_restarts_after_a_leader_was_killed_and_its_store_conforms(cluster, script):
    need("torch")
    first_life = """
    async def die_while_leading():
        from support import stores
        leading = asyncio.create_task(aiocoll.connect())
        async with stores.opened(aiocoll._settings.resolve().store) as store:
            await store.get("aiocoll/default")
        os.kill(os.getpid(), 9)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        aiocoll.run(die_while_leading()) if os.environ["RANK"] == "0" else time.sleep(600)
    """
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    assert "conforms" in run_on(cluster, *command, script(first_life.rstrip(" ") + CONFORMANCE))


@pytest.mark.slow
def test_aiocoll_run_across_hosts(cluster):
    command = [*AIOCOLL, "run", "-n", 2, "--nnodes", 2, "--node-rank"]
    store = f"{cluster.address(0)}:29400"
    with (
        running(cluster, 1, *command, 1, HELLO, AIOCOLL_STORE=store, **SECRET) as second,
        running(cluster, 0, *command, 0, "--store", store, HELLO, **SECRET) as first,
    ):
        assert_greeted(first() + second(), 4)
        assert "[3] rank 3" in second()
        assert "token" not in first()


def test_a_later_host_names_its_ranks_as_the_job_does(cluster, script):
    path = script("sys.exit(os.environ['AIOCOLL_LOCAL_RANK'] == '1')")
    options = "-n", 2, "--nnodes", 3, "--node-rank", 2, "--store", "/unused"
    assert "rank 5 exited with code 1" in run_on(cluster, *AIOCOLL, "run", *options, path, fails=True)


def test_slurms_variables_form_a_group(cluster):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"} | SECRET
    step["SLURM_STEP_NODELIST"] = cluster.address(0)[:-1] + "[1-2]"
    with (
        running(cluster, 0, sys.executable, HELLO, SLURM_PROCID="0", **step) as first,
        running(cluster, 1, sys.executable, HELLO, SLURM_PROCID="1", **step) as second,
    ):
        assert_greeted(first() + second(), 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--nnodes 2 --store /unused", "needs --node-rank"),
        ("--nnodes 2 --node-rank 2 --store /unused", "less than --nnodes"),
        ("--node-rank 1", "less than --nnodes"),
        ("--nnodes 2 --node-rank 0", "needs --store"),
        ("--store redis://:hunter2@127.0.0.1/x", "number for its database"),
        ("--store mpi://", "only processes that mpirun starts"),
    ],
)
def test_bad_options(options, message):
    result = CliRunner().invoke(main, ["run", "-n", "1", *options.split(), str(HELLO)])
    assert result.exit_code == 2
    assert message in result.output
    assert "hunter2" not in result.output
