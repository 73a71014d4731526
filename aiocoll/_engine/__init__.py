"""What runs for each call: operations, groups, plans and schedules."""
