"""Where buffers live, and the arithmetic on them."""
