"""The private parts of `aiocoll.torch`, `aiocoll.ray` and `aiocoll.dask`."""
