"""Examines this host's RDMA adapters and GPUs. To have none is no problem."""

import math
from pathlib import Path

from aiocoll._settings import Settings
from aiocoll.cli._doctor.report import Finding, Problem, Severity
from aiocoll_transports.devices.cuda import driver, kernels
from aiocoll_transports.errors import DeviceError, TransportError
from aiocoll_transports.rdma import memory, ports, verbs

NVIDIA_DEVICE = Path("/dev/nvidiactl")
_AMPLE_LOCKED_MEMORY = 1 << 30


def rdma(settings: Settings) -> Finding:
    known = ports.list_ports(settings.rdma_gid_index)
    rows = [
        {"port": str(port), "link_layer": port.link_layer, "state": port.state, "gigabits": port.gigabits}
        for port in known
    ]
    shown = [f"{port} ({port.link_layer}, {port.gigabits:g} Gbit/s, {port.state.lower()})" for port in known]
    finding = Finding("RDMA", ", ".join(shown) or "no device", {"ports": rows, "chosen": []})
    severity: Severity = "error" if settings.transport == "rdma" else "warning"
    if known or settings.rdma_device or settings.transport == "rdma":
        try:
            chosen, equals = ports.choose_with_equals(settings.rdma_device, settings.rdma_gid_index)
            for port in chosen:
                verbs.check_device(port.device)
        except TransportError as error:
            finding.problems.append(Problem.worded(severity, error))
        else:
            finding.facts["chosen"] = list(map(str, chosen))
            if len(equals) > 1:
                finding.summary += f"; would spread the ranks over {', '.join(map(str, equals))}"
            else:
                finding.summary += f"; would use {' and '.join(map(str, chosen))}"
    return finding


def locked_memory() -> Finding:
    limit = memory.lock_limit()
    if limit == math.inf:
        return Finding("locked memory", "unlimited", {"limit_bytes": None})
    finding = Finding("locked memory", f"limit {limit // 1024:.0f} KiB", {"limit_bytes": limit})
    if limit < _AMPLE_LOCKED_MEMORY and ports.list_ports():
        fix = "run `ulimit -l unlimited` first, or give Docker --ulimit memlock=-1"
        finding.problems.append(Problem("warning", "RDMA cannot register large buffers", fix))
    return finding


def gpus() -> Finding:
    finding = Finding("GPUs", "none", {"gpus": []})
    try:
        runtime = driver.load().cuda.runtime
        for number in range(runtime.getDeviceCount()):
            gpu = runtime.getDeviceProperties(number)
            architecture = f"sm_{gpu['major']}{gpu['minor']}"
            finding.facts["gpus"].append(
                {"name": gpu["name"].decode(), "architecture": architecture, "bytes": gpu["totalGlobalMem"]}
            )
        found = finding.facts["gpus"]
        shown = [f"{gpu['name']} ({gpu['architecture']}, {gpu['bytes'] / 2**30:.0f} GiB)" for gpu in found]
        finding.summary = ", ".join(shown) or "none"
        for architecture in {gpu["architecture"] for gpu in found}:
            kernels.build("__global__ void nothing() {}", architecture)
    except (DeviceError, RuntimeError) as error:
        if finding.facts["gpus"] or NVIDIA_DEVICE.exists():
            finding.summary = finding.summary if finding.facts["gpus"] else "none that can be used"
            finding.problems.append(Problem.worded("warning", error, "check nvidia-smi"))
    return finding
