from typing import Any, final

import numpy as np

from aiocoll._buffers import Kind
from aiocoll._collectives.arguments import Array
from aiocoll._collectives.planner import Planner
from aiocoll._engine.plans import Invocation

@final
class Rows:
    def __init__(self, dtype: np.dtype[Any], row_shape: tuple[int, ...], out: object, kind: Kind) -> None: ...
    def take(self, count: int) -> tuple[Array, Any]: ...

def allgatherv(planner: Planner, buf: object, out: object, algorithm: object) -> Invocation: ...
def alltoallv(
    planner: Planner, buf: object, counts: object, out: object, algorithm: object
) -> Invocation: ...
def gatherv(planner: Planner, buf: object, root: object, out: object, algorithm: object) -> Invocation: ...
