import os
import signal

import pytest

from support.net import interface, with_interfaces

pytest_plugins = ["support.no_skips"]


@pytest.fixture(autouse=True, scope="session")
def _loopback_only():
    """Under a store that gives no route, ranks would otherwise listen on this machine's real interface."""
    with with_interfaces(interface("lo", "127.0.0.1/8")):
        yield


# One needs a process of its own, and the other a virtualenv: make test-cuda, make test-torch.
collect_ignore = ["cuda", "frameworks"]


def pytest_configure():
    # Each process that a test starts would otherwise spin up threads for BLAS, which none uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Background jobs start with these ignored, which the processes that tests signal would inherit.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in signal.SIGHUP, signal.SIGQUIT:
        signal.signal(signum, signal.SIG_DFL)
