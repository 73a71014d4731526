"""These tests run on the machine's GPUs if it has any, else on the simulated runtime. `make test-cuda`."""

import os

import pytest

import machine


def pytest_report_header():
    return f"CUDA: {'simulated' if machine.knobs else 'hardware'}, {machine.DEVICES} devices"


@pytest.fixture(autouse=True)
def _simulated_children(monkeypatch):
    if machine.knobs:
        paths = [str(machine.simulation.HERE / "site"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))


@pytest.fixture
def knobs():
    """The simulation's faults and counters."""
    if not machine.knobs:
        pytest.skip("a real GPU takes no injected faults and has no counters")
    machine.knobs.reset()
    yield machine.knobs
    machine.knobs.reset()
