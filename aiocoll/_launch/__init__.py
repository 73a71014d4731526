"""Starts ranks as processes on this host: what `spawn` and `aiocoll run` have in common."""
