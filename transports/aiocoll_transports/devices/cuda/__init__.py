"""NVIDIA GPUs, through CuPy, which is imported only when one is used."""
