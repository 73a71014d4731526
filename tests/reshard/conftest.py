import pytest

from aiocoll._reshard import routes


@pytest.fixture
def small_parts(monkeypatch):
    """So that small arrays go in many parts."""
    monkeypatch.setattr(routes, "SLICE_BYTES", 16 * 1024)
    monkeypatch.setattr(routes, "_LARGEST_PACKED", 2 * 1024)
