import importlib.metadata
import importlib.util


def _has_backends():
    """Asked without importing torch, which takes seconds."""
    release = importlib.metadata.version("torch") if importlib.util.find_spec("torch") else "0.0"
    return tuple(map(int, release.split(".")[:2])) >= (2, 14)


# make test-torch runs these.
collect_ignore = [] if _has_backends() else ["test_backend.py", "test_reconfigure.py"]
