"""The link over shared memory, between processes of one host."""
