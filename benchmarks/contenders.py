"""Each library in the race: how its ranks are started, and how one of them makes each call.

A call is bound ahead of time, in the quickest form that the library's public interface has. `buf` is the
input, and also the result where there is no `out`.
"""

import asyncio
import contextlib
import copy
import importlib.util
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

MPICH_VENV = Path(os.environ.get("MPICH_VENV", Path(__file__).parents[1] / ".venv-mpich")).absolute()


def outnumber_cores(ranks):
    return ranks > len(os.sched_getaffinity(0))


def installed(*modules):
    return all(map(importlib.util.find_spec, modules))


def run_without_loop(program):
    """Run a coroutine that never suspends, so that no event loop runs on a blocking caller's thread."""
    try:
        program.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("this program needs an event loop")


class Contender:
    awaited = False
    transports = ("shm", "tcp")
    run = staticmethod(asyncio.run)

    @staticmethod
    def zeros(shape):
        return np.zeros(shape, np.float32)


class OnTensors(Contender):
    @staticmethod
    def available():
        return installed("torch")

    @staticmethod
    def zeros(shape):
        import torch

        return torch.zeros(shape)


class Aiocoll(Contender):
    awaited = True

    @staticmethod
    def available():
        return installed("aiocoll")

    @staticmethod
    def run(program):
        import aiocoll

        return aiocoll.run(program)

    @staticmethod
    def commands(ranks, transport, arguments):
        """The command lines that start all ranks, each with its additions to the environment."""
        launcher = [sys.executable, "-m", "aiocoll", "run", "-n", str(ranks)]
        return [([*launcher, *arguments], {"AIOCOLL_TRANSPORT": transport})]

    @contextlib.asynccontextmanager
    async def join(self, folder):
        import aiocoll

        async with aiocoll.connect() as self.ctx:
            self.rank, self.size = self.ctx.rank, self.ctx.size
            yield

    async def twin(self):
        """The same ranks in a group of their own, whose calls may overlap this one's."""
        twin = copy.copy(self)
        twin.ctx = await self.ctx.split(0)
        return twin

    def bind(self, collective, buf, out=None, *args):
        """The call, ready to be made without arguments. `args` are a message's peer, or pieces' counts."""
        method = getattr(self.ctx, collective)
        if collective == "barrier":
            return method
        if collective == "allgather_object":
            return lambda: method(buf.tobytes(), codec=pickle)
        return partial(method, buf, *args) if out is None else partial(method, buf, *args, out=out)

    def start_allreduce(self, buf):
        """Returns the call that waits for it."""
        operation = self.ctx.allreduce(buf)
        return lambda: operation


class AiocollOnTensors(OnTensors, Aiocoll):
    pass


class AiocollOnSharedBuffers(Aiocoll):
    def zeros(self, shape):
        zeros = self.ctx.empty(shape)
        zeros[...] = 0
        return zeros


class AiocollBlocking(Aiocoll):
    awaited = False
    run = staticmethod(run_without_loop)

    @contextlib.asynccontextmanager
    async def join(self, folder):
        import aiocoll.blocking

        with aiocoll.blocking.connect() as self.ctx:
            self.rank, self.size = self.ctx.rank, self.ctx.size
            yield

    def start_allreduce(self, buf):
        return self.ctx.allreduce(buf, wait=False).result


class TorchDistributed(OnTensors):
    group = None

    @staticmethod
    def commands(ranks, transport, arguments):
        shared = {
            "WORLD_SIZE": str(ranks),
            "GLOO_SOCKET_IFNAME": "lo",
            "AIOCOLL_ADVERTISE": "127.0.0.1",
            "AIOCOLL_TRANSPORT": transport,
        }
        return [([sys.executable, *arguments], {**shared, "RANK": str(rank)}) for rank in range(ranks)]

    @contextlib.asynccontextmanager
    async def join(self, folder):
        import torch.distributed as dist

        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = (folder / "store").as_uri()
        dist.init_process_group(self.backend, store, rank=self.rank, world_size=self.size)
        yield
        dist.barrier()
        dist.destroy_process_group()

    async def twin(self):
        import torch.distributed as dist

        twin = copy.copy(self)
        twin.group = dist.new_group()
        return twin

    def bind(self, collective, buf, out=None):
        import torch.distributed as dist

        buf, out = (None if tensor is None else tensor.view(-1) for tensor in (buf, out))
        if hasattr(dist, "all_gather_single"):  # since torch 2.13
            allgather, reduce_scatter = dist.all_gather_single, dist.reduce_scatter_single
        else:
            allgather, reduce_scatter = dist.all_gather_into_tensor, dist.reduce_scatter_tensor
        return {
            "allreduce": partial(dist.all_reduce, buf, group=self.group),
            "broadcast": partial(dist.broadcast, buf, 0),
            "allgather": partial(allgather, out, buf),
            "reduce_scatter": partial(reduce_scatter, out, buf),
            "alltoall": partial(dist.all_to_all_single, out, buf),
        }[collective]

    def start_allreduce(self, buf):
        import torch.distributed as dist

        return dist.all_reduce(buf, async_op=True).wait


class Gloo(TorchDistributed):
    backend = "gloo"
    transports = ("tcp",)  # which is also the best that it has on one host


class AiocollBackend(TorchDistributed):
    backend = "aiocoll"
    run = staticmethod(run_without_loop)

    def join(self, folder):
        import aiocoll.torch  # noqa: F401

        return super().join(folder)


class Mpi(Contender):
    @contextlib.asynccontextmanager
    async def join(self, folder):
        from mpi4py import MPI

        vendor, _ = MPI.get_vendor()
        if vendor != self.vendor:
            raise RuntimeError(f"mpi4py loaded {vendor}, not {self.vendor}")
        self.world = MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size
        yield

    async def twin(self):
        twin = copy.copy(self)
        twin.world = self.world.Dup()
        return twin

    def bind(self, collective, buf, out=None, *args):
        from mpi4py import MPI

        world = self.world
        if collective in ("allgatherv", "alltoallv"):
            return self.bind_uneven(collective, buf, out, *args)
        return {
            "send": partial(world.Send, buf, *args),
            "recv": partial(world.Recv, buf, *args),
            "allgather_object": lambda: world.allgather(buf.tobytes()),
            "allreduce": partial(world.Allreduce, *((MPI.IN_PLACE, buf) if out is None else (buf, out))),
            "barrier": world.Barrier,
            "broadcast": partial(world.Bcast, buf),
            "gather": partial(world.Gather, buf, out),
            "reduce": partial(world.Reduce, buf, out),
            "allgather": partial(world.Allgather, buf, out),
            "reduce_scatter": partial(world.Reduce_scatter_block, buf, out),
            "alltoall": partial(world.Alltoall, buf, out),
        }[collective]

    def bind_uneven(self, collective, buf, out, counts=None):
        """MPI's receivers must be told the counts first. aiocoll's learn them in the call."""
        world = self.world
        exchange_counts, exchange_data, sent = {
            "allgatherv": (world.Allgather, world.Allgatherv, buf),
            "alltoallv": (world.Alltoall, world.Alltoallv, (buf, counts)),
        }[collective]
        own_counts, peer_counts = np.array(counts or [len(buf)]), np.zeros(self.size, int)

        def call():
            exchange_counts(own_counts, peer_counts)
            exchange_data(sent, (out, peer_counts.tolist()))

        return call


class OpenMpi(Mpi):
    vendor = "Open MPI"
    launcher = Path(sys.executable).with_name("mpiexec")

    def available(self):
        return installed("mpi4py") and self.launcher.exists()

    def commands(self, ranks, transport, arguments):
        crowded = outnumber_cores(ranks)
        environment = {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,sm" if transport == "shm" else "self,tcp",
            "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
            "OMPI_MCA_btl_tcp_if_include": "lo",
            # The launcher refuses `prte_if_include=lo`, but that is for links to other hosts' daemons only.
            "PMIX_MCA_ptl_base_if_include": "lo",
        }
        placement = ["--host", f"localhost:{ranks}", "--bind-to", "none" if crowded else "hwthread"]
        return [([self.launcher, "-n", str(ranks), *placement, sys.executable, *arguments], environment)]


class Mpich(Mpi):
    """It has a virtualenv of its own, since its files have the same names as Open MPI's."""

    vendor = "MPICH"
    launcher = MPICH_VENV / "bin/mpiexec"

    def available(self):
        return self.launcher.exists()

    def commands(self, ranks, transport, arguments):
        crowded = outnumber_cores(ranks)
        environment = {
            "MPIR_CVAR_NOLOCAL": str(int(transport == "tcp")),
            "MPIR_CVAR_ENABLE_HEAVY_YIELD": str(int(crowded)),
            # UCX, its default, misreads addresses on the loopback interface, so TCP goes through libfabric.
            "MPIR_CVAR_CH4_NETMOD": "ucx" if transport == "shm" else "ofi",
            "UCX_TLS": "self,sm",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": "lo",
        }
        loopback = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        placement = ["-bind-to", "none" if crowded else "hwthread"]
        python = MPICH_VENV / "bin/python"
        return [([self.launcher, "-n", str(ranks), *loopback, *placement, python, *arguments], environment)]


CONTENDERS = {
    "aiocoll": Aiocoll(),
    "aiocoll-tensors": AiocollOnTensors(),
    "aiocoll-shared": AiocollOnSharedBuffers(),
    "aiocoll-blocking": AiocollBlocking(),
    "aiocoll-backend": AiocollBackend(),
    "gloo": Gloo(),
    "openmpi": OpenMpi(),
    "mpich": Mpich(),
}
TITLES = {"aiocoll": "aiocoll", "gloo": "Gloo", "openmpi": "Open MPI", "mpich": "MPICH"}
