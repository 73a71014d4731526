"""An FSDP2 trainer updates two tensor-parallel servers, which keep answering: python examples/weight_sync.py

Two ranks fine-tune distilgpt2 (a download of 350 MB) in float32, cut by rows. Each server is two ranks that
hold it in bfloat16, cut by heads, and get only what has changed. One server is too slow for a version, and
the other is killed and replaced. This needs `pip install '.[examples,torch]'`.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile

import gpt2
import numpy as np

import aiocoll

VERSIONS, RECEIVER_TIMEOUT = 4, 4.0
PROMPT, WANTED = "My favorite programming language is", " Python"


async def keep_in_step(ctx, update, meanwhile=lambda: None, **arrays):
    """What trainers and servers all do: run the plan, and after a death admit a new server and plan again."""
    plan = await ctx.plan_reshard(**arrays)
    while await update(plan):
        await asyncio.to_thread(meanwhile)
        if not await ctx.agree():  # a rank has died
            ctx, old = await ctx.grow(min=2), ctx
            plan = await ctx.plan_reshard(**arrays, previous=plan)
            await old.close()
    await ctx.close()


async def train(rank, job, meeting_place, tokens, wanted):
    import torch
    from torch.distributed.fsdp import fully_shard

    import aiocoll.torch

    torch.distributed.init_process_group("aiocoll", meeting_place, rank=rank, world_size=2)
    model, names = gpt2.trainable()
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=5e-5)
    odds = []

    def step():
        optimizer.step()
        optimizer.zero_grad()
        loss = -model(tokens)[wanted].log()
        loss.backward()
        odds.append(float(loss.detach().neg().exp()))

    async def publish(plan):
        report = await plan.run(delta=True, receiver_timeout=RECEIVER_TIMEOUT)
        if rank == 0:
            sent = f"sent {report.bytes_sent / 1e6:.1f} MB, failed ranks {report.failed}"
            print(f"trainer: version {report.version} says {odds[-1]:.2%}, {sent}", flush=True)
        return report.version < VERSIONS or report.failed

    step()
    ctx = await aiocoll.connect(rank=rank, size=6, **job)
    await keep_in_step(ctx, publish, step, have=dict(zip(names, model.parameters(), strict=True)))
    torch.distributed.destroy_process_group()


class Server:
    """One rank of a server. It answers from one set of arrays while the next version fills the other."""

    def __init__(self, team, mishaps):
        self.team, self.mishaps, self.loop = team, mishaps, asyncio.get_running_loop()
        self.weights, self.boxes = zip(*(gpt2.allocate(team.rank, team.size) for _ in range(2)), strict=True)
        self.live, self.version, self.busy = 0, 0, asyncio.Lock()

    async def update(self, plan):
        if (mishap := self.mishaps.pop(self.version, None)) == "slow":
            await asyncio.sleep(RECEIVER_TIMEOUT + 2)
        elif mishap == "killed" and self.team.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        report = None
        with contextlib.suppress(aiocoll.AbortedError, aiocoll.CollectiveTimeoutError):
            report = await plan.run(delta=True, out=self.boxes[1 - self.live])
        async with self.busy:  # both ranks switch or neither, between two requests
            if await self.team.agree(report is not None, tag="switch"):
                self.live, self.version = 1 - self.live, report.version
        return True

    async def predict(self, tokens=None):
        async def add_up(term):
            return await self.team.allreduce(term)

        def from_thread(term):
            return asyncio.run_coroutine_threadsafe(add_up(term), self.loop).result()

        tokens, live = await self.team.broadcast_object([tokens, self.live])
        return await asyncio.to_thread(gpt2.predict, np, self.weights[live], tokens, from_thread)

    async def handle(self, reader, writer):
        with contextlib.closing(writer):
            tokens, wanted = json.loads(await reader.readline())
            async with self.busy:
                reply = self.version, float((await self.predict(tokens))[wanted])
            writer.write(json.dumps(reply).encode())

    async def answer(self, listener):
        if self.team.rank == 0:
            await (await asyncio.start_server(self.handle, sock=listener)).serve_forever()
        while True:
            await self.predict()


async def serve(rank, job, name, place, listener, mishaps):
    server = Server(await aiocoll.connect(rank=rank, size=2, name=name, **job), mishaps)
    async with await aiocoll.connect(**job, **place) as ctx:
        updating = keep_in_step(ctx, server.update, want=server.boxes[0])
        with contextlib.suppress(aiocoll.PeerLostError):  # a server ends with either of its ranks
            await asyncio.gather(server.answer(listener), updating)


def run(role, *args):
    aiocoll.run(role(*args))


def start(*args):
    process = multiprocessing.get_context("spawn").Process(target=run, args=args, daemon=True)
    process.start()
    return process


async def see_through(trainer):
    while trainer.is_alive():
        await asyncio.sleep(0.1)
    if trainer.exitcode:
        raise RuntimeError("a trainer has failed")


async def operate(index, job, mishaps, request):
    """Stands in for a scheduler and a client: keeps a server running, and asks until it is up to date."""
    listener, seen = socket.create_server(("127.0.0.1", 0)), 0
    places = [{"rank": 2 + 2 * index + rank, "size": 6} for rank in range(2)]
    while seen < VERSIONS:
        name = secrets.token_hex()
        ranks = [start(serve, rank, job, name, places[rank], listener, mishaps) for rank in range(2)]
        while seen < VERSIONS and ranks[0].is_alive():
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with contextlib.closing(writer), contextlib.suppress(ValueError, OSError):  # it may die over it
                writer.write(json.dumps(request).encode() + b"\n")
                version, odds = json.loads(await asyncio.wait_for(reader.read(), 5))
                if version > seen:
                    print(f"server {index}: version {(seen := version)} says {odds:.2%}", flush=True)
            await asyncio.sleep(0.3)
        if seen < VERSIONS:
            print(f"server {index} has died, and is replaced", flush=True)
            places, mishaps = [{"join": True}] * 2, {}


async def main():
    tokenizer, token = gpt2.load_tokenizer(), secrets.token_hex()
    request = tokenizer.encode(PROMPT).ids, tokenizer.encode(WANTED).ids[0]
    gpt2.open_weights("np")  # one download for all
    print(f"How likely is {WANTED!r} after {PROMPT!r}?", flush=True)
    async with aiocoll.serve_store(token=token) as store:
        with tempfile.TemporaryDirectory() as folder:
            job = {"store": store.url, "token": token}
            trainers = [start(train, rank, job, f"file://{folder}/store", *request) for rank in range(2)]
            servers = operate(0, job, {2: "killed"}, request), operate(1, job, {1: "slow"}, request)
            await asyncio.gather(*servers, *map(see_through, trainers))


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # all six ranks share this machine
    aiocoll.run(main())
