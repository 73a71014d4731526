"""`plan_reshard`: moves boxes of named arrays from the ranks that have them to the ranks that want them.

Planning (`planning`, `directory`) is a collective, and leaves each rank with its own `routes`. A run is made
of messages, so that a receiver can fail alone: `protocol` has the theory, and `leader`, `sender` and
`receiver` are its three roles.
"""

from aiocoll._reshard.plan import ReshardPlan, ReshardReport
from aiocoll._reshard.planning import plan_reshard
from aiocoll._reshard.shards import Shard

__all__ = ["ReshardPlan", "ReshardReport", "Shard", "plan_reshard"]
