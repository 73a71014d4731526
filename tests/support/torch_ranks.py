"""Ranks of torch.distributed as processes, forked from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import runpy
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1"}

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["aiocoll.torch", "torch._dynamo", "pytest"])


def run_ranks(function, size, *args, backend="aiocoll"):
    """Each rank's result of `function(*args)` in a group of `backend`; None for a rank that was killed.

    With no backend there is no group, and the call is `function(store, rank, *args)`.
    """
    with tempfile.TemporaryDirectory() as folder:
        target = function.__code__.co_filename, function.__name__, args, backend
        ranks = [_SERVER.Process(target=_rank, args=(folder, rank, size, *target)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        assert {process.exitcode for process in ranks} <= {0, -9}
        paths = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def context_of(group):
    """The blocking context under a group, which since torch 2.14 is its backend's."""
    return calls_of(group)._blocking


def calls_of(group):
    from aiocoll._integrations.torch import calls

    return calls.calls_of(group)


def has_backends():
    """Whether this torch lets a backend be written in Python."""
    import torch

    return torch.__version__ >= (2, 14)


def failures(checks):
    """Runs each check on this rank, and returns the traceback of each by name, empty if it passed."""
    found = {}
    for check in checks:
        try:
            check()
            found[check.__name__] = ""
        except BaseException:  # pytest's own failures are no Exception
            found[check.__name__] = traceback.format_exc()
            traceback.print_exc()  # now, as the next check may hang for it
    return found


class Checks:
    """Functions that one set of ranks runs in turn, each reported as a test of its own."""

    def __init__(self, *sizes, prepare=lambda: None):
        self._sizes, self._prepare, self._checks = sizes, prepare, []

    def add(self, function):
        self._checks.append(function)
        return function

    def as_tests(self):
        """A fixture, to be named `outcomes`, and the test. The module must call this object `checks`."""

        @pytest.fixture(scope="module", params=self._sizes)
        def outcomes(request):
            return run_ranks(_run_checks, request.param, request.module.__file__)

        @pytest.mark.parametrize("name", [each.__name__ for each in self._checks])
        def test(outcomes, name):
            failure = "\n".join(rank[name] for rank in outcomes).strip()
            assert not failure, failure

        return outcomes, test


def _run_checks(path):
    checks = runpy.run_path(path)["checks"]
    checks._prepare()
    return failures(checks._checks)


def _rank(folder, rank, size, path, name, args, backend):
    import torch
    import torch.distributed as dist

    import aiocoll.torch  # noqa: F401

    os.environ |= LOOPBACK_ONLY
    torch.set_num_threads(1)
    if not hasattr(dist, "all_gather_single"):  # their names before torch 2.13
        dist.all_gather_single, dist.reduce_scatter_single = (
            dist.all_gather_into_tensor,
            dist.reduce_scatter_tensor,
        )
    function = runpy.run_path(path)[name]
    if backend is None:
        args = dist.FileStore(f"{folder}/store"), rank, *args
    else:
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=30), size, rank)
    result = function(*args)
    if dist.is_initialized():
        dist.destroy_process_group()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
