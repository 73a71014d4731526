from collections.abc import Callable
from typing import Any

def set_storage_holder(hold: Callable[[Any], object]) -> None: ...
