"""A blocking context behind the awaitable interface, so that one player serves both kinds of rank."""

import asyncio
import contextlib

import aiocoll.blocking


def _adopt(result):
    return Blocking(result) if isinstance(result, aiocoll.blocking.Context) else result


class Blocking:
    """Makes each call with `wait=False`, unless it is asked to wait."""

    def __init__(self, ctx):
        self.ctx = ctx
        self.rank, self.size, self.parent_ranks = ctx.rank, ctx.size, ctx.parent_ranks
        self.describe = ctx.describe

    def __getattr__(self, name):
        return lambda *args, **kwargs: _Pending(getattr(self.ctx, name)(*args, **kwargs, wait=False))

    async def wait_here(self, name, *args, **kwargs):
        return _adopt(getattr(self.ctx, name)(*args, **kwargs))

    async def wait_in_thread(self, name, *args, **kwargs):
        return _adopt(await asyncio.to_thread(getattr(self.ctx, name), *args, **kwargs))

    def broadcast_stream(self, *args, **kwargs):
        return _entered(self.ctx.broadcast_stream(*args, **kwargs))

    async def close(self):
        await asyncio.to_thread(self.ctx.close)


class _Pending:
    def __init__(self, future):
        self.future = future
        self.cancel = future.cancel

    def __await__(self):
        try:
            return _adopt((yield from asyncio.wrap_future(self.future)))
        except asyncio.CancelledError:
            if self.future.cancel():  # which returns once the buffers are free
                raise
        return _adopt(self.future.result())


@contextlib.asynccontextmanager
async def _entered(stream):
    async def items():
        while item := await asyncio.to_thread(next, stream, None):
            yield item

    with stream:
        async with contextlib.aclosing(items()) as taken:
            yield taken
