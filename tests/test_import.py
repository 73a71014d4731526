import subprocess
import sys

ON_USE = [
    "click",
    "cloudpickle",
    "cupy",
    "dask",
    "matplotlib",
    "ml_dtypes",
    "mpi4py",
    "psutil",
    "pytest",
    "pyverbs",
    "ray",
    "redis",
    "rich",
    "torch",
    "uvloop",
    "aiocoll._bootstrap.meet",
    "aiocoll._stores.server",
    "aiocoll_transports.net.connector",
]


def test_importing_aiocoll_leaves_out_what_is_loaded_on_use():
    listing = "import sys, aiocoll; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())
    assert "aiocoll._context" in loaded
    assert not loaded.intersection(ON_USE)
