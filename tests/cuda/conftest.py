"""These tests run on the machine's GPUs if it has any, else on the simulated runtime. `make test-cuda`."""

import gc
import os
import threading

import pytest

import machine
from support.groups import PATIENCE

QUEUES = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "8")


def pytest_report_header():
    return f"CUDA: {'simulated' if machine.knobs else 'hardware'}, {machine.DEVICES} devices, {QUEUES} queues"


def pytest_collection_modifyitems(config, items):
    """Unless they are asked for, `test_programs.py` runs the tests that need more queues."""
    if config.option.markexpr != "overlap":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("overlap")])
        items[:] = [item for item in items if not item.get_closest_marker("overlap")]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    if not machine.knobs:  # `machine.OPTIONS`, for the ranks that are processes
        monkeypatch.setenv("AIOCOLL_CUDA_ACROSS_BRIDGES", "1")
    else:
        paths = [str(machine.simulation.HERE / "site"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))


@pytest.fixture(autouse=True)
def _earlier_memory_is_freed():
    """A real free waits for a stream that this test holds, and may keep its other CUDA calls waiting too."""
    if not machine.knobs:
        gc.collect()
        for thread in threading.enumerate():
            if thread.name == "aiocoll cuda free":
                thread.join(PATIENCE)


@pytest.fixture
def knobs():
    """The simulation's faults and counters."""
    if not machine.knobs or machine.DEVICES < 2:
        pytest.skip("only the simulation, with both its GPUs, takes injected faults and has counters")
    machine.knobs.reset()
    yield machine.knobs
    machine.knobs.reset()
