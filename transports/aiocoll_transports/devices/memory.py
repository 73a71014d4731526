"""Arrays over memory that is not the host's own, and the cutting of any array into parts."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

STEP_BYTES = 256 * 1024
# Only inputs above this are `LazyArray`s. None so large is packed into a bucket.
LARGEST_RESOLVED = 1024 * 1024


class Origin(NamedTuple):
    device: int
    """The GPU that works on the memory."""
    ready: tuple[Any, ...] = ()
    """The `StreamEvent`s in the caller's streams before which the memory must be left alone."""
    beyond: int | None = None
    """The GPU that it lies on, if that is another and only copies can get there."""
    is_far: bool = False
    """Whether it lies across PCIe, where a kernel's loads work but a copy is quicker."""


class DeviceArray(np.ndarray[Any, Any]):
    """The type, shape, strides and address of elements on a GPU.

    NumPy slices, reshapes and compares the layouts of these as of any array, so calls are planned by the
    same code for both. The host must never follow the address, so what would do that is refused.
    """

    origin: Origin

    def __array_finalize__(self, parent: Any) -> None:
        if type(parent) is DeviceArray:
            self.origin = parent.origin

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU {self.origin.device}>"

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.shares_memory, np.may_share_memory):
            self._refuse()
        return super().__array_function__(function, types, args, kwargs)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"the host cannot read or write {self!r}")

    __str__ = __repr__
    __array_ufunc__ = __setitem__ = __iter__ = __reduce_ex__ = _refuse
    copy = astype = tobytes = tolist = fill = item = _refuse


class PinnedArray(np.ndarray[Any, Any]):
    """Host memory that every GPU can reach by itself."""


class LazyArray(np.ndarray[Any, Any]):
    """Host memory whose elements have yet to be conjugated or negated, so only a copy of it can be sent."""

    pending: tuple[np.ufunc, ...]

    def __array_finalize__(self, parent: Any) -> None:
        if type(parent) is LazyArray:
            self.pending = parent.pending

    def resolve_into(self, target: Array) -> None:
        source = self.view(np.ndarray)
        for operation in self.pending:
            source = operation(source, out=target)


def steps(*arrays: Array, nbytes: int = STEP_BYTES) -> Iterator[tuple[Array, ...]]:
    """Matching parts of arrays of one shape, each small enough not to hold up the loop."""
    first = arrays[0]
    if first.nbytes <= nbytes or first.ndim == 0:
        yield arrays
    elif (rows := nbytes * len(first) // first.nbytes) > 0:
        for start in range(0, len(first), rows):
            yield tuple(array[start : start + rows] for array in arrays)
    else:
        for row in range(len(first)):
            yield from steps(*(array[row, ...] for array in arrays), nbytes=nbytes)


def blocks(array: Array, start: int, flat: Array) -> Iterator[tuple[Array, Array]]:
    """Pairs of views that match `flat` with as many elements of `array`, from index `start` in C order."""
    per_row = array.size // len(array)
    while len(flat):
        row, within = divmod(start, per_row)
        if within or len(flat) < per_row:
            count = min(len(flat), per_row - within)
            yield from blocks(array[row], within, flat[:count])
        else:
            rows = array[row : row + len(flat) // per_row]
            count = rows.size
            yield rows, flat[:count].reshape(rows.shape)
        start, flat = start + count, flat[count:]
