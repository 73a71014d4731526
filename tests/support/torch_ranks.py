"""Ranks of torch.distributed as processes, forked from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import runpy
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1"}

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["aiocoll.torch", "torch._dynamo", "pytest"])


def run_ranks(function, size, *args):
    """Each rank's result of `function(*args)` in a group of the backend; None for a rank that was killed."""
    with tempfile.TemporaryDirectory() as folder:
        target = function.__code__.co_filename, function.__name__, args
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


def failures(checks):
    """Runs each check on this rank, and returns the traceback of each by name, empty if it passed."""
    found = {}
    for check in checks:
        try:
            check()
            found[check.__name__] = ""
        except BaseException:  # pytest's own failures are no Exception
            found[check.__name__] = traceback.format_exc()
    return found


def _rank(folder, rank, size, path, name, args):
    import torch
    import torch.distributed as dist

    import aiocoll.torch  # noqa: F401

    os.environ |= LOOPBACK_ONLY
    torch.set_num_threads(1)
    function = runpy.run_path(path)[name]
    dist.init_process_group("aiocoll", f"file://{folder}/store", timedelta(seconds=30), size, rank)
    result = function(*args)
    dist.destroy_process_group()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
