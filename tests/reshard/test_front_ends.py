"""Tensors, DTensors, and the blocking API."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocoll
import aiocoll.blocking
from aiocoll.testing import Network
from support.resharding import assert_same_bits, weights


def test_tensors_may_get_new_storage_between_runs():
    torch = pytest.importorskip("torch")

    async def rank(ctx):
        weight = torch.nn.Parameter(torch.zeros(40, 30, dtype=torch.bfloat16 if ctx.rank else torch.float32))
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": weight}})
        for version in range(3):
            expected = torch.from_numpy(weights(version, (40, 30)))
            if ctx.rank == 0:
                weight.untyped_storage().resize_(0)  # which a view that the plan kept would refuse
                weight.data = expected.T.contiguous().T
            report = await plan.run(delta=True)
            assert torch.equal(weight, expected.to(weight.dtype))
        return report.bytes_received

    assert 0 < Network().run(rank, 2)[1] < 150


async def dtensor_rank(ctx, path):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from torch.distributed.tensor.placement_types import _StridedShard

    import aiocoll.torch

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(7, 12), torch.nn.Linear(12, 5), torch.nn.Linear(5, 1))

    dist.init_process_group("aiocoll", f"file://{path}", rank=ctx.rank, world_size=4)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line, pair = init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [1, 3])
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    layouts = [
        lambda module: fully_shard(module, mesh=line),  # uneven, and some shards are empty
        lambda module: parallelize_module(module, grid["tp"], styles),
        lambda module: fully_shard(parallelize_module(module, grid["tp"], styles), mesh=grid["dp"]),
        lambda module: fully_shard(module, mesh=grid),  # replicated over one axis
    ]
    for source, target in itertools.permutations(layouts, 2):
        have, want = source(model(0)).state_dict(), target(model(1).bfloat16()).state_dict()
        await (await ctx.plan_reshard(have, want)).run()
        await ctx.barrier()
        for name, expected in model(0).bfloat16().state_dict().items():
            found = want[name].full_tensor() if isinstance(want[name], DTensor) else want[name]
            assert torch.equal(found, expected), name

    whole = torch.arange(16.0 * 5).reshape(16, 5)
    for mesh, placements in [
        (line, [_StridedShard(0, split_factor=2)]),
        (grid, [Shard(1), Shard(1)]),
        (grid, [Replicate(), Shard(-1)]),
        (pair, [Shard(0)]),
    ]:
        spread = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        await (await ctx.plan_reshard({"w": spread}, {"w": (found := torch.zeros(16, 5))})).run()
        assert torch.equal(found, whole), placements

    with pytest.raises((ValueError, aiocoll.AbortedError), match=r"have\['w'\] .* placement P"):
        await ctx.plan_reshard({"w": DTensor.from_local(whole, line, [Partial()])})
    await ctx.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_dtensors_say_their_own_boxes(tmp_path):
    pytest.importorskip("torch")
    assert aiocoll.spawn(dtensor_rank, 4, tmp_path / "store") == [None] * 4


def test_a_blocking_plan(tmp_path):
    def rank(index):
        with aiocoll.blocking.connect(f"file://{tmp_path}/store", rank=index, size=2) as ctx:
            array = weights(0) * (index == 0)
            role = {"want" if index else "have": {"w": array}}
            plan = ctx.plan_reshard(**role)
            assert isinstance(plan, aiocoll.blocking.ReshardPlan)
            if index:
                assert plan.run(wait=False).cancel()
                with pytest.raises(ValueError, match="the plan has"):
                    plan.run(out={})
            ctx.barrier()
            assert plan.run().version == 1
            assert_same_bits(array, weights(0))
            plan = ctx.plan_reshard(**role, previous=plan, wait=False).result()
            if index == 0:
                np.copyto(array, weights(1))
            report = plan.run(delta=True, wait=False).result()
            assert_same_bits(array, weights(1))
            version = plan.version
            if index == 0:  # a sender's refused call uses up its version
                with pytest.raises(TypeError, match="misspelt"):
                    plan.run(misspelt=True)
            assert plan.run().version == 4
            return version, report.bytes_received < 0.04 * array.nbytes

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(rank, range(2))) == [(None, True), (2, True)]
