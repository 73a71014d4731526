"""The calls of aiocoll without `await`: `with aiocoll.blocking.connect() as ctx: ctx.allreduce(buf)`."""

from aiocoll import _connect
from aiocoll.blocking._context import Context, without_await
from aiocoll.blocking._proxy import ReshardPlan, Stream

__all__ = ["Context", "ReshardPlan", "Stream", "connect"]

connect = without_await(_connect.connect)
