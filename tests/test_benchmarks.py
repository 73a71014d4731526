import importlib
import itertools
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import aiocoll.testing
from support.commands import ROOT
from support.hosts import Cluster

BENCHMARKS = ROOT / "benchmarks"


def run_benchmark(name, *args):
    return subprocess.check_output([sys.executable, BENCHMARKS / name, *args], text=True)


def need_peers():
    for module in "mpi4py", "torch":
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.slow
def test_race_compares_with_the_fastest_peer(tmp_path):
    need_peers()
    path = tmp_path / "race.json"
    flags = "--contenders aiocoll,gloo,openmpi --collectives allreduce,broadcast --sizes 5K --rounds 1"
    output = run_benchmark("race.py", *flags.split(), "--scale", "0.01", "--json", path)
    cells = json.loads(path.read_text())["cells"]
    assert [cell["transport"] for cell in cells] == ["shm", "tcp"] * 2
    for cell in cells:
        times = cell["median_us"]
        assert cell["ratio"] == min(times["gloo"], times["openmpi"]) / times["aiocoll"]
        assert f"{cell['ratio']:,.2f}" in output


def contender_on(ctx, load):
    library = load("contenders").Aiocoll()
    library.ctx, library.rank, library.size = ctx, ctx.rank, ctx.size
    return library


async def test_every_case_refuses_a_contender_that_does_nothing(load):
    idler = load("contenders").Contender()
    idler.size, idler.bind = 2, lambda *args: lambda: None
    for case in load("cases").CASES.keys() - {"barrier"}:  # which has no result
        idler.rank = 0 if case in ("gather", "reduce") else 1  # one that gets something
        with pytest.raises(SystemExit, match="wrong result"):
            await load("rank").measure(idler, case, 64, 3)


async def test_every_case_rewrites_its_input_before_each_call(load):
    async def spoil_and_step(name, ctx):
        library = contender_on(ctx, load)
        for step in itertools.islice(load("cases").CASES[name].steps(library, 400), 3):
            np.asarray(step.data)[:] = 0
            _, returned = await load("rank").time_steps(library, [step])
            assert step.check(returned), name

    for name in load("cases").CASES:
        await aiocoll.testing.run_ranks(partial(spoil_and_step, name), 2)


def test_new_lengths_never_repeat_and_suffice(load):
    library = load("contenders").Contender()
    library.rank, library.size, library.bind = 0, 2, lambda *args: None
    (row,) = load("targets").RACES["lengths"]
    lengths = [len(step.data) for step in load("cases").new_lengths(library, row.nbytes)]
    assert len(set(lengths)) == len(lengths) > 1.26 * row.iterations
    assert max(lengths) == row.nbytes


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_targets_sets_each_way_of_calling_beside_its_floor(tmp_path):
    need_peers()
    groups = "small tensors blocking backend lengths messages uneven objects late busy shared"
    flags = "--rounds", "1", "--scale", "0.0002", "--json", tmp_path / "targets.json"
    lines = run_benchmark("targets.py", *groups.split(), *flags).strip().splitlines()[2:]
    cells = json.loads((tmp_path / "targets.json").read_text())["floors"]
    assert len(cells) == 26
    for cell, line in zip(cells, lines, strict=True):
        ours = cell["median_us"].pop("aiocoll")
        assert cell["ratio"] == min(cell["median_us"].values()) / ours
        assert ("gloo" in cell["median_us"]) == ("busy" in cell["case"])
        verdict = "met" if cell["ratio"] >= cell["floor"] else "**missed**"
        assert line.endswith(f"| {cell['ratio']:.2f} | {cell['floor']} | {verdict} |")


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_targets_times_the_overlap_across_the_shaped_link(tmp_path):
    need_peers()
    with Cluster(0):  # or skip
        flags = "overlap --overlap-size 512K --rounds 1 --json"
        output = run_benchmark("targets.py", *flags.split(), tmp_path / "targets.json")
    cells = json.loads((tmp_path / "targets.json").read_text())["overlaps"]
    assert len(cells) == 4
    for cell in cells:
        alone, computing, both = cell["median_ms"]
        assert alone > 10  # the shaper needs 15 ms for what exceeds its burst; shared memory would not
        assert cell["ratio"] == pytest.approx(both / max(alone, computing))
        assert f"| {cell['ratio']:.2f} |" in output


@pytest.mark.slow
def test_citizen_reports_both_transports():
    output = run_benchmark("citizen.py", "--size", "1M", "--calls", "2", "--rounds", "1")
    assert "| aiocoll, shm |" in output
    assert "| aiocoll, tcp |" in output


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


@pytest.mark.slow
def test_compression_reports_speed_and_error(tmp_path):
    with Cluster(0):  # or skip
        flags = "--hosts 2 --size 256K --mbits 200 --rounds 1 --no-gloo --json"
        output = run_benchmark("compression.py", *flags.split(), tmp_path / "compression.json")
    figures = json.loads((tmp_path / "compression.json").read_text())["200"]
    assert figures["uncompressed"]["error"] == 0 < figures["bfloat16"]["error"] < figures["int8"]["error"]
    assert f"{figures['uncompressed']['seconds'] / figures['int8']['seconds']:.2f}×" in output


@pytest.mark.slow
def test_long_links_compares_streams_under_a_cap(tmp_path):
    with Cluster(0):  # or skip
        flags = "capped --size 256K --rounds 1 --no-gloo --json"
        output = run_benchmark("long_links.py", *flags.split(), tmp_path / "long.json")
    seconds = json.loads((tmp_path / "long.json").read_text())["capped broadcast"]
    assert f"{seconds['tcp_streams=1'] / seconds['aiocoll']:.2f}×" in output


@pytest.mark.slow
def test_handover_times_each_way_and_watches_credit():
    output = run_benchmark("handover.py", *["--blocks", "4", "--rounds", "1", "--requests", "100"])
    assert output.count("1.00×") >= 2
    assert output.splitlines()[-1].split()[2:] == ["4.00"] * 10
