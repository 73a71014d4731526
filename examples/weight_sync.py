"""A trainer streams a language model to servers that keep answering requests: python examples/weight_sync.py

The trainer fine-tunes distilgpt2 (a download of 350 MB) and publishes each version. A server switches only
once every rank has all of it. One server is killed in mid-stream: the others get that version again, and a
replacement joins for the next. Clients check each answer against the trainer's model of the same version.
"""

import asyncio
import collections
import contextlib
import json
import math
import multiprocessing
import os
import secrets
import socket

import gpt2
import numpy as np

import aiocoll

SERVERS, VERSIONS, FATAL_VERSION = 2, 3, 2
PROMPT, WANTED = "My favorite programming language is", " Python"


async def take_version(ctx, items=None):
    """Take part in one stream. Returns all its arrays, or None unless every rank has them all."""
    try:
        async with ctx.broadcast_stream(items) as stream:
            weights = {name: array async for name, array in stream}
    except aiocoll.AiocollError as error:
        if ctx.rank == 0:
            print(f"trainer: {error}")
        weights = None
    return weights if await ctx.agree(weights is not None) else None


async def keep_in_step(ctx, publish=lambda: None, switch=lambda weights: None, replace=lambda: None):
    """What trainer and servers all do, until the last version is out."""
    version = 0
    while version < VERSIONS:
        if weights := await take_version(ctx, publish()):
            switch(weights)
            version = int(weights["version"])
            if ctx.size > SERVERS:
                continue
            replace()
            regrouping = ctx.grow(min=SERVERS + 1 - ctx.size)
        else:
            regrouping = ctx.shrink()
        ctx, old = await regrouping, ctx
        await old.close()
    await ctx.close()


def answer(weights, tokenizer, prompt):
    if not weights:
        return {"version": 0}
    odds = gpt2.predict(weights, tokenizer.encode(prompt).ids)
    word = tokenizer.decode([odds.argmax()])
    return {"version": int(weights["version"]), "word": word, "probability": float(odds.max())}


class Server:
    """Answers a line of text with a line of JSON. It gets its weights from the trainer alone."""

    def __init__(self):
        self.tokenizer, self.weights = gpt2.load_tokenizer(), None

    async def run(self, listener, options):
        async with await asyncio.start_server(self.handle, sock=listener):
            await keep_in_step(await aiocoll.connect(**options), switch=self.switch)
            await asyncio.to_thread(multiprocessing.parent_process().join)

    def switch(self, weights):
        self.weights = weights  # requests under way finish with the old ones

    async def handle(self, reader, writer):
        with contextlib.closing(writer):
            if prompt := (await reader.readline()).decode(errors="replace").rstrip("\n"):
                reply = await asyncio.to_thread(answer, self.weights, self.tokenizer, prompt)
                writer.write(json.dumps(reply).encode() + b"\n")


def serve(listener, options):
    aiocoll.run(Server().run(listener, options))


class Fleet:
    """Stands in for a cluster's scheduler. A replacement takes over the port of the server that died."""

    def __init__(self, **options):
        self.options = options
        self.listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(SERVERS)]
        self.processes = [self.start(index, rank=index + 1, size=SERVERS + 1) for index in range(SERVERS)]

    def start(self, index, **place):
        arguments = self.listeners[index], self.options | place
        process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments, daemon=True)
        process.start()
        return process

    def living(self):
        return [index for index, process in enumerate(self.processes) if process.is_alive()]

    def replace_dead(self):
        for index in set(range(SERVERS)).difference(self.living()):
            print(f"fleet: replacing server {index}")
            self.processes[index] = self.start(index, join=True)

    async def kill(self, index):
        print(f"fleet: killing server {index}")
        self.processes[index].kill()
        await asyncio.to_thread(self.processes[index].join)

    async def ask(self, index):
        """The server's answer, or None if it died over the request."""
        with contextlib.suppress(ConnectionError):
            reader, writer = await asyncio.open_connection(*self.listeners[index].getsockname())
            with contextlib.closing(writer):
                writer.write(f"{PROMPT}\n".encode())
                return json.loads(await reader.readline() or "null")
        return None

    def close(self):
        for process, listener in zip(self.processes, self.listeners, strict=True):
            process.terminate()
            process.join()
            listener.close()


class Trainer:
    def __init__(self, weights, tokenizer, fleet):
        self.weights, self.tokenizer, self.fleet = weights, tokenizer, fleet
        self.expected = {}
        """The right answer of each version."""
        self.published = 0

    def train(self):
        (wanted,) = self.tokenizer.encode(WANTED).ids
        if self.published:
            gpt2.teach(self.weights, self.tokenizer.encode(PROMPT).ids, wanted)
        self.weights["version"] = np.array(self.published + 1)
        self.expected[self.published + 1] = answer(self.weights, self.tokenizer, PROMPT)

    async def publish(self):
        version = self.published + 1
        is_new = version not in self.expected
        if is_new:
            await asyncio.to_thread(self.train)
        for position, item in enumerate(self.weights.items()):
            if position == len(self.weights) // 2:
                for index in self.fleet.living():
                    served = (await self.fleet.ask(index))["version"]
                    print(f"halfway through version {version}: server {index} answers with version {served}")
                if version == FATAL_VERSION and is_new:
                    await self.fleet.kill(0)
            yield item

    def switch(self, weights):
        self.published += 1
        right = self.expected[self.published]
        print(f"version {self.published} is out: {PROMPT}{right['word']} ({right['probability']:.0%})")


async def client(fleet, index, expected):
    """Ask one server again and again until it has the last version."""
    counts = collections.Counter()
    while VERSIONS not in counts:
        reply = await fleet.ask(index)
        if reply and reply["version"]:
            right = expected[reply["version"]]
            close = math.isclose(reply["probability"], right["probability"], rel_tol=1e-3)
            if reply["word"] != right["word"] or not close:
                raise RuntimeError(f"server {index} answered {reply}, but the trainer says {right}")
            counts[reply["version"]] += 1
        await asyncio.sleep(0.01)
    print(f"server {index}: right answers by version: {dict(counts)}")


async def main(weights, tokenizer):
    token = secrets.token_hex()
    async with aiocoll.serve_store(token=token) as store:
        with contextlib.closing(Fleet(store=store.url, token=token)) as fleet:
            trainer = Trainer(weights, tokenizer, fleet)
            ctx = await aiocoll.connect(rank=0, size=SERVERS + 1, **fleet.options)
            async with asyncio.TaskGroup() as tasks:
                for index in range(SERVERS):
                    tasks.create_task(client(fleet, index, trainer.expected))
                await keep_in_step(ctx, trainer.publish, trainer.switch, fleet.replace_dead)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the servers share this machine
    aiocoll.run(main(gpt2.load_weights(), gpt2.load_tokenizer()))
