"""Examines this host. Nothing here sends a packet."""

import dataclasses
import difflib
import errno
import os
import platform
import resource
import socket
from collections.abc import Sequence
from importlib import metadata

import aiocoll
from aiocoll._settings import Settings, resolve
from aiocoll._settings.launchers import detect_launcher
from aiocoll.cli._doctor.devices import gpus, locked_memory, rdma
from aiocoll.cli._doctor.report import Finding, Host, Problem
from aiocoll_transports.devices import kernels
from aiocoll_transports.net import descriptors, interfaces
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.processors import (
    Processors,
    count_cpus,
    scarce_quotas,
    take_turns,
    these_processors,
)
from aiocoll_transports.net.sockets import is_loopback
from aiocoll_transports.protocol.observe.wording import printable
from aiocoll_transports.shm.link import CELLS_SIZE, RINGS_SIZE
from aiocoll_transports.shm.segment import Segment

_LIBRARIES = ("numpy", "uvloop", "ml_dtypes", "torch", "mpi4py", "redis", "ray", "distributed")
# Without a launcher, limits are judged for a job of this size.
_USUAL_RANKS = 64
_SETTINGS = [f"AIOCOLL_{field.name.upper()}" for field in dataclasses.fields(Settings)]
# A store's URL may hold a password, and a key may have been pasted in place of its path.
_SECRET = ("AIOCOLL_TOKEN", "AIOCOLL_STORE", "AIOCOLL_TLS")
_OTHER_VARIABLES = ("AIOCOLL_LOCAL_RANK", "AIOCOLL_CFLAGS")


async def examine(
    settings: Settings,
    ranks: Sequence[int] = (),
    bind: BindAddresses | None = None,
    near: Sequence[Processors] = (),
) -> Host:
    """In a job, this host has `ranks`, which listen at `bind`. All ranks on its kernel may use `near`."""
    findings = [
        versions(),
        processor(near),
        await network(settings, bind),
        shared_memory(),
        rdma(settings),
        gpus(),
        open_files(settings.size if settings.size > 1 else _USUAL_RANKS),
        locked_memory(),
        launcher(),
        variables(),
    ]
    return Host(socket.gethostname(), list(ranks), findings)


def versions() -> Finding:
    found = {"aiocoll": aiocoll.__version__, "Python": platform.python_version(), "Linux": platform.release()}
    for name in _LIBRARIES:
        if installed := next(iter(metadata.distributions(name=name)), None):
            found[name] = installed.version
    return Finding("versions", ", ".join(map(" ".join, found.items())), found)


def processor(ranks: Sequence[Processors]) -> Finding:
    own, cores, vectors = these_processors(), os.cpu_count() or 1, kernels.instruction_set()
    allowed, least = own.mask.bit_count(), own.quotas[0].cpus if own.quotas else None
    limit = f" with a quota of {least:g}" if least else ""
    finding = Finding(
        "processor",
        f"{platform.machine()}, may use {allowed} of {cores} cores{limit}, {vectors} kernels",
        {
            "architecture": platform.machine(),
            "cores": cores,
            "allowed": allowed,
            "quota": least,
            "kernels": vectors,
        },
    )
    if vectors == "portable" and platform.machine() == "x86_64":
        text = "AVX2 or F16C is missing, so 16-bit floats are reduced slowly"
        finding.problems.append(Problem("warning", text, "in a virtual machine, pass the host's CPU through"))
    if len(ranks) > cores:
        text = f"{len(ranks)} ranks take turns on {cores} cores"
        finding.problems.append(Problem("warning", text, f"start at most {cores} ranks on this host"))
    elif take_turns(ranks):
        text = f"{len(ranks)} ranks are so bound that some take turns on {count_cpus(ranks)} of {cores} cores"
        finding.problems.append(Problem("warning", text, "let each rank have a core of its own"))
    if scarce := scarce_quotas(ranks):
        quota, drawing = min(scarce.items(), key=lambda item: item[0].cpus / item[1])
        who = f"{drawing} ranks share" if drawing > 1 else "a rank has"
        text = f"{who} a CPU quota of {quota.cpus:g}, and may be throttled"
        finding.problems.append(Problem("warning", text, f"raise the container's CPU limit to {drawing}"))
    return finding


async def network(settings: Settings, bind: BindAddresses | None) -> Finding:
    known = [each for each in interfaces.list_interfaces() if each.addresses]
    rows = [
        {
            "name": each.name,
            "addresses": list(map(str, each.addresses)),
            "up": each.up,
            "default_route": each.default,
            "gigabits": each.speed / 1000 or None,
        }
        for each in known
    ]
    facts = {"interfaces": rows, "chosen": [], "reason": None}
    finding = Finding("interfaces", ", ".join(map(str, known)), facts)
    in_job = bind is not None
    try:
        bind = bind or await BindAddresses.choose(None, settings.advertise, settings.interface)
    except (OSError, ValueError) as error:
        fix = "set AIOCOLL_INTERFACE or AIOCOLL_ADVERTISE to one of this host's, or unset it"
        finding.problems.append(Problem("error", str(error), fix))
        return finding
    chosen = [bind.forwarded] if bind.forwarded else [local.address for local in bind.addresses]
    finding.facts |= {"chosen": chosen, "reason": bind.reason}
    finding.summary += f"; {'uses' if in_job else 'would use'} {' and '.join(chosen)}, from {bind.reason}"
    real = interfaces.by_promise(known)
    used = [each for each in real if each.name in {local.interface for local in bind.addresses}]
    fastest = max(real, key=lambda each: each.speed, default=None)
    if not in_job and all(map(is_loopback, chosen)):
        fix = "for a job across hosts, bring up an interface and name it in AIOCOLL_INTERFACE"
        finding.problems.append(Problem("warning", "other hosts cannot reach a loopback address", fix))
    elif fastest and used and not settings.interface and 0 < max(each.speed for each in used) < fastest.speed:
        text = f"{used[0].name} has {used[0].speed} Mbit/s, and {fastest.name} has {fastest.speed}"
        fix = f"if the other hosts are on its network, set AIOCOLL_INTERFACE={fastest.name}"
        finding.problems.append(Problem("warning", text, fix))
    return finding


def shared_memory() -> Finding:
    try:
        Segment(0, single_copy=False).close()
    except OSError as error:
        forbidden = error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS)
        fix = "let the sandbox allow memfd_create" if forbidden else "free some memory and descriptors"
        problem = Problem("warning", f"ranks of this host must use TCP: {error.strerror}", fix)
        return Finding(
            "shared memory",
            "does not work",
            {"works": False, "bytes_per_pair": None, "bytes_per_rank": None},
            [problem],
        )
    summary = f"works, with {CELLS_SIZE / 2**20:.0f} MiB of cells for each rank and none of /dev/shm"
    return Finding(
        "shared memory", summary, {"works": True, "bytes_per_pair": RINGS_SIZE, "bytes_per_rank": CELLS_SIZE}
    )


def open_files(ranks: int) -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    finding = Finding("descriptors", f"limit {soft}, hard limit {hard}", {"limit": soft, "hard_limit": hard})
    if shortage := descriptors.shortage(2 * (ranks - 1)):  # A TCP link has a data and a side socket.
        finding.problems.append(Problem.worded("warning", f"to link each of {ranks} ranks, {shortage}"))
    return finding


def launcher() -> Finding:
    found = detect_launcher()
    return Finding("launcher", found.name if found else "none", {"name": found and found.name})


def variables() -> Finding:
    """A job ignores a misspelt variable without a word, so this is where it comes to light."""
    given = sorted(
        name for name, value in os.environ.items() if name.upper().startswith("AIOCOLL") and value.strip()
    )
    values = {
        name: None if name in _SECRET else printable(os.environ[name]) for name in given if name in _SETTINGS
    }
    shown = [name if value is None else f"{name}={value}" for name, value in values.items()]
    finding = Finding("settings", ", ".join(shown) or "the defaults", {"variables": values})
    for name in given:
        if name not in (*_SETTINGS, *_OTHER_VARIABLES):
            close = difflib.get_close_matches(name.upper(), _SETTINGS, n=1, cutoff=0.8)
            fix = f"if you meant {close[0]}, rename it" if close else "unset it"
            finding.problems.append(
                Problem("warning", f"{printable(name)} is no setting, and is ignored", fix)
            )
    try:
        resolve()
    except (TypeError, ValueError) as error:
        finding.problems.append(Problem.worded("error", error, "correct that variable, or unset it"))
    return finding
