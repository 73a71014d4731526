"""Launchers' variables. Slurm's and Kubernetes' are as documented; neither runs here."""

import asyncio

import pytest

import aiocoll
from aiocoll._settings import launchers, resolve
from aiocoll._settings.launchers import detect_launcher
from aiocoll._stores.server import store_holds
from support.net import free_port, until
from support.stores import TOKEN, cancel, opened

BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "gpu[01-09]"}
SRUN = BATCH | {
    "SLURM_PROCID": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
}
TORCH = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "5"}
PMI = {"PMI_RANK": "3", "PMI_SIZE": "4"}
OURS = {"AIOCOLL_STORE": "node:1", "AIOCOLL_RANK": "0", "AIOCOLL_SIZE": "9"}


def place(environ, **arguments):
    settings = resolve(environ=environ, **arguments)
    return settings.store, settings.rank, settings.size


@pytest.mark.parametrize(
    ("environ", "name", "expected"),
    [
        (TORCHRUN, "torchrun", ("torch://head:29500", 1, 2)),
        (TORCHRUN | {"MASTER_ADDR": "::1"}, "torchrun", ("torch://[::1]:29500", 1, 2)),
        (TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "False"}, "torchrun", ("tcp://head:29501", 1, 2)),
        (TORCH, "torch's variables", ("tcp://head:29501", 1, 2)),
        (OPEN_MPI, "Open MPI", ("mpi://", 2, 5)),
        (PMI, "MPICH", ("mpi://", 3, 4)),
        (SRUN, "Slurm", ("tcp://gpu07:20427", 3, 4)),
        (SRUN | {"SLURM_STEP_ID": "1"}, "Slurm", ("tcp://gpu07:20428", 3, 4)),
        (SRUN | PMI, "Slurm", ("tcp://gpu07:20427", 3, 4)),
        (SRUN | PMI | {"MPI_LOCALRANKID": "0"}, "MPICH", ("mpi://", 3, 4)),
        (SRUN | OPEN_MPI, "Open MPI", ("mpi://", 2, 5)),
        (SRUN | OPEN_MPI | TORCHRUN, "torchrun", ("torch://head:29500", 1, 2)),
        (SRUN | OURS, "aiocoll run", ("node:1", 0, 9)),
        (SRUN | {"AIOCOLL_STORE": "/shared"}, "Slurm", ("/shared", 3, 4)),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, "Slurm", (None, 0, 1)),
        (SRUN | {"PMIX_RANK": "3", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, "Slurm", ("tcp://gpu07:20427", 3, 4)),
        (SRUN | {"PALS_RANKID": "3"}, "Slurm", ("tcp://gpu07:20427", 3, 4)),
        (OPEN_MPI | {"PMIX_RANK": "2"}, "Open MPI", ("mpi://", 2, 5)),
        (TORCH | {"PALS_RANKID": "1", "PMIX_RANK": "1"}, "torch's variables", ("tcp://head:29501", 1, 2)),
        ({"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "2"}, "Flux", ("mpi://", 1, 2)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2", "PMIX_RANK": "1"}, "jsrun", ("mpi://", 1, 2)),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"}, "MVAPICH", ("mpi://", 1, 2)),
    ],
)
def test_launcher(environ, name, expected):
    assert detect_launcher(environ).name == name
    assert place(environ) == expected


@pytest.mark.parametrize(
    "environ",
    [
        {},
        BATCH,
        SRUN | {"SLURM_STEP_ID": "4294967290"},
        {"RANK": "1"},
        dict.fromkeys(TORCHRUN | OPEN_MPI, " "),
    ],
    ids=["nothing", "batch script", "salloc's shell", "a stray variable", "empty variables"],
)
def test_one_process_is_one_rank(environ):
    assert detect_launcher(environ) is None
    assert place(environ) == (None, 0, 1)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("variable", "others"),
    [
        ("PMIX_RANK", {}),
        ("PMIX_RANK", SRUN | {"PMIX_NAMESPACE": "prterun-gpu07-1@1"}),
        ("PALS_RANKID", {}),
        ("ALPS_APP_PE", {}),
        ("PMI_RANK", {}),
        ("PMI_ID", {"PMI_PORT": "head:1"}),
    ],
)
def test_a_launcher_that_tells_no_size_makes_no_lone_ranks(variable, others, rank):
    environ = others | {variable: str(rank)}
    with pytest.raises(ValueError, match=f"{variable}={rank} needs a size.*AIOCOLL_SIZE"):
        place(environ)
    assert place(environ | {"AIOCOLL_SIZE": "2"}) == ("mpi://", rank, 2)
    assert place(environ, size=1) == (None, 0, 1)


def test_torchs_rank_and_size_alone_make_no_lone_ranks():
    with pytest.raises(ValueError, match="WORLD_SIZE=2 needs a store"):
        place({"RANK": "0", "WORLD_SIZE": "2"})


async def test_the_first_task_on_slurms_first_node_serves_whatever_its_rank(monkeypatch):
    """As under `srun -w c1 a.out : -w a1 b.out`, which lists the nodes as a1,c1 and puts rank 0 on c1."""
    port = free_port()
    monkeypatch.setattr(launchers, "SLURM_PORTS", [port])
    task = SRUN | {
        "SLURM_STEP_NODELIST": "127.0.0.1,c1",
        "SLURMD_NODENAME": "127.0.0.1",
        "SLURM_LOCALID": "0",
    }
    for change in {"SLURMD_NODENAME": "c1"}, {"SLURM_LOCALID": "1"}, TORCHRUN, {"SLURM_STEP_NODELIST": "a1"}:
        assert not launchers.is_chosen_to_serve("127.0.0.1", port, task | change)
    for name, value in task.items():
        monkeypatch.setenv(name, value)
    rank_3 = asyncio.create_task(aiocoll.connect(token=TOKEN))
    await until(lambda: store_holds(port))
    monkeypatch.undo()
    async with opened(f"tcp://127.0.0.1:{port}") as store:
        await store.set("key", b"served")
        assert await store.get("key") == b"served"
    await cancel(rank_3)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n-[003,7-9],m", "n-003"), ("r[1-2]n[01-16].ib,x[1,2]", "r1n01.ib")],
)
def test_first_slurm_node(nodes, first):
    assert place(SRUN | {"SLURM_STEP_NODELIST": nodes})[0] == f"tcp://{first}:20427"


def test_arguments_win_and_a_rank_is_not_carried_into_another_group():
    assert place(OPEN_MPI, size=1) == (None, 0, 1)
    assert place(OPEN_MPI, rank=0) == ("mpi://", 0, 5)
    assert place(OPEN_MPI, rank=1, size=2) == ("mpi://", 1, 2)
    assert place(TORCHRUN, options={"join": True})[0] == "torch://head:29500"
    with pytest.raises(ValueError, match="size=3 needs a rank"):
        place(OPEN_MPI, size=3)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE='two' must be a whole number"),
        ({"RANK": "2"}, "RANK=2 is out of range for WORLD_SIZE=2"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT='http' must be a port"),
        ({"MASTER_PORT": ""}, "WORLD_SIZE=2 needs a store"),
    ],
)
def test_a_bad_variable_is_named(change, pattern):
    with pytest.raises(ValueError, match=pattern):
        place(TORCHRUN | change)


def test_kubernetes(tmp_path, monkeypatch):
    hosts = tmp_path / "hosts"
    monkeypatch.setattr(launchers, "_HOSTS_FILE", hosts)
    pod = {"JOB_COMPLETION_INDEX": "2", "HOSTNAME": "my-job-2"}
    with pytest.raises(ValueError, match=r"JOB_COMPLETION_INDEX=2 needs a size.*AIOCOLL_SIZE"):
        place(pod)
    assert place(pod | {"AIOCOLL_SIZE": "1"}) == (None, 0, 1)
    pod["AIOCOLL_SIZE"] = "3"
    hosts.write_text("127.0.0.1\tlocalhost\n10.77.0.3\tmy-job-2\n")
    with pytest.raises(ValueError, match="needs a store"):
        place(pod)
    hosts.write_text("127.0.0.1\tlocalhost\n10.77.0.3\tmy-job-2.ranks.team.svc.cluster.local\tmy-job-2\n")
    assert place(pod) == ("tcp://my-job-0.ranks.team.svc.cluster.local:29400", 2, 3)
    assert place(pod | {"HOSTNAME": "my-job-2.ranks.team.svc.cluster.local"}) == place(pod)


@pytest.mark.parametrize("node", ["node-2", "node-7"])
def test_a_pod_on_the_host_network_does_not_take_its_node_for_itself(tmp_path, monkeypatch, node):
    hosts = tmp_path / "hosts"
    monkeypatch.setattr(launchers, "_HOSTS_FILE", hosts)
    hosts.write_text(f"# Kubernetes-managed hosts file (host network).\n10.77.0.3 {node}.internal {node}\n")
    pod = {"JOB_COMPLETION_INDEX": "2", "HOSTNAME": node, "AIOCOLL_SIZE": "3"}
    with pytest.raises(ValueError, match=r"hostNetwork.*AIOCOLL_STORE.*ClusterFirstWithHostNet"):
        place(pod)
    assert place(pod | {"AIOCOLL_STORE": "train-0.ranks:29400"}) == ("train-0.ranks:29400", 2, 3)
