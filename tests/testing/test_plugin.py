import asyncio
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll.testing import Network
from support.commands import ROOT


@pytest.fixture
async def own_loop():
    return asyncio.get_running_loop()


@pytest.mark.parametrize("value", [1, 5])
@pytest.mark.ranks(1, 3)
async def test_with_fixtures_and_parameters(ctx, value, own_loop, request):
    assert own_loop is asyncio.get_running_loop()
    assert f"{ctx.size}rank" in request.node.name
    assert await ctx.allreduce(np.array(value)) == value * ctx.size


@pytest.mark.ranks(2, transport="tcp")
class TestMarkedClass:
    async def test_connect_options(self, ctx):
        assert ctx.transport_to(1 - ctx.rank) == "tcp"

    def test_a_plain_test_is_left_alone(self, request):
        assert request.node.name == "test_a_plain_test_is_left_alone"


@pytest.mark.ranks(2, network=Network(latency=60), seeds=[4, 9], hosts="aa", connect_timeout=1000)
async def test_on_a_simulated_network(ctx, network, request):
    await ctx.barrier()
    assert request.node.name.endswith(f"[2ranks-seed{network.seed}]")
    assert network.elapsed == pytest.approx(60, abs=0.1)
    assert network.traffic(between_hosts=True).messages == 0 < network.traffic().messages


@pytest.mark.ranks(2, seeds=1)
@settings(max_examples=3, derandomize=True, database=None, deadline=None)
@given(value=st.integers(0, 100))
async def test_with_hypothesis(ctx, value):
    assert await ctx.allreduce(np.array(value)) == 2 * value


def run_pytest(folder, *args, plugins=("pytest_aiocoll", "asyncio")):
    """In a project of its own, in pytest-asyncio's strict mode."""
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "--strict-markers", "-Werror", *args]
    command += [f"-p{plugin}" for plugin in plugins]
    command += ["-oasyncio_default_fixture_loop_scope=function"] * ("asyncio" in plugins)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "300"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


FAILING = """
import pytest

@pytest.mark.ranks(3)
async def test_fails(ctx):
    assert ctx.rank != 1
    await ctx.barrier()

@pytest.mark.ranks(2, seeds=[7])
async def test_hangs(ctx):
    await ctx.recv()

@pytest.mark.ranks(2)
async def test_skips(ctx):
    pytest.skip("not today")

@pytest.fixture
def shard(ctx):
    return ctx.rank

@pytest.mark.ranks(2)
async def test_fixture(ctx, shard): ...
"""

MISUSE = {
    "(0)\nasync def test(ctx)": "(0,) are not sizes",
    "\nasync def test(ctx)": "() are not sizes",
    "(2)\ndef test(ctx)": "must be an async def that takes ctx",
    "(2)\nasync def test()": "must be an async def that takes ctx",
    "(2, seeds=0)\nasync def test(ctx)": "seeds=0 gives no seed",
    "(2, network='slow')\nasync def test(ctx)": "network='slow' must be",
    "(2, return_exceptions=True)\nasync def test(ctx)": "would hide the test's failures",
}


@pytest.mark.slow
def test_the_example_passes_and_failures_and_misuse_are_reported(tmp_path):
    (tmp_path / "test_example.py").write_text((ROOT / "examples" / "test_with_faults.py").read_text())
    (tmp_path / "test_failing.py").write_text(FAILING)
    for number, source in enumerate(MISUSE):
        (tmp_path / f"test_bad{number}.py").write_text(f"import pytest\n@pytest.mark.ranks{source}: ...")
    output = run_pytest(tmp_path, "--continue-on-collection-errors")

    assert f"2 failed, 16 passed, 1 skipped, {len(MISUSE) + 1} errors" in output, output
    assert output.count("PASSED test_example.py") == 16
    for text in "Raised on rank 1.", "ranks 0-1: recv waits for any rank", "seed=7", "cannot use ctx.rank":
        assert text in output
    for number, text in enumerate(MISUSE.values()):
        assert re.search(f"test_bad{number}.py::test: .*{re.escape(text)}", output)


def test_those_who_do_not_use_the_plugin_do_not_pay_for_it(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.parametrize('ctx', [1])\n"
        "def test(ctx): assert ctx == 1 and not {'aiocoll', 'numpy'} & set(sys.modules)"
    )
    assert "1 passed" in run_pytest(tmp_path, plugins=["pytest_aiocoll"])


def test_the_tools_do_not_need_pytest():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['pytest'] = None; import aiocoll.testing"], check=True
    )
