"""What becomes of calls that stall or fail, and of members that go."""
