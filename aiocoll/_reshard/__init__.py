class Shard: ...


class ReshardPlan: ...


class ReshardReport: ...


def plan_reshard(planner, ctx, have, want, previous):
    raise NotImplementedError
