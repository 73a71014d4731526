"""Builds aiocoll, runs its GPU tests and benchmarks, and writes one report to attach to a bug report.

Run it with a Python that has CuPy, Cython, pytest and torch. It uses no network, and installs nothing there.
Whatever else that Python lacks comes from a folder of wheels; if any is missing, it says how to get it.
"""

import argparse
import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

sys.dont_write_bytecode = True
try:
    import tomllib

    import wheels
    from steps import Run, Step, harmless_environment
except ModuleNotFoundError as error:
    sys.exit(f"{sys.executable} lacks {error.name}; run this with Python 3.11 or later that has pytest")

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-report"
PACKAGES = WORK / "packages"
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
NO_TESTS = 5  # pytest's status when it has selected none
OF_INTEREST = re.compile("cupy|cuda|nvidia|torch$|jax|triton|mpi|openmpi")


def requirements() -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    for_tests = [each for each in project["optional-dependencies"]["test-cuda"] if each.startswith("pytest")]
    return [*project["dependencies"], *settings["build-system"]["requires"], *for_tests]


def environment() -> dict[str, str]:
    inherited = harmless_environment()
    inherited.pop(QUEUES, None)
    paths = ROOT, ROOT / "transports", PACKAGES, inherited.get("PYTHONPATH")
    return inherited | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONPYCACHEPREFIX": str(WORK / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }


def has_gpu() -> bool:
    """As the suite decides it. In a process of its own, since a broken driver may hang."""
    probe = [
        sys.executable,
        "-Sc",
        "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)",
    ]
    process = subprocess.Popen(probe, stderr=subprocess.DEVNULL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(15) == 0
    process.kill()
    return True


def describe_python(run: Run) -> None:
    run.write(f"\n==== Python {platform.python_version()} ====\n")
    needed = {wheels.Requirement(each).name.replace("_", "-") for each in requirements()}
    versions: dict[str, str] = {}
    for package in metadata.distributions(path=[str(PACKAGES), *sys.path]):
        name = (package.name or "").lower().replace("_", "-")
        if name in needed or OF_INTEREST.match(name):
            versions.setdefault(name, package.version)
    for name, version in sorted(versions.items()):
        run.write(f"{name} {version}")
    for name, value in sorted(harmless_environment().items()):
        if name.startswith(("CU", "NCCL", "PYTORCH", "JAX", "XLA")):
            run.write(f"{name}={value}")


def plan(on_hardware: bool, rank_counts: list[int], jobs: int) -> list[Step]:
    python = sys.executable
    machine = [
        ["git", "describe", "--always", "--dirty"],
        ["uname", "-srm"],
        ["cc", "--version"],
        ["lscpu"],
        ["df", "-h", "/dev/shm"],
        ["nvidia-smi"],
        ["nvidia-smi", "topo", "-m"],
    ]
    # A process for each file, since a GPU's fault lasts until its process ends, and so may a hang.
    options = "-q", "-rfEs", "--tb=short", "-o", "faulthandler_timeout=150", "-p", "no:cacheprovider"
    pytest = python, "-m", "pytest", *options
    files = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/cuda/test_*.py"))
    suite = [[*pytest, file] for file in files]

    benchmark, simulation = [python, "benchmarks/gpu.py"], {}
    if not on_hardware:
        benchmark += "--size", "8MiB", "--rounds", "1", "--gloo", "cpu"
        simulation["PYTHONPATH"] = f"{ROOT}/tests/cuda/simulation/site:{environment()['PYTHONPATH']}"
    race = [python, "benchmarks/race.py", "--transports=shm", "--sizes=8,64K,1M,16M", "--rounds=2"]
    races = [[*race, f"--ranks={count}"] for count in rank_counts]
    one_queue, the_rest = {QUEUES: "1"}, [[*command, "-m", "not queues"] for command in suite]
    none_failed = (0, NO_TESTS).__contains__  # all of a file's tests may be marked `queues`
    steps = [
        Step("Describing the machine", 0.03, machine, is_success=lambda status: True),
        Step("Building", 0.7, [[python, "setup.py", "--quiet", "build_ext", "--inplace"]]),
        Step("GPU suite", 0.68, suite, jobs=jobs),
        Step("GPU benchmark", 0.45, [benchmark], simulation),
        Step("One queue: tests of order", 0.7, [[*pytest, "tests/cuda", "-m", "queues"]], one_queue),
        Step("One-host race", 0.9, races),
        Step("One queue: other tests", 1, the_rest, one_queue, none_failed, must_finish=False, jobs=jobs),
    ]
    return [step for step in steps if step.commands]


def read_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheels", type=Path, default="wheels", help="the folder (default: %(default)s)")
    parser.add_argument("--report", type=Path, default=WORK / "report.txt", help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=470, help="for everything (default: %(default)s)")
    parser.add_argument(
        "--ranks",
        type=int,
        nargs="*",
        default=[count for count in (4, 8, 16) if count <= cores],
        help="for the race (default: those of 4, 8 and 16 that have a core each)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=max(1, min(cores // 2, 6)),
        help="test files that run at once (default: one for every two cores, up to 6)",
    )
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.seconds < 10:
        parser.error("--seconds must be at least 10")
    return options


def main() -> int:
    began, options = time.monotonic(), read_options()
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        run = Run(options.report, began + options.seconds, environment(), ROOT)
    except OSError as error:
        sys.exit(f"The report cannot be written ({error}); name another file with --report")
    with run:
        shutil.rmtree(PACKAGES, ignore_errors=True)
        if missing := wheels.unpack(requirements(), options.wheels, PACKAGES):
            run.announce(
                f"MISSING from this Python and from {options.wheels}/: {', '.join(missing)}\n"
                "Run this on a machine with a network, and bring the folder here:\n"
                f"    {wheels.download_command(missing, options.wheels)}"
            )
        describe_python(run)
        if not (on_hardware := has_gpu()):
            run.announce(
                "CUDA finds no GPU, so it is SIMULATED, and the GPU benchmark's figures mean nothing."
            )
        if not options.ranks:
            run.announce("The one-host race is left out. It needs 4 cores, or --ranks.")
        run.take(plan(on_hardware, options.ranks, options.jobs))
        run.announce(f"{'In all':32}{time.monotonic() - began:4.0f} s")
    print(f"The report is {options.report}")
    return 0 if run.succeeded and not missing else 1


if __name__ == "__main__":
    sys.exit(main())
