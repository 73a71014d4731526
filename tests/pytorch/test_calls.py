"""Each call of torch.distributed returns what it returns on Gloo, or where Gloo lacks it, what it should."""

import contextlib
import functools
import itertools

import pytest

from support.torch_ranks import Checks

torch = pytest.importorskip("torch")
dist, Op = torch.distributed, torch.distributed.ReduceOp

checks = Checks(2, pytest.param(3, marks=pytest.mark.slow))
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def as_on_gloo(function):
    """`function(group, rank, size, make)` returns the same on both, and on ours with any strides."""

    @functools.wraps(function)
    def compare():
        place = dist.get_rank(), dist.get_world_size()
        expected = function(gloo(), *place, values)
        for make in values, every_other, transposed:
            torch.testing.assert_close(function(dist.group.WORLD, *place, make), expected, rtol=0, atol=0)

    return checks.add(compare)


def values(*shape, seed=0, dtype=torch.float32, rank=None):
    """Small whole numbers, so that every order of reduction gives the same bits."""
    seed = 100 * seed + (dist.get_rank() if rank is None else rank)
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def every_other(*shape, **options):
    return torch.stack([values(*shape, **options)] * 2, dim=-1)[..., 0]


def transposed(*shape, **options):
    return values(*shape, **options).transpose(0, -1).contiguous().transpose(0, -1)


@as_on_gloo
def all_reduce(group, rank, size, make):
    cases = [
        *itertools.product([Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX], FLOATS + INTEGERS, [(3, 4)]),
        *itertools.product([Op.BAND, Op.BOR, Op.BXOR], [*INTEGERS, torch.bool], [(3, 4)]),
        *itertools.product([Op.SUM], [torch.float32, torch.complex64], [(), (0, 2), (700, 500)]),
        (Op.AVG, torch.float32, (5,)),
    ]
    tensors = [make(*shape, dtype=dtype) for _, dtype, shape in cases]
    for (op, _, _), tensor in zip(cases, tensors, strict=True):
        dist.all_reduce(tensor, op, group)
    return tensors


@as_on_gloo
def all_reduce_sparse(group, rank, size, make):
    tensor = (values(6, 3) * (values(6, 1, seed=1) > 2)).to_sparse(1)
    dist.all_reduce(tensor, group=group)
    return tensor.to_dense()


@as_on_gloo
def all_reduce_coalesced(group, rank, size, make):
    tensors = [make(2, 3), make(5, seed=1), make(4, 2, seed=2)]
    dist.all_reduce_coalesced(tensors[:2], Op.MAX, group)
    with dist._coalescing_manager(group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    return tensors


@as_on_gloo
def many_at_once(group, rank, size, make):
    tensors = [make(10 * 4**seed, 2, seed=seed) for seed in range(8)]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
    results = [work.get_future().wait() for work in reversed(works)]
    assert all(work.wait() and work.is_completed() for work in works)
    return tensors, results


@as_on_gloo
def broadcast_and_reduce(group, rank, size, make):
    sent, summed = make(3, 4), make(3, 4, seed=1)
    dist.broadcast(sent, size - 1, group)
    dist.reduce(summed, 1, Op.PRODUCT, group)
    return sent, summed if rank == 1 else None


@as_on_gloo
def shapes_may_differ(group, rank, size, make):
    tensor = make(2, 3) if rank else make(6)
    dist.broadcast(tensor, 0, group)
    dist.all_reduce(tensor, group=group)
    return tensor


@as_on_gloo
def all_gather(group, rank, size, make):
    lists = [[make(rows, 3) for _ in range(size)] for rows in (2, 9000)]
    for pieces in lists:
        dist.all_gather(pieces, make(*pieces[0].shape, seed=1), group)
    joined, in_place = make(2 * size, 3), values(size * 4)
    dist.all_gather_single(joined, make(2, 3, seed=2), group)
    dist.all_gather_single(in_place, in_place.chunk(size)[rank], group)
    return lists, joined, in_place


@as_on_gloo
def all_gather_coalesced(group, rank, size, make):
    inputs = [make(2, 3, seed=1), make(4, seed=2)]
    lists = [[make(2, 3), make(4)] for _ in range(size)]
    dist.all_gather_coalesced(lists, inputs, group)
    joined = [make(2 * size, 3), make(4 * size)]
    with dist._coalescing_manager(group):
        for output, tensor in zip(joined, inputs, strict=True):
            dist.all_gather_single(output, tensor, group)
    return lists, joined


@as_on_gloo
def gather_and_scatter(group, rank, size, make):
    gathered, piece = [make(2, 3) for _ in range(size)] if rank == 1 else None, make(2, 3)
    dist.gather(make(2, 3, seed=1), gathered, 1, group)
    dist.scatter(piece, gathered and gathered[::-1], 1, group)
    return gathered, piece


@as_on_gloo
def reduce_scatter(group, rank, size, make):
    outputs = [make(2, 3) for _ in range(4)]
    inputs = [make(2 * size, 3, seed=seed) for seed in range(4)]
    dist.reduce_scatter(outputs[0], list(inputs[0].chunk(size)), Op.MAX, group)
    dist.reduce_scatter_single(outputs[1], inputs[1], group=group)
    with dist._coalescing_manager(group):
        for index in 2, 3:
            dist.reduce_scatter_single(outputs[index], inputs[index], group=group)
    return outputs, inputs


@as_on_gloo
def all_to_all_single(group, rank, size, make):
    even = make(2 * size, 3)
    dist.all_to_all_single(even, make(2 * size, 3, seed=1), group=group)
    sent, received = [rank + 2 * peer for peer in range(size)], [peer + 2 * rank for peer in range(size)]
    uneven = make(sum(received), 3)
    dist.all_to_all_single(uneven, make(sum(sent), 3, seed=2), received, sent, group)
    return even, uneven


@as_on_gloo
def messages(group, rank, size, make):
    right, left = (rank + 1) % size, (rank - 1) % size
    got, sent = [make(3, 4) for _ in range(4)], [make(3, 4, seed=seed) for seed in range(1, 5)]
    works = [dist.isend(sent[tag], right, group, tag) for tag in (0, 1)]
    works += [dist.irecv(got[tag], left, group, tag) for tag in (1, 0)]
    batch = [dist.P2POp(dist.irecv, got[2], left, group, 2), dist.P2POp(dist.isend, sent[2], right, group, 2)]
    for work in works + dist.batch_isend_irecv(batch):
        work.wait()
    if rank == 1:
        dist.send(sent[3], 0, group, tag=3)
    return got, dist.recv(got[3], group=group, tag=3) if rank == 0 else None


@as_on_gloo
def objects(group, rank, size, make):
    everyone, at_root, told, own, letter = [0] * size, [0] * size, [rank, {"r": rank}], [0], [rank]
    dist.all_gather_object(everyone, [rank] * (rank + 1), group)
    dist.gather_object({"rank": rank}, at_root if rank == 0 else None, 0, group)
    dist.broadcast_object_list(told, 1, group)
    dist.scatter_object_list(own, everyone[::-1], 0, group)
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(letter, 1 - rank, group)
    return everyone, at_root, told, own, letter


@as_on_gloo
def functional_collectives(group, rank, size, make):
    from torch.distributed import _functional_collectives as functional

    results = [
        functional.all_reduce(values(4), "sum", group),
        functional.broadcast(values(4), 1, group),
        functional.all_gather_tensor(values(2, 3), 0, group),
        functional.reduce_scatter_tensor(values(2 * size, 3), "sum", 0, group),
        functional.all_to_all_single(values(size, 3), None, None, group),
    ]
    return [result.wait() for result in results]


@as_on_gloo
def results_of_functional_collectives_as_arguments(group, rank, size, make):
    from torch.distributed import _functional_collectives as functional

    total, *pieces = [functional.all_reduce(values(2, 3, seed=n), "sum", group) for n in range(size + 1)]
    dist.all_reduce(total.t(), group=group)
    dist.reduce_scatter(piece := make(2, 3), pieces, group=group)
    return total.wait(), piece


@as_on_gloo
def methods_of_the_group(group, rank, size, make):
    tensors = [make(2, 2, seed=seed) for seed in range(5)]
    group.allreduce(tensors[0]).wait()
    group.allreduce([tensors[1]], Op.MAX).wait()
    group.broadcast(tensors[2], root=1).wait()
    group.allreduce(tensors[3:]).wait()
    group.barrier().wait()
    return tensors


@as_on_gloo
def one_tensor_listed_for_every_rank(group, rank, size, make):
    tensors = [make(rows, 3) for rows in (2, 9000)]
    for tensor in tensors:
        dist.all_gather([tensor] * size, tensor, group)
    dist.gather(make(2, 3, seed=1), [last := make(2, 3)] * size if rank == 0 else None, 0, group)
    return tensors, last if rank == 0 else None


@checks.add
def expanded_tensors_are_written():
    rank, size = dist.get_rank(), dist.get_world_size()

    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())

        @staticmethod
        def backward(_, gradient):
            assert 0 in gradient.stride()
            dist.all_reduce(gradient)
            return gradient

    for shape in (5,), (4, 3):
        Summed.apply(leaf := torch.ones(shape, requires_grad=True)).sum().mul(rank + 1).backward()
        assert (leaf.grad == sum(range(size + 1))).all()

    dist.all_reduce((row := torch.arange(3.0)).expand(2, 3))
    assert row.tolist() == [0, size, 2 * size]

    # The sum differs along the expanded axis, since the other ranks' tensors are whole.
    tensor = torch.arange(6.0).view(2, 3) if rank else torch.ones(3).expand(2, 3)
    dist.all_reduce(tensor)
    assert tensor.equal(1 + (size - 1) * torch.arange(6.0).view(2, 3))

    tensor = torch.ones(1).expand(3) if rank else torch.arange(3.0)
    with torch.inference_mode():
        dist.broadcast(tensor, 0)
    assert (tensor.tolist(), tensor.is_inference()) == ([0, 1, 2], False)

    tensor = torch.ones(1, dtype=torch.cfloat).expand(3) if rank else torch.arange(3).cfloat()
    with pytest.raises(ValueError, match="expanded axis") if rank else contextlib.nullcontext():
        dist.broadcast(tensor, 0)


@checks.add
def averages_of_integers_are_truncated():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype, make in itertools.product([*INTEGERS, torch.int16], [values, transposed]):

        def own(peer, make=make, dtype=dtype):
            return make(size, 7, dtype=dtype, rank=peer).sub_(3 if dtype.is_signed else 0)

        sums = sum(own(peer).long() for peer in range(size))
        expected = torch.tensor([[int(total / size) for total in row] for row in sums.tolist()]).to(dtype)
        everywhere, coalesced, at_root, pieces = own(rank), own(rank), own(rank), own(rank)[:2]
        dist.all_reduce(everywhere, Op.AVG)
        dist.all_reduce_coalesced([coalesced], Op.AVG)
        dist.reduce(at_root, 1, Op.AVG)
        dist.reduce_scatter_single(pieces[0], own(rank), Op.AVG)
        dist.reduce_scatter(pieces[1], list(own(rank)), Op.AVG)
        torch.testing.assert_close(
            [everywhere, coalesced, at_root, pieces],
            [expected, expected, expected if rank == 1 else own(rank), expected[[rank, rank]]],
        )
    dist.all_reduce(large := torch.tensor(2**60 + rank), Op.AVG)
    assert large.item() == 2**60 + (size - 1) // 2
    with torch.inference_mode():
        replicas = [torch.tensor([4]), torch.tensor([8])]
    dist.group.WORLD.allreduce(replicas, Op.AVG).wait()
    assert [replica.item() for replica in replicas] == [6, 6]


@checks.add
def synchronize_waits():
    if dist.get_rank():
        dist.barrier(gloo())
    work = dist.all_reduce(tensor := torch.ones(2_000_000), async_op=True)
    if dist.get_rank() == 0:
        dist.barrier(gloo())
    work.synchronize()
    assert (tensor == dist.get_world_size()).all()


@checks.add
def gather_into_one_tensor():
    rank, size = dist.get_rank(), dist.get_world_size()
    options, gathered = dist.GatherOptions(), transposed(size * 2, 3)
    options.rootRank = 1
    dist.group.WORLD.gather_single(gathered, values(2, 3), options).wait()
    expected = torch.cat([values(2, 3, rank=peer) for peer in range(size)])
    assert gathered.equal(expected if rank == 1 else values(size * 2, 3))


@checks.add
def uneven_lists():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    pieces = [torch.empty(peer, 2) for peer in ranks]
    dist.all_gather(pieces, values(rank, 2))
    torch.testing.assert_close(pieces, [values(peer, 2, rank=peer) for peer in ranks])

    total = torch.empty(rank, 2)
    dist.reduce_scatter(total, [values(peer, 2) for peer in ranks])
    torch.testing.assert_close(total, sum(values(rank, 2, rank=peer) for peer in ranks))

    pieces = [transposed(rank + 2 * peer, 2) for peer in ranks]
    dist.all_to_all(pieces, [values(peer + 2 * rank, 2, seed=peer) for peer in ranks])
    expected = [values(rank + 2 * peer, 2, seed=rank, rank=peer) for peer in ranks]
    torch.testing.assert_close(pieces, expected)


@checks.add
def outputs_that_are_inputs():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    pieces = [values(400_000, seed=peer) for peer in ranks]
    dist.all_to_all(pieces, pieces)
    torch.testing.assert_close(pieces, [values(400_000, seed=rank, rank=peer) for peer in ranks])
    dist.reduce_scatter(pieces[0], pieces)
    torch.testing.assert_close(pieces[0], sum(values(400_000, seed=peer) for peer in ranks))


@checks.add
def premultiplied_sums():
    size = dist.get_world_size()
    expected = sum(values(size, 3, rank=peer) * (peer + 0.5) for peer in range(size))
    for factor in dist.get_rank() + 0.5, torch.tensor([dist.get_rank() + 0.5]):
        tensor, piece, op = values(size, 3), torch.empty(3), dist._make_nccl_premul_sum(factor)
        dist.reduce_scatter_single(piece, tensor, op)
        dist.all_reduce(tensor, op)
        torch.testing.assert_close((tensor, piece), (expected, expected[dist.get_rank()]))


@checks.add
def parameters_and_inference_tensors():
    expected = sum(values(3, 4, rank=peer) for peer in range(dist.get_world_size()))
    parameter = torch.nn.Parameter(transposed(3, 4))
    dist.all_reduce(parameter)
    with torch.inference_mode():
        dist.all_reduce(inferred := transposed(3, 4))
    torch.testing.assert_close([parameter.data, inferred], [expected, expected])


@checks.add
def storage_is_freed_only_after_the_call_as_fsdp_does():
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # as the manual says of torch 2.11
        return
    size, rank, other = dist.get_world_size(), dist.get_rank(), gloo()
    for call in (
        lambda tensor: dist.all_reduce(tensor, async_op=True),
        lambda tensor: dist.all_gather_single(tensor, tensor[rank].clone(), async_op=True),
    ):
        tensor = torch.ones(size, 100_000)
        work = None if rank else call(tensor)
        if work:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
        dist.barrier(other)
        work = work or call(tensor)
        work.wait()
        tensor.untyped_storage().resize_(0)


outcomes, test_call = checks.as_tests()
