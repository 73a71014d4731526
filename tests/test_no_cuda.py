"""Without CuPy or a driver. The tests with them are in `tests/cuda`, for `make test-cuda`."""

import sys
from types import SimpleNamespace

import pytest

import aiocoll
from aiocoll_transports.devices.cuda import driver


@pytest.fixture(autouse=True)
def _nothing_loaded():
    driver.load.cache_clear()


async def test_asking_for_cuda_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    foreign = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
    async with aiocoll.connect() as ctx:
        for ask in aiocoll.cuda.wait, lambda: ctx.recv(like="cupy"), lambda: ctx.allreduce(foreign):
            with pytest.raises(aiocoll.DeviceError, match=r"pip install 'aiocoll\[cuda13\]'"):
                ask()


def test_a_missing_driver_is_named(monkeypatch):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    with pytest.raises(aiocoll.DeviceError, match=r"InsufficientDriver.*install an NVIDIA driver"):
        aiocoll.cuda.wait()
