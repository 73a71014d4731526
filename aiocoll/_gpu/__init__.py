"""Buffers on GPUs: what a `Group` does with a span that the host cannot touch."""
