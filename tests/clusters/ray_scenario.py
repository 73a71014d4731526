"""Run by test_engines.py on a host of its own. One cluster serves it all, since Ray takes long to start."""

import asyncio
import runpy
import sys

import numpy as np
import pytest
import ray

import aiocoll.ray
from support.commands import ROOT


@ray.remote(num_cpus=0)
class Member(aiocoll.ray.Member):
    async def place(self, name="default"):
        ctx = aiocoll.ray.context(name)
        return ctx.rank, int(await ctx.allreduce(np.array(1))), ctx._member.meeting.connector.card.address


@ray.remote(num_cpus=0)
class Outsider:
    pass


async def places(actors, *name):
    return await asyncio.gather(*(actor.place.remote(*name) for actor in actors))


async def main():
    a, b, outsider = Member.remote(), Member.remote(), Outsider.remote()
    for actors, error in ([], ValueError), (a, ValueError), ([a, a], ValueError), ([a, Member], TypeError):
        with pytest.raises(error, match="actors"):
            await aiocoll.ray.connect(actors)
    with pytest.raises(TypeError, match="did you mean 'timeout'"):
        await aiocoll.ray.connect([a, b], timeot=1)
    with pytest.raises(TypeError, match="derive its class"):
        await aiocoll.ray.connect([a, outsider])
    with pytest.raises(ValueError, match="in no group"):
        await places([a])

    await aiocoll.ray.connect([a, b])
    await aiocoll.ray.connect([b, a], name="reversed", transport="tcp")
    with pytest.raises(ValueError, match="already in a group"):
        await aiocoll.ray.connect([a, b])
    here = ray.util.get_node_ip_address()
    assert await places([a, b]) == await places([b, a], "reversed") == [(0, 2, here), (1, 2, here)]

    ray.kill(b)
    with pytest.raises(aiocoll.PeerLostError):
        await places([a])
    await aiocoll.ray.disconnect([a, b])
    with pytest.raises(ray.exceptions.RayActorError):
        await aiocoll.ray.connect([a, b])
    await aiocoll.ray.connect([a])
    assert await places([a]) == [(0, 1, here)]


ray.init(include_dashboard=False, num_cpus=2, object_store_memory=80 << 20, _temp_dir=sys.argv[1])
aiocoll.run(runpy.run_path(ROOT / "examples/ray_actors.py")["main"]())
aiocoll.run(main())
ray.shutdown()
