from typing import Any, Protocol

from aiocoll._collectives.planner import Planner
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group

MAX_OBJECT_BYTES: int

class Codec(Protocol):
    def dumps(self, obj: Any, /) -> str | bytes: ...
    def loads(self, data: Any, /) -> Any: ...

def broadcast_object(
    planner: Planner, obj: object, root: object, codec: Codec, algorithm: object
) -> Invocation: ...
def allgather_object(planner: Planner, obj: object, codec: Codec, algorithm: object) -> Invocation: ...
async def share_bytes(
    group: Group, planner: Planner, payload: bytes, root: int, limit: int, algorithm: object = "auto"
) -> bytes: ...
