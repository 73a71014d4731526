from collections.abc import Callable
from typing import Any, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])

def cached_collective(method: _Method) -> _Method: ...
def cached_message(method: _Method) -> _Method: ...
