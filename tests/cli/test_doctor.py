import errno
import json
import os
import resource
import shutil
import subprocess
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

import aiocoll
from aiocoll._settings import resolve
from aiocoll.cli._doctor import devices, host, job, trial
from aiocoll.cli._doctor.report import Finding, Host, Problem, Report
from aiocoll.testing import run_ranks
from aiocoll_transports.errors import DeviceError, TransportError
from aiocoll_transports.net.processors import Processors
from support.commands import AIOCOLL, aiocoll_command
from support.hosts import Cluster
from support.net import interface, with_interfaces

# Scripts read --json, so none of these may go or change.
FACTS = {
    "versions": {"aiocoll", "Python", "Linux", "numpy"},
    "processor": {"architecture", "cores", "allowed", "kernels"},
    "interfaces": {"interfaces", "chosen", "reason"},
    "shared memory": {"works", "bytes_per_pair"},
    "RDMA": {"ports", "chosen"},
    "GPUs": {"gpus"},
    "descriptors": {"limit", "hard_limit"},
    "locked memory": {"limit_bytes"},
    "launcher": {"name"},
    "settings": {"variables"},
}
MEASURED = {"transport", "latency_us", "bytes_per_second"}


def settings(**variables):
    return resolve(environ={f"AIOCOLL_{name.upper()}": value for name, value in variables.items()})


def by_topic(findings):
    return {finding["topic"]: finding for finding in findings}


def the_problem(finding, severity):
    (problem,) = finding.problems
    assert problem.severity == severity
    return problem


@pytest.mark.slow
def test_alone_it_examines_the_host_and_runs_two_ranks():
    done = aiocoll_command("doctor", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    found = by_topic(report["hosts"][0]["findings"])
    assert list(found) == list(FACTS)
    assert all(found[topic]["facts"].keys() >= facts for topic, facts in FACTS.items())
    assert list(found["launcher"]) == ["topic", "summary", "facts", "problems"]
    loopback = next(row for row in found["interfaces"]["facts"]["interfaces"] if row["name"] == "lo")
    assert list(loopback) == ["name", "addresses", "up", "default_route", "gigabits"]
    assert all(test["facts"].keys() == MEASURED for test in report["tests"])
    assert found["versions"]["facts"]["aiocoll"] == aiocoll.__version__
    assert found["descriptors"]["facts"]["limit"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert found["launcher"]["facts"] == {"name": None}
    assert [test["facts"]["transport"] for test in report["tests"]] == ["shm", "tcp"]
    assert all(test["summary"].endswith("allreduce right") for test in report["tests"])


def test_a_bad_variable_is_reported_with_the_rest():
    done = aiocoll_command("doctor", env=os.environ | {"AIOCOLL_TRANSPORT": "tpc"})
    assert (done.returncode, done.stderr) == (1, "")
    assert "error:       AIOCOLL_TRANSPORT='tpc' is not a transport" in done.stdout
    assert "fix:         choose from auto" in done.stdout
    assert "shared memory  works" in done.stdout


@pytest.mark.slow
def test_under_aiocoll_run_only_rank_0_reports():
    done = aiocoll_command("run", "-n", 3, "--no-prefix", "-m", "aiocoll", "doctor", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    (here,) = report["hosts"]
    assert here["ranks"] == [0, 1, 2]
    assert by_topic(here["findings"])["launcher"]["summary"] == "aiocoll run"
    assert list(by_topic(report["tests"])) == ["ranks 0 and 1", "all ranks"]
    assert report["tests"][0]["facts"].keys() == {"ranks", "route", *MEASURED}


def test_misspelt_variables_are_pointed_out_and_secrets_kept():
    given = {
        "AIOCOLL_TIMOUT": "3",
        "AIOCOLL_TOKN": "hush",
        "AIOCOLL_TOKEN": "hush",
        "AIOCOLL_NAME": "a\udc80",
    }
    with mock.patch.dict(os.environ, given, clear=True):
        finding = host.variables()
    assert finding.facts == {"variables": {"AIOCOLL_NAME": r"a\udc80", "AIOCOLL_TOKEN": None}}
    assert [problem.fix for problem in finding.problems] == [
        f"if you meant AIOCOLL_{name}, rename it" for name in ("TIMEOUT", "TOKEN")
    ]
    assert b"hush" not in msgspec.json.encode(finding)


def test_text_from_other_hosts_stays_text():
    finding = Finding("GPUs", "a\nb", {}, [Problem("warning", "\x1b[2J", "[bold]")])
    lines = str(Report([Host("\x1b]0;x\a", [0, 1], [finding])])).splitlines()
    assert [line.split() for line in lines] == [
        [r"\x1b]0;x\x07,", "ranks", "0-1"],
        ["GPUs", r"a\nb"],
        ["warning:", r"\x1b[2J"],
        ["fix:", "[bold]"],
        [],
        ["0", "errors,", "1", "warning"],
    ]


async def test_interfaces():
    assert "loopback" in the_problem(await host.network(settings(), None), "warning").text
    problem = the_problem(await host.network(settings(interface="eth7"), None), "error")
    assert "'eth7' matches no interface" in problem.text


async def test_a_faster_interface_is_pointed_out():
    class Outward(type(interface("lo"))):
        is_loopback = False

    slow = Outward(*interface("eth0", "127.0.1.1/24", speed=1000, default=True))
    fast = Outward(*interface("ib0", "127.0.2.1/24", speed=100_000))
    with with_interfaces(slow, fast), mock.patch.object(host, "is_loopback", return_value=False):
        unasked, asked = [await host.network(settings(interface=name), None) for name in ("", "eth0")]
    assert (unasked.facts["chosen"], unasked.facts["reason"]) == (["127.0.1.1"], "the default route")
    assert the_problem(unasked, "warning").fix.endswith("AIOCOLL_INTERFACE=ib0")
    assert asked.problems == []


def test_limits_and_sandboxes():
    with mock.patch("resource.getrlimit", return_value=(1024, 4096)):
        assert host.open_files(4).problems == []
        assert "ulimit -n 4096" in the_problem(host.open_files(1024), "warning").fix
    with mock.patch(
        "aiocoll_transports.shm.memfd.create", side_effect=OSError(errno.EPERM, "Operation not permitted")
    ):
        assert "memfd_create" in the_problem(host.shared_memory(), "warning").fix


def test_processors_are_judged_as_a_job_judges_them(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(host.kernels, "instruction_set", lambda: "avx2")
    pod = Processors.of(range(96), {7: 4})
    monkeypatch.setattr(host, "these_processors", lambda: pod)
    assert "96 of 96 cores with a quota of 4" in host.processor([]).summary
    assert host.processor([]).facts["quota"] == 4
    assert host.processor([pod] * 4).problems == []
    for ranks, text in [
        ([pod] * 5, "5 ranks share a CPU quota of 4"),
        ([Processors.of(range(96))] * 97, "97 ranks take turns on 96 cores"),
        ([Processors.of([0, 64])] * 3, "some take turns on 2 of 96 cores"),
    ]:
        assert text in the_problem(host.processor(ranks), "warning").text


def test_rdma_ports_in_a_mock_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(devices.ports, "SYSFS", tmp_path)
    monkeypatch.setattr(devices.memory, "lock_limit", lambda: 65536)
    assert devices.rdma(settings()).problems == devices.locked_memory().problems == []
    assert "no RDMA device" in the_problem(devices.rdma(settings(transport="rdma")), "error").text

    port = tmp_path / "class/infiniband/mlx5_0/ports/1"
    (port / "gids").mkdir(parents=True)
    files = {"link_layer": "InfiniBand", "state": "2: INIT", "rate": "200 Gb/sec", "gids/0": "fe80::1"}
    for name, text in files.items():
        (port / name).write_text(text)
    assert "opensm" in the_problem(devices.rdma(settings()), "warning").fix
    assert "ulimit -l" in the_problem(devices.locked_memory(), "warning").fix

    (port / "state").write_text("4: ACTIVE")
    with mock.patch.object(
        devices.verbs, "check_device", side_effect=[None, TransportError("no pyverbs; get it")]
    ):
        summary = devices.rdma(settings()).summary
        assert summary == "mlx5_0:1 (InfiniBand, 200 Gbit/s, active); would use mlx5_0:1"
        assert the_problem(devices.rdma(settings()), "warning").fix == "get it"

    shutil.copytree(port, port.with_name("2"))
    with mock.patch.object(devices.verbs, "check_device"):
        assert devices.rdma(settings()).summary.endswith("would spread the ranks over mlx5_0:1, mlx5_0:2")


def test_gpus_of_a_mock_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    with mock.patch.object(devices.driver, "load", side_effect=DeviceError("no CuPy; install it")):
        assert devices.gpus().problems == []
        devices.NVIDIA_DEVICE.touch()
        assert the_problem(devices.gpus(), "warning").fix == "install it"

    gpu = {"name": b"H100", "major": 9, "minor": 0, "totalGlobalMem": 80 << 30}
    runtime = SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda _: gpu)
    monkeypatch.setattr(
        devices.driver, "load", lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    )
    with mock.patch.object(devices.kernels, "build", side_effect=DeviceError("no NVRTC; install it")):
        finding = devices.gpus()
    assert (finding.summary, the_problem(finding, "warning").text) == ("H100 (sm_90, 80 GiB)", "no NVRTC")


async def test_wrong_data_is_an_error():
    async def spoil(ctx):
        send, allreduce = ctx.send, ctx.allreduce
        if ctx.rank == 1:
            ctx = mock.Mock(wraps=ctx, rank=1, size=2)
            ctx.send = lambda buf, *args, **options: send(buf + 1, *args, **options)
            ctx.allreduce = lambda buf: allreduce(buf + 1)
        echo, total = Finding("echo", ""), Finding("sum", "")
        await trial.measure(ctx, 1 - ctx.rank, echo, 30)
        await trial.check_allreduce(ctx, total)
        return echo, total

    (echo, total), _ = await run_ranks(spoil, 2)
    assert [problem.severity for problem in echo.problems] == ["error", "error"]
    assert (total.summary, the_problem(total, "error").text) == (
        "allreduce wrong",
        "an allreduce gave a wrong sum",
    )


@pytest.mark.slow
def test_ranks_with_different_settings_are_told_so():
    doctor = "sh", "-c", 'AIOCOLL_CHUNK_SIZE=$((AIOCOLL_RANK + 1))M "$@"', "-", *AIOCOLL, "doctor", "--json"
    done = aiocoll_command("run", "-n", 3, "--no-prefix", "--no-python", *doctor)
    pair, everyone = msgspec.json.decode(done.stdout, type=Report).tests
    problem = the_problem(everyone, "error")
    assert (done.returncode, pair.problems) == (1, [])
    assert "chunk_size" in problem.text
    assert "same settings" in problem.fix


@pytest.mark.parametrize("hosts", range(2, 10))
def test_every_pair_meets_and_nobody_waits_for_ever(hosts):
    ranks = [3 * number for number in range(hosts)]
    queues = {rank: list(job._partners(ranks, rank)) for rank in ranks}
    assert all(sorted([rank, *queue]) == ranks for rank, queue in queues.items())
    while ready := [rank for rank, queue in queues.items() if queue and queues[queue[0]][:1] == [rank]]:
        for rank in ready:
            queues[rank].pop(0)
    assert not any(queues.values())


def test_hosts_with_different_versions():
    hosts = [Host("h", [], [Finding("versions", "", {"aiocoll": version})]) for version in ("1.0", "1.1")]
    assert job._compare_versions(hosts[:1] * 2) == []
    assert [finding.summary for finding in job._compare_versions(hosts)] == ["1.0 and 1.1"]


def doctor_with(variables):
    done = subprocess.run([*AIOCOLL, "doctor", "--json"], env=os.environ | variables, stdout=subprocess.PIPE)
    return done.returncode, done.stdout


def doctor_across(cluster, hosts, **more):
    """A rank on each of `hosts`, started with torch's variables. Returns each one's status and output."""
    shared = {"MASTER_ADDR": cluster.address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(len(hosts))}
    shared |= {"AIOCOLL_TOKEN": "test", "AIOCOLL_CONNECT_TIMEOUT": "40", **more}
    started = [cluster.start(on, doctor_with, shared | {"RANK": str(rank)}) for rank, on in enumerate(hosts)]
    return [result() for result in started]


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_every_pair_of_hosts_is_measured():
    with Cluster(3, rate="1gbit") as cluster:
        cluster.add_docker_bridge(1)
        (status, output), *others = doctor_across(cluster, [0, 1, 1, 2])
    assert (status, others) == (0, [(0, b"")] * 3)
    report = msgspec.json.decode(output, type=Report)
    assert [each.ranks for each in report.hosts] == [[0], [1, 2], [3]]
    assert report.hosts[1].findings[2].facts["chosen"][0] == "10.77.0.2"
    *pairs, everyone = report.tests
    assert [(pair.facts["ranks"], pair.facts["route"], pair.facts["transport"]) for pair in pairs] == [
        ([0, 1], ["10.77.0.1 -> 10.77.0.2"], "tcp"),
        ([0, 3], ["10.77.0.1 -> 10.77.0.3"], "tcp"),
        ([1, 3], ["10.77.0.2 -> 10.77.0.3"], "tcp"),
    ]
    # The shaper lets through a burst, and then 125 MB/s; load can only lower the figure.
    assert all(0 < pair.facts["bytes_per_second"] < 135e6 and pair.facts["latency_us"] > 0 for pair in pairs)
    assert everyone.summary == "allreduce right"


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_firewall_between_two_hosts_is_named_and_the_rest_are_measured():
    with Cluster(4) as cluster:
        cluster.forward(
            3,
            "table ip wall { chain input { type filter hook input priority 0; "
            f"ip saddr {cluster.address(1)} tcp flags == syn drop; }}; }}",
        )
        (status, output), *others = doctor_across(cluster, range(4))
    assert (status, others) == (1, [(0, b"")] * 3)
    pairs = msgspec.json.decode(output, type=Report).tests
    (blocked,) = [pair for pair in pairs if pair.facts["latency_us"] is None]
    assert len(pairs) == 6
    assert the_problem(blocked, "error").text.startswith("rank 1 cannot reach rank 3 at 10.77.0.4:")


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_rank_that_never_comes_is_named():
    with Cluster(1) as cluster:
        ((status, output),) = doctor_across(cluster, [0], WORLD_SIZE="2", AIOCOLL_CONNECT_TIMEOUT="1")
    (failure,) = msgspec.json.decode(output, type=Report).tests
    assert status == 1
    assert "rank 1" in the_problem(failure, "error").text
