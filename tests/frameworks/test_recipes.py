"""The recipes, on the real frameworks: make test-torch."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys

import pytest

from support.commands import ROOT
from support.net import free_port
from support.torch_ranks import LOOPBACK_ONLY

RECIPES = ROOT / "examples/recipes"
SIZE = 2

pytestmark = pytest.mark.timeout(240)


def be_rank(main, backend, rank, port):
    os.environ |= {name: str(rank) for name in ("RANK", "LOCAL_RANK")}
    os.environ |= {name: str(SIZE) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "test"}
    os.environ["GROUP_RANK"] = "0"
    main(backend)


def launch_on_both_backends(recipe):
    """As torchrun would, but the frameworks are imported once and not four times."""
    main, fork = runpy.run_path(recipe)["main"], multiprocessing.get_context("fork")
    for backend in "gloo", "aiocoll":
        port = free_port()
        ranks = [fork.Process(target=be_rank, args=(main, backend, rank, port)) for rank in range(SIZE)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * SIZE


def output_of(*arguments, **options):
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT / "tests")]))
    environ = os.environ | LOOPBACK_ONLY | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return subprocess.check_output([sys.executable, *arguments], text=True, env=environ, **options)


@pytest.mark.parametrize(
    "recipe", ["with_trainer.py", "with_accelerate.py", "with_lightning.py", "with_tensor_parallel.py"]
)
def test_a_recipe_gives_the_losses_of_gloo(recipe, tmp_path):
    output = output_of(__file__, RECIPES / recipe, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    on_gloo, on_aiocoll = losses[: len(losses) // 2], losses[len(losses) // 2 :]
    assert list(dict.fromkeys(re.findall(r", on (\w+)", output))) == ["gloo", "aiocoll"]
    assert on_aiocoll == pytest.approx(on_gloo, rel=1e-4)
    assert on_aiocoll[-1] < 0.8 * on_aiocoll[0]


def test_torchft_survives_a_kill_and_heals_the_replacement():
    output = output_of(RECIPES / "with_torchft.py")
    assert "the victim was killed" in output
    endings = dict(re.findall(r"(\w+): (\d+ steps, weights \w+)", output))
    assert endings.keys() == {"first", "second", "replacement"}
    assert len(set(endings.values())) == 1


def test_the_benchmark_of_recovery_reports_each_contender():
    output = output_of(ROOT / "benchmarks/torch_recovery.py", "--rounds=1", "--no-torchrun")
    assert re.findall(r"^\| (`.*?) \| [\d.]+ s", output, re.MULTILINE) == [
        "`aiocoll.torch.shrink`",
        "`reconfigure` on aiocoll",
        "`reconfigure` on Gloo",
    ]


if __name__ == "__main__":
    launch_on_both_backends(sys.argv[1])
