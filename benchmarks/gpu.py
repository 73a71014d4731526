"""Measures the GPU routes and kernels against what bounds them. It needs a GPU, and torch for Gloo.

    python benchmarks/gpu.py [--size 128MiB] [--rounds 3] [--gloo cpu]

Each row is the best of some interleaved rounds, and every result is checked. The two ranks use two GPUs
if there are two. Their link is shared memory, and its rate is that of the same allreduce on host buffers.
The counts of events are the same on any machine.
"""

import argparse
import functools
import importlib.util
import os
import sys
import tempfile
from time import perf_counter

import numpy as np

import aiocoll
from aiocoll._settings.units import parse_size
from aiocoll_transports.devices.cuda import driver, kernels, modules, streams
from aiocoll_transports.devices.cuda.gpu import Gpu

CALLS = 5
SMALL, BUCKET = 8 * 1024, 25 * 1024 * 1024  # as in inference, and DDP's default
MOST_EVENTS = 20
# Each route, and the algorithm that takes it.
WAYS = {
    "link": (None, "auto"),
    "staged": ("staged", "auto"),
    "mapped": ("mapped", "auto"),
    "one shot": ("single_kernel", "cuda_one_shot"),
    "two shot": ("single_kernel", "cuda_two_shot"),
}


def ones(count, factor=1):
    return np.full(count, factor, np.float32)


def device_of(rank):
    return rank % driver.load().cuda.runtime.getDeviceCount()


async def allreduce(ctx, count, route, algorithm):
    """The seconds and the events of one call."""
    cupy = driver.load()
    cupy.cuda.Device(device_of(ctx.rank)).use()
    buf, fresh = (ones(count) if route is None else cupy.asarray(ones(count)) for _ in range(2))
    await ctx.allreduce(buf, algorithm=algorithm)
    await ctx.barrier()
    start, first_event = perf_counter(), next(streams._serials) + 1
    for _ in range(CALLS):
        np.copyto(buf, fresh)
        await ctx.allreduce(buf, algorithm=algorithm)
    seconds, events = perf_counter() - start, next(streams._serials) - first_event
    assert (cupy.asnumpy(buf) == 2).all()
    sent = ctx.stats().gpu_routes.get(1 - ctx.rank, {})
    if count * 4 > SMALL or route == "single_kernel":  # other small messages are always staged
        assert route == max(sent, key=sent.get, default=None), f"the bytes went {sent}, not {route}"
    return seconds / CALLS, events / CALLS


async def each_way(ctx, counts, ways):
    results = {}
    for way in ways:
        for count in counts:
            async with await ctx.split(0) as own:  # for its own statistics
                results[way, count] = await allreduce(own, count, *WAYS[way])
    return results


def ours(counts):
    """By way and count, the seconds and events of the slower rank."""
    results = {}
    for ipc in False, True:
        ways = [way for way, (route, _) in WAYS.items() if ipc == (route not in (None, "staged"))]
        ranks = aiocoll.spawn(each_way, 2, counts, ways, cuda_ipc=ipc, cuda_across_bridges=True)
        results |= {key: max(rank[key] for rank in ranks) for key in ranks[0]}
    return results


async def gloo_rank(ctx, count, kind, path):
    import torch
    import torch.distributed as dist

    library = getattr(torch, kind)
    if not library.is_available():
        return None
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    device = torch.device(kind, ctx.rank % library.device_count())
    library.set_device(device)
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=ctx.rank, world_size=2)
    buf, fresh = (torch.ones(count, device=device) for _ in range(2))
    for call in range(CALLS + 1):
        if call == 1:
            dist.barrier()
            start = perf_counter()
        buf.copy_(fresh)
        dist.all_reduce(buf)
        library.synchronize(device)
    seconds = (perf_counter() - start) / CALLS
    assert (buf == 2).all()
    dist.destroy_process_group()
    return seconds


def gloo(count, kind):
    if not importlib.util.find_spec("torch"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        return aiocoll.spawn(gloo_rank, 2, count, kind, f"{folder}/store")[0]


def on_stream(gpu, enqueue, *args):
    """Seconds for one of some calls that are queued back to back."""
    stream = gpu.streams[0]
    with driver.using(gpu.index):
        enqueue(stream, *args)
        stream.record().block()
        start = perf_counter()
        for _ in range(CALLS):
            enqueue(stream, *args)
        stream.record().block()
        return (perf_counter() - start) / CALLS


def local_measures(count):
    gpu, data = Gpu(0, 1, 3 * (4 * count + 256)), ones(count)
    gpu.start().result()
    a, b, out = (gpu.workspace.take(data) for _ in range(3))
    pinned = gpu.allocate_pinned(data.nbytes + 256).take(data)

    def kernel(dtype):
        pinned.view(dtype)[:] = 1
        on_stream(gpu, gpu.copy, a, pinned)
        on_stream(gpu, gpu.copy, b, pinned)
        operands = out.view(dtype), None, a.view(dtype), b.view(dtype)
        functions = modules.functions(gpu.index, kernels.Module("reductions", dtype)).result()
        seconds = on_stream(gpu, gpu.reduce, functions, "sum", *operands)
        on_stream(gpu, gpu.copy, pinned, out)
        assert (pinned.view(dtype) == 2).all()
        return seconds

    return {
        "copy out": lambda: on_stream(gpu, gpu.copy, pinned, a),
        "copy in": lambda: on_stream(gpu, gpu.copy, a, pinned),
        "device copy": lambda: on_stream(gpu, gpu.copy, a, b),
        **{name: functools.partial(kernel, np.dtype(name)) for name in ("float32", "float16", "bfloat16")},
    }


def main():
    import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=lambda text: parse_size(text, "--size"), default="128MiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gloo", choices=["cuda", "cpu"], default="cuda", help="where Gloo's tensors lie")
    options = parser.parse_args()
    count = options.size // 4
    try:
        measures = local_measures(count)
    except aiocoll.DeviceError as error:
        raise SystemExit(str(error)) from None
    measures["gloo"] = functools.partial(gloo, count, options.gloo)
    small, bucket = SMALL // 4, BUCKET // 4
    rounds = []
    for _ in range(options.rounds):
        calls = ours(sorted({small, bucket, count}))
        rounds.append({name: measure() for name, measure in measures.items()})
        rounds[-1] |= {(way, length): seconds for (way, length), (seconds, _) in calls.items()}
        # In case a later round is cut short.
        print({name: seconds and round(seconds, 6) for name, seconds in rounds[-1].items()}, file=sys.stderr)
    best = {name: min(filter(None, (times[name] for times in rounds)), default=None) for name in rounds[0]}
    best |= {way: best[way, count] for way in WAYS}

    for name in [*measures, *WAYS]:
        rate = f"{4 * count / best[name] / 1e9:8.2f} GB/s" if best[name] else "needs torch with CUDA"
        small_call = f"{best[name, small] * 1e6:8.0f} µs for 8 KiB" if name in WAYS else ""
        print(f"{name:12}", rate, small_call)
    for way in list(WAYS)[1:]:
        _, events = calls[way, bucket]
        verdict = "met" if events <= MOST_EVENTS else "missed"
        print(f"{f'events for 25 MiB, {way}':42}{events:6.2f}  goal at most {MOST_EVENTS}: {verdict}")
    bound = max(best["copy out"], best["copy in"], best["link"])
    ratios = [("staged / slower of pinned copy and link", bound / best["staged"], 0.8)]
    if best["gloo"]:
        ratios.append((f"mapped / Gloo on {options.gloo}", best["gloo"] / best["mapped"], 5))
    ratios.append(("two shot / mapped", best["mapped"] / best["two shot"], 1))
    ratios.append(("one shot / staged, 8 KiB", best["staged", small] / best["one shot", small], 1))
    for name in "float32", "float16", "bfloat16":  # a sum moves three bytes for a copy's two
        ratios.append((f"{name} sum / device copy", 1.5 * best["device copy"] / best[name], 0.8))
    for name, ratio, goal in ratios:
        print(f"{name:42}{ratio:6.2f}  goal {goal}: {'met' if ratio >= goal else 'missed'}")


if __name__ == "__main__":
    main()
