"""DistributedDataParallel on aiocoll. Only the import and the backend's name differ from Gloo.

torchrun --nproc-per-node 2 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import aiocoll.torch  # noqa: F401  (registers the backend)


def main():
    dist.init_process_group("aiocoll")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # each rank draws its own batches
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(201):
        inputs = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(inputs), inputs.abs().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:3}: loss {mean:.3f}")

    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.all_gather(everyone := [torch.empty_like(own) for _ in range(size)], own)
    if rank == 0:
        agree = all(torch.equal(own, theirs) for theirs in everyone)
        print(f"all {size} ranks have the same weights" if agree else "the ranks have drifted apart")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
