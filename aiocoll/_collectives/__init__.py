"""Each kind of call, from its arguments to a plan."""
