"""accelerate on aiocoll: a small network learns to read digits.

torchrun --nproc-per-node 2 examples/recipes/with_accelerate.py [BACKEND]

On CPUs accelerate starts only Gloo or MPI, but it uses a process group that is already there.
"""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import aiocoll.torch  # noqa: F401  (registers the backend)


def main(backend="aiocoll"):
    dist.init_process_group(backend)
    accelerator = Accelerator(cpu=True)

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    batches = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), batches
    )

    for epoch in range(4):
        losses = []
        for inputs, targets in batches:
            each = nn.functional.cross_entropy(model(inputs), targets, reduction="none")
            optimizer.zero_grad()
            accelerator.backward(each.mean())
            optimizer.step()
            losses.append(accelerator.gather_for_metrics(each.detach()))
        accelerator.print(f"epoch {epoch}: loss {torch.cat(losses).mean():.5f}, on {dist.get_backend()}")
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
