"""Runs the distributed tests that ship with torch on the backend, and prints each one's outcome as JSON.

torch starts new processes for each test. Here one set runs them all, each in a new process group.
Arguments: the number of ranks, and optionally a regular expression for the names of the tests to run.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

SIZE = int(sys.argv[1])
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(SIZE), "MASTER_ADDR": "127.0.0.1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1", "OMP_NUM_THREADS": "1"}

import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

import aiocoll.torch  # noqa: E402, F401

# Which backends a test is for is settled as it is defined. We take all that Gloo gets, MPI's all-to-all
# tests, and the subgroup tests, which ask for 8 ranks and use 3.
skip_if = common_utils.skip_but_pass_in_sandcastle_if
common_utils.skip_but_pass_in_sandcastle_if = lambda skips, reason: skip_if(
    skips and not reason.startswith("Only MPI"), reason
)
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test  # noqa: E402

os.environ["BACKEND"] = "aiocoll"
FORK = multiprocessing.get_context("fork")
SKIPS = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    everyone = FORK.Barrier(SIZE)

    def _barrier(self, wait_for=None, timeout=None):
        self.everyone.wait(60)  # torch's own polls files ten times a second


def outcome(name, rank, folder):
    case = Cases(name)
    case.rank, case.file_name = rank, str(folder / name)
    try:
        dist.init_process_group("aiocoll", case.init_method, timedelta(seconds=60), SIZE, rank)
        # These build a model only for backends that they know by name.
        distributed_test.BACKEND = "gloo" if "accumulate_gradients_no_sync" in name else "aiocoll"
        case._barrier()
        getattr(case, name)()
        case._barrier()
    except unittest.SkipTest as skip:
        case._barrier()
        return f"skipped: {skip}"
    except SystemExit as leaving:
        case._barrier()
        return f"skipped: {SKIPS[leaving.code]}"
    except Exception:
        Cases.everyone.abort()
        return f"failed: {traceback.format_exc()}"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed"


def run_rank(rank, names, folder, between_tests):
    os.dup2(2, 1)
    outcomes = {}
    for name in names:
        if reason := getattr(getattr(Cases, name), "__unittest_skip_why__", None):
            outcomes[name] = f"skipped: {reason}"
            continue
        outcomes[name] = outcome(name, rank, folder)
        if between_tests.wait(120) == 0:
            Cases.everyone.reset()
        between_tests.wait(120)
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))


def main(names):
    with tempfile.TemporaryDirectory() as path:
        folder, os.environ["TEMP_DIR"] = Path(path), path
        for needed in "barrier", "test_dir":
            (folder / needed).mkdir()
        args = names, folder, FORK.Barrier(SIZE)
        ranks = [FORK.Process(target=run_rank, args=(rank, *args), daemon=True) for rank in range(SIZE)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(SIZE)]
    merged = {}
    for name in names:
        outcomes = [each[name] for each in by_rank]
        failures = [each for each in outcomes if each.startswith("failed")]
        merged[name] = "\n".join(failures) or max(outcomes)
    print(json.dumps(merged, indent=1))


if __name__ == "__main__":
    wanted = re.compile(sys.argv[2] if len(sys.argv) > 2 else "")
    main(list(filter(wanted.search, unittest.defaultTestLoader.getTestCaseNames(Cases))))
