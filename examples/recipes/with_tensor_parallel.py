"""torch's tensor parallelism on aiocoll: each rank holds a part of both layers of a network for digits.

torchrun --nproc-per-node 2 examples/recipes/with_tensor_parallel.py [BACKEND]
"""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import aiocoll.torch  # noqa: F401  (registers the backend)


def main(backend="aiocoll"):
    dist.init_process_group(backend)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 240), nn.ReLU(), nn.Linear(240, 10))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    for step in range(31):
        loss = nn.functional.cross_entropy(model(images.float() / 16), labels)  # the same batch on all ranks
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}: loss {loss.item():.5f}, on {dist.get_backend(mesh.get_group())}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
