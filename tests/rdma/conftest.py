from support.rdma import ON_VERBS

collect_ignore = [] if ON_VERBS else ["verbs"]
