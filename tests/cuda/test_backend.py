"""The torch backend and DDP on CUDA tensors. Two processes make all the checks, as torch is slow to start."""

import copy
import importlib
import traceback
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import aiocoll
import machine
from machine import LONG
from support.groups import PATIENCE, assert_same, total, values
from tensors import as_numpy, as_tensor, to_cuda, torch, use_stand_ins

dist = torch.distributed
CHECKS = {}
pytestmark = pytest.mark.queues


def check(function):
    CHECKS[function.__name__] = function
    return function


def keep_the_stream_busy():
    torch.cuda._sleep(200_000_000)  # cycles: about a tenth of a second


def make_every_call(rank, new):
    """Yields the outputs of each as soon as it has returned. `new(rows)` gives another matrix each time."""
    dist.all_reduce(tensor := new(4))
    yield [tensor]
    dist.broadcast(tensor := new(4), 1)
    yield [tensor]
    dist.reduce(tensor := new(4), 0, dist.ReduceOp.MAX)
    yield [tensor] * (rank == 0)
    dist.all_gather(pieces := [new(4), new(4)], new(4))
    yield pieces
    dist.all_gather(pieces := [new(2), new(3)], new(2 + rank))
    yield pieces
    dist.group.WORLD._allgather_base(tensor := new(8), new(4)).wait()
    yield [tensor]
    dist.group.WORLD._reduce_scatter_base(tensor := new(2), new(4)).wait()
    yield [tensor]
    dist.reduce_scatter(tensor := new(2), [new(2), new(2)])
    yield [tensor]
    dist.all_to_all_single(tensor := new(4), new(4))
    yield [tensor]
    dist.all_to_all(pieces := [new(2), new(2)], [new(2), new(2)])
    yield pieces
    dist.gather(new(2), pieces := [new(2), new(2)] if rank == 0 else [], 0)
    yield pieces
    dist.scatter(tensor := new(2), [new(2), new(2)] if rank == 0 else None, 0)
    yield [tensor]
    (dist.recv if rank else dist.send)(tensor := new(4), 1 - rank)
    yield [tensor]


def check_every_call_against_the_host(rank, arrange):
    def matrices(place):
        random = torch.Generator().manual_seed(rank)
        return lambda rows: place(arrange(torch.randint(100, (rows, 3), generator=random).float()))

    expected = list(make_every_call(rank, matrices(lambda host: host)))
    on_gpu = make_every_call(rank, matrices(lambda host: to_cuda(host, rank)))
    for outputs, hosts in zip(on_gpu, expected, strict=True):
        for output, host in zip(outputs, hosts, strict=True):
            assert_same(as_numpy(output), host.numpy())


@check
def every_call_is_complete_when_it_returns(rank):
    check_every_call_against_the_host(rank, lambda matrix: matrix)


@check
def so_is_every_call_that_is_copied_back(rank):
    check_every_call_against_the_host(rank, lambda matrix: matrix.t().contiguous().t())


@check
def long_tensors(rank):
    count = 2 * LONG
    mine, first = (as_tensor(values(rank, count), rank) for _ in range(2))
    dist.broadcast(first, 0)
    assert_same(as_numpy(first), values(0, count))
    dist.all_reduce(mine)
    assert_same(as_numpy(mine), total(2, count))
    dist.recv(mine, 0) if rank else dist.send(first, 1)
    assert_same(as_numpy(mine), values(0, count) if rank else total(2, count))


@check
def averages_of_integers(rank):
    for dtype in np.int32, np.uint64:
        dist.all_reduce(tensor := as_tensor(np.array([4, 7], dtype) + rank, rank), dist.ReduceOp.AVG)
        assert_same(as_numpy(tensor), np.array([4, 7], dtype))


@check
def a_call_follows_the_callers_stream_and_any_stream_may_read(rank):
    tensor = as_tensor(values(rank, (4, 6)).T, rank)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_stream_busy()
        work = dist.all_reduce(tensor.mul_(2), async_op=True)
    work.wait(timedelta(days=200_000))  # longer than a lock can be waited for
    assert_same(tensor.cpu().numpy(), 2 * total(2, (4, 6)).T)


@check
def a_ranks_own_piece_has_arrived_too(rank):
    own, output = as_tensor(values(rank, 9), rank), as_tensor(np.zeros(9), rank)
    nothing = torch.empty(0, dtype=own.dtype)  # on the host, so that no message waits for the stream
    keep_the_stream_busy()
    dist.all_to_all(*([nothing, piece] if rank else [piece, nothing] for piece in (output, own)))
    assert_same(as_numpy(output), values(rank, 9))


@check
def an_expanded_tensor_gets_memory_that_is_not_reused_early(rank):
    tensor = as_tensor(np.zeros(1), rank).expand(9) if rank else as_tensor(values(0, 9))
    dist.broadcast(tensor, 0)
    keep_the_stream_busy()
    kept = tensor.clone()
    del tensor
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.broadcast(as_tensor(np.zeros(1), rank).expand(9) if rank else as_tensor(values(1, 9)), 0)
    assert_same(kept.cpu().numpy(), values(0, 9))


@check
def sparse_tensors(rank):
    dense = torch.eye(4).roll(rank, 0)
    tensor = dense.to_sparse() if machine.knobs else to_cuda(dense, rank).to_sparse()  # no stand-in is sparse
    [result] = dist.all_reduce(tensor, async_op=True).get_future().wait()
    assert result.is_coalesced()  # or torch could not find its memory for a future with devices
    assert torch.equal(tensor.to_dense().cpu(), torch.eye(4) + torch.eye(4).roll(1, 0))


def check_that_waiting_follows_a_callback(rank, start):
    def double(ended):
        devices.append(torch.cuda.current_device())
        keep_the_stream_busy()
        return ended.value()[0].mul_(2)

    devices, tensor = [], as_tensor(values(rank, 9), rank)
    keep_the_stream_busy()  # so that the callback is left to another thread
    future = start(tensor).get_future().then(double)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(future.wait().cpu().numpy(), 2 * total(2, 9))
    assert devices == [tensor.device.index]


@check
def a_future_carries_its_device(rank):
    check_that_waiting_follows_a_callback(rank, lambda tensor: dist.all_reduce(tensor, async_op=True))


@check
def so_does_that_of_coalesced_calls(rank):
    def start(tensor):
        dist.group.WORLD._start_coalescing(tensor.device)
        dist.group.WORLD.allreduce([tensor])
        return dist.group.WORLD._end_coalescing(tensor.device)

    check_that_waiting_follows_a_callback(rank, start)


@check
def a_call_that_fails_or_is_given_up_copies_nothing_back(rank):
    tensor = as_tensor(np.ones((3 + rank, 2)).T, rank)
    with pytest.raises(dist.DistBackendError, match="MismatchError"):
        dist.all_reduce(tensor)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.irecv(tensor, 1 - rank).wait(timedelta(milliseconds=20))
    with pytest.raises(ValueError, match="make output_split_sizes agree"):
        dist.all_to_all_single(tensor, as_tensor(np.zeros(2), rank))
    assert_same(as_numpy(tensor), np.ones((2, 3 + rank)))


@check
def a_capturing_stream_is_refused_and_the_capture_survives(rank):
    for layout in values(rank, (4, 6)), values(rank, (4, 6)).T:
        tensor = as_tensor(layout, rank)
        refused = pytest.raises(dist.DistBackendError, match="being captured into a CUDA graph")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
            dist.all_reduce(tensor)
        dist.all_reduce(tensor)
    assert_same(as_numpy(tensor), total(2, (4, 6)).T)


@check
def copying_back_spoils_no_capture(rank):
    tensor = as_tensor(np.zeros(1), rank).expand(9) if rank else as_tensor(np.ones(9))
    keep_the_stream_busy()
    work = dist.broadcast(tensor, 0, async_op=True)  # which has to read what it wrote
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work.wait()
    assert_same(as_numpy(tensor), np.ones(9))


def through_the_gpu(hook, rank):
    """DDP's reducer is C++ and takes no stand-in. So the model stays on the host, and its buckets move."""

    def moving(group, bucket):
        moved = to_cuda(bucket.buffer(), rank)
        return hook(group, SimpleNamespace(buffer=lambda: moved)).then(lambda ended: ended.value().cpu())

    return moving


@check
def ddp_trains_as_one_process_does_on_the_whole_batch(rank):
    hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
    device = torch.device("cpu" if machine.knobs else f"cuda:{rank % machine.DEVICES}")
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256), torch.nn.Linear(256, 1)
    start, batches = torch.nn.Sequential(*layers).to(device), torch.randn(3, 2, 16, 64).to(device)

    def train(model, batches):
        for batch in batches:
            model(batch).square().mean().backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights -= 0.1 * weights.grad
            model.zero_grad()
        return list(model.parameters())

    expected = train(copy.deepcopy(start), batches)
    for hook, tolerance in (None, 1e-5), (hooks.allreduce_hook, 1e-5), (hooks.fp16_compress_hook, 2e-4):
        ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(start), bucket_cap_mb=0.1)
        if hook:
            ddp.register_comm_hook(None, through_the_gpu(hook, rank) if machine.knobs else hook)
        torch.testing.assert_close(train(ddp, batches[:, rank]), expected, rtol=0, atol=tolerance)


async def make_checks(ctx, folder):
    """Each has a group of its own, so that a failure spoils no other."""
    importlib.import_module("aiocoll.torch")
    if machine.knobs:  # a backend of torch 2.14 is called through C++, which no stand-in deceives
        importlib.import_module("aiocoll._integrations.torch.creation").BACKENDS_MAY_BE_PYTHON = False
    use_stand_ins(pytest.MonkeyPatch())
    torch.cuda.set_device(ctx.rank % machine.DEVICES)
    failures, options = {}, {"rank": ctx.rank, "world_size": 2, "timeout": timedelta(seconds=PATIENCE)}
    for name, function in CHECKS.items():
        dist.init_process_group("aiocoll", init_method=f"file://{folder}/{name}", **options)
        try:
            function(ctx.rank)
            dist.barrier()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = f"On rank {ctx.rank}: {traceback.format_exc()}"
        dist.destroy_process_group()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return aiocoll.spawn(make_checks, 2, tmp_path_factory.mktemp("stores"))


@pytest.mark.parametrize("name", CHECKS)
def test_backend(failures, name):
    if text := "".join(of_rank[name] for of_rank in failures):
        pytest.fail(text, pytrace=False)
