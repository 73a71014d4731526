"""torch's collectives as calls of a context. Each function fills in a request, and returns the outputs.

Tensors reach the context as they are, or as flat views. Where torch has a list of tensors and the context
wants one buffer, each tensor gets a call of its own, which costs less than joining them.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from aiocoll._collectives.arguments import check_rank
from aiocoll._collectives.replicas import Replicas
from aiocoll._integrations.torch.request import Request, plain

Tensor: TypeAlias = Any
Tensors: TypeAlias = list[Any]

# Below this a list of outputs is filled from one buffer, since the calls would cost more than the copy.
_SMALL_PIECE = 64 * 1024


def barrier(request: Request) -> Tensors:
    request.add(request.ctx.barrier)
    return []


def broadcast(request: Request, tensors: Tensors) -> Tensors:
    tensors = _listed(tensors)
    written = request.root != request.ctx.rank or len(tensors) > 1
    rows = [request.target(tensor) if written else request.source(tensor) for tensor in tensors]
    rows.insert(0, rows.pop(request.root_tensor))
    request.add(request.ctx.broadcast, _buffer(rows), request.root)
    return tensors


def allreduce(request: Request, tensors: Tensors) -> Tensors:
    tensors = _listed(tensors)
    if tensors[0].is_sparse:
        return _allreduce_sparse(request, _only(tensors))
    request.choose_op(tensors, replicas=len(tensors))
    rows = [_in_place(request, tensor) for tensor in tensors]
    request.add(request.ctx.allreduce, _buffer(rows), request.op)
    return tensors


def allreduce_coalesced(request: Request, tensors: Tensors) -> Tensors:
    request.choose_op(tensors)
    request.add(request.ctx.allreduce_many, [_in_place(request, tensor) for tensor in tensors], request.op)
    return tensors


def _allreduce_sparse(request: Request, tensor: Tensor) -> Tensors:
    if request.op != "sum" or request.factor is not None:
        raise ValueError("sparse tensors can only be summed; use ReduceOp.SUM, or pass tensor.to_dense()")

    def add_up(results: list[Any]) -> None:
        _, indices, values, _ = results
        total = torch.sparse_coo_tensor(indices.data.t(), values.data, tensor.shape, check_invariants=True)
        tensor.copy_(total.coalesce())

    request.then(tensor, add_up)  # first, as it refuses a capturing stream, which `coalesce` would spoil
    own = tensor.detach().coalesce()
    request.add(request.ctx.allreduce, torch.empty(0, *own.shape))  # no data, but the shapes are compared
    request.add(request.ctx.allgatherv, own.indices().t())
    request.add(request.ctx.allgatherv, own.values())
    return [tensor]


def send(request: Request, tensors: Tensors, dst: int, tag: int) -> Tensors:
    request.add(request.ctx.send, request.source(_only(tensors)), dst, tag=tag)
    return _listed(tensors)


def recv(request: Request, tensors: Tensors, src: int | None, tag: int) -> Tensors:
    request.add(request.ctx.recv, request.target(_only(tensors)), src, tag=tag)
    return _listed(tensors)


def reduce(request: Request, tensors: Tensors) -> Tensors:
    request.choose_op([tensor := _only(tensors)])
    row = _in_place(request, tensor) if request.root == request.ctx.rank else request.operand(tensor)
    request.add(request.ctx.reduce, row, request.root, request.op)
    return [tensor]


def allgather(request: Request, outputs: list[Tensors], inputs: Tensors) -> Tensors:
    pieces = _only_list(outputs)
    _allgather_apart(request, pieces, _only(inputs))
    return pieces


def allgather_coalesced(request: Request, outputs: list[Tensors], inputs: Tensors) -> Tensors:
    """`outputs[rank][index]` gets that rank's `inputs[index]`."""
    _check_one_each(request, outputs, "output_tensor_lists")
    for pieces in outputs:
        _check_paired(pieces, inputs)
    for index, tensor in enumerate(inputs):
        rows = _targets(request, [pieces[index] for pieces in outputs])
        request.add(request.ctx.allgather, request.source(tensor), out=rows)
    return [piece for pieces in outputs for piece in pieces]


def _allgather_apart(request: Request, pieces: Tensors, tensor: Tensor) -> None:
    ctx = request.ctx
    _check_one_each(request, pieces, "tensor_list")
    fused = all(piece.numel() == pieces[0].numel() and piece.nbytes < _SMALL_PIECE for piece in pieces)
    _check_alike(pieces[ctx.rank], tensor, f"tensor_list[{ctx.rank}]")
    rows, own = _targets(request, pieces), request.source(tensor)
    if fused:
        request.add(ctx.allgather, own, out=rows)
        return
    request.fill(rows[ctx.rank], own)
    for rank, row in enumerate(rows):
        request.add(ctx.broadcast, row, rank)


def all_gather_single(request: Request, output: Tensor, tensor: Tensor) -> Tensors:
    return all_gather_single_coalesced(request, [output], [tensor])


def all_gather_single_coalesced(request: Request, outputs: Tensors, inputs: Tensors) -> Tensors:
    _check_paired(outputs, inputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_alike(output, tensor, "the output", request.ctx.size)
        request.add(request.ctx.allgather, request.source(tensor), out=request.target(output))
    return outputs


def gather(request: Request, outputs: list[Tensors], inputs: Tensors) -> Tensors:
    pieces = []
    if request.root == request.ctx.rank:
        _check_one_each(request, pieces := _only_list(outputs), "gather_list")
    rows = _targets(request, pieces)
    request.add(request.ctx.gather, request.source(_only(inputs)), request.root, out=rows or None)
    return pieces


def gather_single(request: Request, output: Tensor, tensor: Tensor) -> Tensors:
    row = None
    if request.root == request.ctx.rank:
        _check_alike(output, tensor, "gather_tensor", request.ctx.size)
        row = request.target(output)
    request.add(request.ctx.gather, request.source(tensor), request.root, out=row)
    return [output]


def scatter(request: Request, outputs: Tensors, inputs: list[Tensors]) -> Tensors:
    root = check_rank(request.root, "src", request.ctx.size)
    outgoing = []
    if root == request.ctx.rank:
        _check_one_each(request, outgoing := _only_list(inputs), "scatter_list")
    output = _only(outputs)
    _exchange(request, dict(enumerate(outgoing)), {root: output}, f"from rank {root}")
    return [output]


def reduce_scatter(request: Request, outputs: Tensors, inputs: list[Tensors]) -> Tensors:
    ctx = request.ctx
    output, pieces = _only(outputs), _only_list(inputs)
    _check_one_each(request, pieces, "input_list")
    _check_alike(output, pieces[ctx.rank], "the output")
    request.choose_op([output])
    row = request.total(output)
    for rank, piece in enumerate(pieces):
        written = [] if rank == ctx.rank else [_extent(row)]
        operand = _apart_from(written, request.operand(piece))
        request.add(ctx.reduce, operand, rank, request.op, out=row)
    return [output]


def reduce_scatter_single(request: Request, output: Tensor, tensor: Tensor) -> Tensors:
    return reduce_scatter_single_coalesced(request, [output], [tensor])


def reduce_scatter_single_coalesced(request: Request, outputs: Tensors, inputs: Tensors) -> Tensors:
    _check_paired(outputs, inputs)
    request.choose_op(outputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_alike(tensor, output, "the input", request.ctx.size)
        operand, row = request.operand(tensor), request.total(output)
        request.add(request.ctx.reduce_scatter, operand, request.op, out=row)
    return outputs


def alltoall(request: Request, outputs: Tensors, inputs: Tensors) -> Tensors:
    _check_one_each(request, outputs, "output_tensor_list")
    _check_one_each(request, inputs, "input_tensor_list")
    _exchange(request, dict(enumerate(inputs)), dict(enumerate(outputs)), "of lists")
    return outputs


def all_to_all_single(
    request: Request,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> Tensors:
    sent = _elements(request, tensor, input_splits, "input")
    expected = _elements(request, output, output_splits, "output")

    def check(results: list[Any]) -> None:
        if results[0].counts != expected:
            raise ValueError(
                f"the output is split into {expected} elements, but the ranks sent {results[0].counts}; "
                "make output_split_sizes agree with their input_split_sizes"
            )

    request.then(None, check)
    request.add(request.ctx.alltoallv, request.source(tensor), sent, out=request.target(output))
    return [output]


def _elements(request: Request, tensor: Tensor, splits: Sequence[int], which: str) -> tuple[int, ...]:
    size, rows = request.ctx.size, len(tensor)
    counts = list(splits) or [rows // size] * size
    if len(counts) != size or sum(counts) != rows or min(counts) < 0:
        raise ValueError(
            f"{which}_split_sizes={list(splits)!r:.200} does not cut the {rows} rows of the {which} into "
            f"{size} pieces; give a count for each rank, adding up to {rows}"
        )
    return tuple(count * math.prod(tensor.shape[1:]) for count in counts)


def _exchange(
    request: Request, outgoing: dict[int, Tensor], incoming: dict[int, Tensor], outline: str
) -> None:
    """Move tensors as messages. The request's barrier beside them spreads failure."""
    ctx, request.timeout = request.ctx, request.timeout or request.ctx._member.settings.timeout
    receives = dict(zip(incoming, _targets(request, list(incoming.values())), strict=True))
    written = [_extent(row) for row in receives.values()]
    sends = {rank: _apart_from(written, request.source(tensor)) for rank, tensor in outgoing.items()}
    if ctx.rank in sends:
        _check_alike(receives[ctx.rank], sends[ctx.rank], "this rank's own output")
        request.fill(receives.pop(ctx.rank), sends.pop(ctx.rank))
    request.outline = outline
    for rank, row in receives.items():
        request.add(ctx.recv, row, rank)
    for rank, row in sends.items():
        request.add(ctx.send, row, rank)


def _buffer(rows: Tensors) -> object:
    return rows[0] if len(rows) == 1 else Replicas(rows)


def _targets(request: Request, tensors: Tensors) -> Tensors:
    """If a tensor is listed twice, as in `[t] * n`, all are filled afterwards and in order, as by Gloo."""
    starts = [tensor.data_ptr() for tensor in map(plain, tensors) if tensor.numel()]
    if len(set(starts)) == len(starts):
        return [request.target(tensor) for tensor in tensors]
    return [request.stand_in(tensor) for tensor in tensors]


def _in_place(request: Request, tensor: Tensor) -> Tensor:
    row = request.total(tensor)
    if request.factor is not None:
        request.fill(row, request.operand(row))
    return row


def _apart_from(written: list[tuple[int, int]], tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it lies among addresses that may be `written` before it has been sent."""
    start, stop = _extent(tensor)
    in_the_way = any(low < stop and start < high for low, high in written)
    return tensor.detach().clone() if in_the_way else tensor


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _listed(tensors: Tensors | Tensor) -> Tensors:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if not tensors:
        raise ValueError("the list of tensors is empty; pass one tensor")
    return tensors


def _only(tensors: Tensors | Tensor) -> Tensor:
    first, *others = _listed(tensors)
    if others:
        raise ValueError(
            f"this call takes one tensor for each rank, not {len(others) + 1}; make a call for each"
        )
    return first


def _only_list(lists: list[Tensors] | Tensors) -> Tensors:
    return lists if not lists or isinstance(lists[0], torch.Tensor) else list(_only(lists))


def _check_one_each(request: Request, pieces: Sequence[object], argument: str) -> None:
    if len(pieces) != request.ctx.size:
        raise ValueError(
            f"{argument} has {len(pieces)} entries for {request.ctx.size} ranks; pass one for each"
        )


def _check_paired(outputs: Tensors, inputs: Tensors) -> None:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs; pass one for each")


def _check_alike(tensor: Tensor, model: Tensor, argument: str, times: int = 1) -> None:
    if tensor.dtype != model.dtype or tensor.numel() != times * model.numel():
        raise (ValueError if tensor.dtype == model.dtype else TypeError)(
            f"{argument} has {tensor.numel()} elements of {tensor.dtype}; "
            f"pass one with {times * model.numel()} of {model.dtype}"
        )
