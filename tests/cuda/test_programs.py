"""The example, `aiocoll bench --device cuda` and the benchmark run, and their own checks pass."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from aiocoll.cli._bench.measure import Effort, measure
from aiocoll.cli._bench.workloads import WORKLOADS, Case
from machine import DEVICES, knobs, run

ROOT = Path(__file__).parents[2]


def python(*args):
    return subprocess.run(
        [sys.executable, *args], cwd=ROOT, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def test_the_example():
    assert python("examples/gpus.py").count(f"mean {(DEVICES + 1) / 2},") == DEVICES


def test_the_bench_command(tmp_path):
    sizes = "-b", "8", "-e", "128K", "-f", "128", "--iters", "2", "-w", "1"
    choices = "--device", "cuda", "--algorithm", "cuda_ring_chunked"
    python("-m", "aiocoll", "bench", "allreduce", *choices, *sizes, "--json", tmp_path / "report")
    report = json.loads((tmp_path / "report").read_text())
    assert (report["device"], report["gpu_routes"]) == ("cuda", ["mapped", "staged"])
    assert [row["wrong"] for row in report["rows"]] == [0, 0, 0]


def test_every_workload_and_that_its_check_can_fail():
    case, effort = Case(3000, np.dtype(np.float32), "sum", 0, "auto", gpu=0), Effort(0, 1, 1, True)

    async def nothing():
        pass

    async def rank(ctx):
        for name, workload in WORKLOADS.items():
            if workload.has_data and "object" not in name:
                assert (await measure(ctx, workload, case, effort)).wrong == 0, name
        idle = replace(workload, prepare=lambda *args: replace(workload.prepare(*args), call=nothing))
        assert (await measure(ctx, idle, case, effort)).wrong
        assert ctx.stats().gpu_routes

    run(rank, 2)


def test_the_benchmark():
    # torch cannot use the simulation, so there Gloo gets tensors on the host.
    gloo = ("--gloo", "cpu") if knobs and importlib.util.find_spec("torch") else ()
    output = python("benchmarks/gpu.py", "--size", "2MiB", "--rounds", "1", *gloo)
    rows = ["staged /", "float32 sum /", "float16 sum /", "bfloat16 sum /", "two shot /", "one shot /"]
    for row in rows + ["mapped / Gloo on cpu"] * bool(gloo):
        assert re.search(rf"^{row}.* \d+\.\d\d  goal", output, re.MULTILINE), output
    assert len(re.findall(r"^events for 25 MiB.*: met$", output, re.MULTILINE)) == 4, output


def test_those_that_need_a_queue_for_each_stream():
    """CUDA reads the number of its queues once, so they get a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "overlap", Path(__file__).parent]
    subprocess.run(command, env=os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, check=True)
