"""One call of torch's: its options, and the calls of a context that carry it out."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from aiocoll._collectives.planner import Planner
from aiocoll._collectives.refusals import collective
from aiocoll._context import Context
from aiocoll._engine.plans import Invocation
from aiocoll._integrations.torch.epilogue import Epilogue, Turn
from aiocoll.blocking._pending import Part, Pending
from aiocoll_transports.protocol.matching.ledger import DEFAULT_TAG

_Step: TypeAlias = Callable[[list[Any]], object]

_Kind = dist.ReduceOp.RedOpType
OPS = {
    _Kind.SUM: "sum",
    _Kind.AVG: "avg",
    _Kind.PRODUCT: "prod",
    _Kind.MIN: "min",
    _Kind.MAX: "max",
    _Kind.BAND: "band",
    _Kind.BOR: "bor",
    _Kind.BXOR: "bxor",
    _Kind.PREMUL_SUM: "sum",
}


class Request:
    op = "sum"
    factor: Any = None
    """What PREMUL_SUM multiplies this rank's input by."""
    root = root_tensor = 0
    timeout: float | None = None
    hurry = False
    """Whether the caller is about to wait, and so may as well do the work."""
    is_message = False
    """Whether this is a send or a receive, which has no place in the order of collectives."""
    outline: str | None = None
    """What ranks must agree on, where they do not all make the same calls."""
    devices: tuple[Any, ...] = ()
    """The GPUs that its tensors lie on."""
    _divisor = 0

    def __init__(self, ctx: Context, name: str) -> None:
        self.ctx, self.name = ctx, name
        self.calls: list[Callable[..., Part]] = []
        self._afterwards: list[tuple[Any, _Step]] = []
        self._turns: dict[Any, Turn] = {}
        self._inference = False

    def read(self, option: Any) -> None:
        """Take an options object, or what a group's methods accept in its place: a root, op or timeout."""
        if hasattr(option, "timeout"):
            self.hurry = not getattr(option, "asyncOp", True)
            if hasattr(option, "rootRank"):
                self.root, self.root_tensor = option.rootRank, getattr(option, "rootTensor", 0)
            self._read_timeout(option.timeout)
            if (op := getattr(option, "reduceOp", None)) is not None:
                self._read_op(op)
        elif isinstance(option, timedelta):
            self._read_timeout(option)
        elif isinstance(option, int):
            self.root = option
        elif option is not None:
            self._read_op(option)

    def _read_timeout(self, timeout: timedelta) -> None:
        if (seconds := timeout.total_seconds()) > 0:  # or else the group's stands
            self.timeout = seconds

    def _read_op(self, op: Any) -> None:
        kind = getattr(op, "op", op)
        if kind not in OPS:
            raise ValueError(f"op={kind!r:.80} is not a reduction; give one such as ReduceOp.SUM")
        self.op = OPS[kind]
        if self.op == "sum" and kind == _Kind.PREMUL_SUM:
            self.factor = op.__getstate__()[1]

    def add(self, call: Callable[..., Part], *args: object, **kwargs: object) -> None:
        if self.timeout is not None:
            kwargs.setdefault("timeout", self.timeout)
        self.calls.append(partial(call, *args, **kwargs))

    def then(self, tensor: Any, step: _Step) -> None:
        """Once all calls have succeeded, give their results to `step`, which writes to `tensor` if any."""
        self._afterwards.append((tensor, step))
        self._inference = torch.is_inference_mode_enabled()
        if tensor is not None and tensor.is_cuda:
            self._note(tensor.device)
            self._turns[tensor.device] = Turn(tensor.device)

    def fill(self, target: Any, source: Any) -> None:
        """Copy at once. On a GPU that is only queued, and perhaps no call will wait for it."""
        copy(target, source)
        if target.is_cuda:
            self.then(target, lambda _: None)

    def _note(self, device: Any) -> None:
        if device not in self.devices:
            self.devices += (device,)

    def source(self, tensor: Any) -> Any:
        """The elements of `tensor` in a row: torch's backends pair tensors by length, not by shape."""
        if tensor.layout is not torch.strided:
            raise TypeError(f"{self.name} takes no tensor of layout {tensor.layout}; pass tensor.to_dense()")
        tensor = plain(tensor)
        if tensor.is_cuda:
            self._note(tensor.device)
        row = tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)
        return row.detach().contiguous() if row.stride(0) == 0 else row

    def target(self, tensor: Any) -> Any:
        """As `source`, for writing. Only if the strides allow no such view is it a copy, and copied back."""
        row = self.source(tensor := plain(tensor))
        if row is not tensor and row.data_ptr() != tensor.data_ptr():
            self.then(tensor, lambda _: _write_back(tensor, row.view(tensor.shape)))
        return row

    def stand_in(self, tensor: Any) -> Any:
        """A `target` that is always a row of its own."""
        row = torch.empty_like(self.source(tensor := plain(tensor)))
        self.then(tensor, lambda _: _write_back(tensor, row.view(tensor.shape)))
        return row

    def total(self, tensor: Any) -> Any:
        """`target` of a reduction."""
        if not self._divisor:
            return self.target(tensor)
        self.then(tensor, lambda _: copy(row, _truncated_quotient(row, self._divisor)))
        row = self.target(tensor)  # which is copied back after that
        return row

    def choose_op(self, tensors: list[Any], replicas: int = 1) -> None:
        """The context refuses to average integers. torch's NCCL sums them, and drops the remainder."""
        if self.op == "avg" and tensors and all(map(_is_integer, tensors)):
            self.op, self.outline, self._divisor = "sum", "as a truncated average", replicas * self.ctx.size

    def operand(self, tensor: Any) -> Any:
        """`source` of a reduction."""
        row = self.source(tensor)
        return row if self.factor is None else (row.detach() * self.factor).to(row.dtype)

    def begin(self, pending: Pending, numbers: Iterator[int], refusal: BaseException | None) -> None:
        """With the baton: start the calls. Even if refused they take their place, so that no peer waits.

        `numbers` counts the group's collectives. The context's own count starts anew now and then.
        """
        pending.attempted = True
        parts, calls = [], self.calls
        if not self.is_message:
            number = next(numbers)
            if len(calls) != 1 or self.outline:
                calls = self._as_one(number)
        try:
            if refusal is not None:
                raise refusal
            for call in calls:
                parts.append(call())
        except BaseException as error:
            placed = refusal is None and len(parts) == len(calls) - 1  # the last call refuses by itself
            if not placed:
                self._take_place(error)
            for part in parts:
                part.close()
            raise
        pending.begin(parts, list if self._turns else self._finish, self.hurry)

    def ending(self, pending: Pending) -> Pending | Epilogue:
        """What ends with the whole request, given what `begin` was."""
        return Epilogue(pending, self._finish) if self._turns else pending

    def refuse(self, error: BaseException, numbers: Iterator[int], refusal: BaseException | None) -> None:
        """With the baton, in place of a `begin` that could not have it."""
        if not self.is_message:
            next(numbers)
        self._take_place(refusal or error)

    def _take_place(self, error: BaseException) -> None:
        if not (self.is_message or self.ctx._comm.closed):
            self.ctx._comm.refuse(DEFAULT_TAG, self.name, error)

    def _as_one(self, number: int) -> list[Callable[..., Part]]:
        """The calls under a tag of their own, and last a barrier that holds their one place in the order.

        If each took a place, ranks that disagreed on their number would pair all later calls wrongly.
        """
        outline = self.outline or f"in {len(self.calls)} parts"
        return [
            *(partial(call, tag=f"{self.name} {number}") for call in self.calls),
            partial(named_barrier, self.ctx, self.name, outline, self.timeout),
        ]

    def _finish(self, results: list[Any]) -> list[Any]:
        if self._afterwards:
            with torch.inference_mode(self._inference), torch.no_grad():
                for tensor, step in self._afterwards:
                    if tensor is None or not tensor.is_cuda:
                        step(results)
                    else:
                        self._turns[tensor.device].write(tensor, partial(step, results))
        return results


def plain(tensor: Any) -> Any:
    """Functional collectives and DTensor give wrappers, which torch unwraps only for a backend in C++."""
    return tensor.trigger_wait() if hasattr(type(tensor), "trigger_wait") else tensor


def _is_integer(tensor: Any) -> bool:
    return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype is torch.bool)


def _truncated_quotient(total: Any, size: int) -> Any:
    """In 64 bits, as `size` may not fit the type. torch cannot divide its wider unsigned types."""
    if total.dtype is torch.uint64:
        return torch.from_numpy(total.cpu().numpy() // size)
    return total.long().div(size, rounding_mode="trunc")


def _write_back(tensor: Any, values: Any) -> None:
    """An expanded tensor has one element for many. If their values differ, it gets memory of its own."""
    if 0 not in tensor.stride():
        copy(tensor, values)
        return
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    copy(tensor.detach()[distinct], values[distinct])
    if torch.equal(tensor, values):
        return
    if _may_be_view_of_complex(tensor):  # which torch made for this call, so the program would not see it
        raise ValueError("the result differs along an expanded axis; pass tensor.contiguous()")
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = values.detach().clone()


def _may_be_view_of_complex(tensor: Any) -> bool:
    if tensor.is_inference():  # which does not know its base
        return bool(tensor.is_floating_point() and tensor.shape[-1:] == (2,))
    return tensor._base is not None and bool(tensor._base.is_complex())


def copy(target: Any, source: Any) -> None:
    if not target.is_set_to(source):
        with torch.inference_mode():  # in which any tensor may be written, and autograd sees nothing
            target.copy_(source)


@collective
def named_barrier(ctx: Context, name: str, outline: str, timeout: float | None) -> Part:
    """A barrier that fails unless all ranks pass the same `name` and `outline`."""
    return ctx._collective(_plan_barrier, 0, timeout, name, outline)


def _plan_barrier(planner: Planner, name: str, outline: str) -> Invocation:
    return Invocation(planner.signature(name, outline), planner.choose("barrier", "auto", 0).run)
