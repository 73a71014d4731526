import importlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.commands import ROOT
from support.hosts import Cluster

BENCHMARKS = ROOT / "benchmarks"


def run_benchmark(name, *args):
    return subprocess.check_output([sys.executable, BENCHMARKS / name, *args], text=True)


@pytest.mark.slow
def test_race_compares_with_the_fastest_peer(tmp_path):
    pytest.importorskip("mpi4py")
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    path = tmp_path / "race.json"
    flags = "--contenders aiocoll,gloo,openmpi --collectives allreduce,broadcast --sizes 5K --rounds 1"
    output = run_benchmark("race.py", *flags.split(), "--scale", "0.01", "--json", path)
    cells = json.loads(path.read_text())["cells"]
    assert [cell["transport"] for cell in cells] == ["shm", "tcp"] * 2
    for cell in cells:
        times = cell["median_us"]
        assert cell["ratio"] == min(times["gloo"], times["openmpi"]) / times["aiocoll"]
        assert f"{cell['ratio']:,.2f}" in output


@pytest.mark.parametrize("collective", ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"])
async def test_race_refuses_a_contender_that_does_nothing(collective, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    idler = SimpleNamespace(rank=1, size=2, awaited=False, bind=lambda *args: lambda: None)
    with pytest.raises(SystemExit, match="wrong result"):
        await importlib.import_module("rank").measure(idler, collective, 64, 3)


@pytest.mark.slow
def test_idle_reports_both_transports():
    lines = run_benchmark("idle.py", "--seconds", "0.05").splitlines()
    assert [line.split(":")[0] for line in lines] == ["shm", "tcp"]


@pytest.mark.slow
def test_hosts_compares_two_interfaces_with_one(tmp_path):
    with Cluster(0):  # or skip
        flags = "2-hosts 2-interfaces --size 256K --rounds 1 --no-gloo --json"
        output = run_benchmark("hosts.py", *flags.split(), tmp_path / "hosts.json")
    seconds, ratios = json.loads((tmp_path / "hosts.json").read_text()).values()
    (ratio,) = ratios.values()
    assert ratio == pytest.approx(seconds["2-hosts"]["aiocoll"] / seconds["2-interfaces"]["aiocoll"])
    assert f"{ratio:.2f}×" in output
