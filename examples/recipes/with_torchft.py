"""torchft on aiocoll: three replicas learn to read digits, one is killed, and a new one takes its place.

python examples/recipes/with_torchft.py

On a cluster the lighthouse and each replica are programs of their own. Here one script starts them all.
"""

import hashlib
import itertools
import multiprocessing
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from sklearn.datasets import load_digits
from torch import nn
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

from aiocoll.torchft import ProcessGroupAiocoll

HOST, REPLICAS, STEPS_BEFORE, STEPS_AFTER = "127.0.0.1", 3, 10, 10
TIMEOUT = timedelta(seconds=20)


def be_replica(name, lighthouse):
    torch.set_num_threads(1)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(os.getpid())
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    steps_after = torch.zeros(())  # in which the replacement took part

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        steps_after.copy_(state["steps_after"])

    group = ProcessGroupAiocoll(TIMEOUT)
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load,
        lambda: {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "steps_after": steps_after,
        },
        min_replica_size=2,
        use_async_quorum=False,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=lighthouse.get(),
        replica_id=name,
        hostname=HOST,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    stepper = torchft.Optimizer(manager, optimizer)
    for attempt in itertools.count():
        stepper.zero_grad()
        step, batch = manager.current_step(), torch.randint(len(labels), (32,))
        nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch]).backward()
        if name == "victim" and attempt >= STEPS_BEFORE and manager.num_participants() == REPLICAS:
            os.kill(os.getpid(), signal.SIGKILL)
        replacements = torch.tensor(float(name == "replacement"))
        for work in [
            manager.allreduce(each) for each in (replacements, *(p.grad for p in model.parameters()))
        ]:
            work.wait()
        stepper.step()  # only if all went well
        steps_after += manager.current_step() > step and replacements > 0
        if steps_after == STEPS_AFTER:
            break

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
    print(
        f"{name}: {manager.current_step()} steps, weights {hashlib.sha256(weights).hexdigest()[:12]}\n",
        end="",
        flush=True,
    )
    manager.shutdown()
    group.shutdown()


def main():
    os.environ.setdefault("RUST_LOG", "warn")
    fork = multiprocessing.get_context("fork")  # all before the lighthouse starts its threads
    names = "first", "second", "victim", "replacement"
    addresses = {name: fork.SimpleQueue() for name in names}
    replicas = {
        name: fork.Process(target=be_replica, args=(name, addresses[name]), daemon=True) for name in names
    }
    for replica in replicas.values():
        replica.start()
    lighthouse = LighthouseServer(f"{HOST}:0", 2, join_timeout_ms=1000, heartbeat_timeout_ms=1000)
    address = f"http://{HOST}:{lighthouse.address().rpartition(':')[2]}"
    for name in names[:REPLICAS]:
        addresses[name].put(address)
    replicas.pop("victim").join()
    print("the victim was killed", flush=True)
    addresses["replacement"].put(address)
    for replica in replicas.values():
        replica.join()
    lighthouse.shutdown()
    raise SystemExit(any(replica.exitcode for replica in replicas.values()))


if __name__ == "__main__":
    main()
