"""The launchers that start ranks for us, known by the variables that they set."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

Environ = Mapping[str, str]

KUBERNETES_PORT = 29400
# Below the ports that Linux gives to outgoing connections, and below torch's 29400 and 29500.
SLURM_PORTS = range(20000, 29000)
_SLURM_PSEUDO_STEPS = 0xFFFFFFF0  # From here on: the batch script, salloc's shell, and the like.
_HOSTS_FILE = "/etc/hosts"
_HOST_NETWORK = "# Kubernetes-managed hosts file (host network)"


class Launcher(NamedTuple):
    name: str
    rank: str
    """The variable that holds the rank."""
    size: str | None
    """The variable that holds the size, if there is one."""
    store: Callable[[Environ], str | None]
    """The URL at which its ranks can meet, if that can be known."""


def detect_launcher(environ: Environ = os.environ) -> Launcher | None:
    """What started this process. Of nested launchers, as in `srun torchrun`, the usual inner one."""

    def has(*variables: str | None) -> bool:
        return all(environ.get(variable, "").strip() for variable in variables if variable)

    step = environ.get("SLURM_STEP_ID", "").strip()
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is one process.
    under_srun = step.isdecimal() and int(step) < _SLURM_PSEUDO_STEPS
    # srun offers PMIx too, but it may also have started the daemons of another PMIx launcher.
    pmix_is_sruns = under_srun and environ.get("PMIX_NAMESPACE", "slurm.").startswith("slurm.")
    for launcher, applies in (
        (Launcher("aiocoll run", "AIOCOLL_RANK", "AIOCOLL_SIZE", lambda _: None), has("AIOCOLL_STORE")),
        (Launcher("torchrun", "RANK", "WORLD_SIZE", _torch_store), has("TORCHELASTIC_RUN_ID")),
        (Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", _mpi_store), True),
        # `srun --mpi=pmi2` sets PMI_RANK as well, and its ranks need no MPI.
        (Launcher("MPICH", "PMI_RANK", "PMI_SIZE", _mpi_store), has("MPI_LOCALRANKID") or not under_srun),
        (Launcher("torch's variables", "RANK", "WORLD_SIZE", _torch_store), has("MASTER_ADDR")),
        (Launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", _mpi_store), True),
        (Launcher("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", _mpi_store), True),
        (Launcher("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", _mpi_store), True),
        (Launcher("PMIx", "PMIX_RANK", None, _mpi_store), not pmix_is_sruns),
        (Launcher("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _slurm_store), under_srun),
        (Launcher("Kubernetes", "JOB_COMPLETION_INDEX", None, _kubernetes_store), True),
        # These do not tell enough, but to ignore them would run the job as so many lone ranks.
        (Launcher("PALS", "PALS_RANKID", None, _mpi_store), True),
        (Launcher("ALPS", "ALPS_APP_PE", None, _mpi_store), True),
        (Launcher("PMI", "PMI_RANK", None, _mpi_store), True),
        (Launcher("PMI", "PMI_ID", None, _mpi_store), has("PMI_PORT")),
        (Launcher("torch's variables", "RANK", "WORLD_SIZE", _torch_store), True),
    ):
        if applies and has(launcher.rank, launcher.size):
            return launcher
    return None


def is_chosen_to_serve(host: str, port: int, environ: Environ = os.environ) -> bool:
    """Whether this is Slurm's first task on the node where the step's store belongs.

    Rank 0 may be elsewhere, and no variable tells where: the node list is sorted, whatever the order of a
    heterogeneous step's components or of an arbitrary distribution.
    """
    launcher = detect_launcher(environ)
    return (
        launcher is not None
        and launcher.store is _slurm_store
        and (_slurm_store(environ) or "").lower() == f"tcp://{host.lower()}:{port}"
        and environ.get("SLURMD_NODENAME", "").lower() == host.lower()
        and environ.get("SLURM_LOCALID") == "0"
    )


def _mpi_store(environ: Environ) -> str:
    return "mpi://"


def _torch_store(environ: Environ) -> str | None:
    """MASTER_PORT is never ours to bind: the agent holds it, or else `init_process_group` will."""
    host, port = (environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not (host and port):
        return None
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"MASTER_PORT={port!r:.80} must be a port from 1 to 65535")
    host = f"[{host.strip('[]')}]" if ":" in host else host
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return f"torch://{host}:{port}"
    return f"tcp://{host}:{int(port) + 1 if int(port) < 65535 else 65534}"


def _slurm_store(environ: Environ) -> str | None:
    """On the step's first node, at a port that differs between the jobs and steps that may share it."""
    nodes, job = (environ.get(name, "").strip() for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_ID"))
    if not (nodes and job.isdecimal()):
        return None
    port = SLURM_PORTS[(int(job) * 61 + int(environ["SLURM_STEP_ID"])) % len(SLURM_PORTS)]
    # Such as "gpu[07-09,12],cpu3" or "rack[1-2]n[01-16]".
    first = re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", nodes).partition(",")[0]
    return f"tcp://{first}:{port}"


def _kubernetes_store(environ: Environ) -> str | None:
    """On pod 0. Pods are named JOB-INDEX, and one with a subdomain finds its full name in its hosts file."""
    try:
        hosts = Path(_HOSTS_FILE).read_text(errors="replace")
    except OSError:
        return None
    if hosts.startswith(
        _HOST_NETWORK
    ):  # Both the file and HOSTNAME are the node's, which may end in a number.
        raise ValueError(
            "a pod with hostNetwork has its node's name, so it cannot tell that of pod 0; set "
            f"AIOCOLL_STORE=JOB-0.SUBDOMAIN:{KUBERNETES_PORT}, and dnsPolicy: ClusterFirstWithHostNet"
        )
    pod = environ.get("HOSTNAME", "").strip().partition(".")[0]
    job, _, index = pod.rpartition("-")
    if index == environ["JOB_COMPLETION_INDEX"].strip():
        for name in hosts.split():
            if name.startswith(f"{pod}."):
                return f"tcp://{job}-0{name.removeprefix(pod)}:{KUBERNETES_PORT}"
    return None
