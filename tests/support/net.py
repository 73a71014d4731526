"""Stand-ins for links, and a harness that runs a test on both loops and checks that it leaves nothing."""

import asyncio
import contextlib
import gc
import inspect
import ipaddress
import os
import resource
import socket
from unittest import mock

import pytest
import uvloop

from aiocoll._settings import TlsFiles
from aiocoll_transports.net import interfaces, links
from aiocoll_transports.net.sockets import TcpAddress, listen_on, local_address, resolve
from aiocoll_transports.waiting import Backoff


def interface(name, *addresses, **facts):
    return interfaces.Interface(name, tuple(map(ipaddress.ip_interface, addresses)), **facts)


def with_interfaces(*known):
    """Have this process see only these interfaces. The kernel takes any address in 127.0.0.0/8 as its own."""
    return mock.patch.object(interfaces, "list_interfaces", return_value=list(known))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


async def listen_on_loopback():
    sock = listen_on((await resolve(TcpAddress("127.0.0.1", 0)))[0])
    return sock, local_address(sock)


async def until(condition):
    backoff = Backoff()
    while not condition():
        assert backoff.elapsed < 20, "the condition never came true"
        await backoff.pause()


def on_both_loops(test):
    """Runs an async test on each loop. A task or descriptor left over, or a logged exception, fails it."""

    async def checked(*args, **kwargs):
        logged = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
        gc.collect(1)
        before = descriptors()
        await test(*args, **kwargs)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert descriptors() <= before
        assert not logged

    def run(new_loop, *args, **kwargs):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(checked(*args, **kwargs))

    signature = inspect.signature(test)
    first = inspect.Parameter("new_loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    run.__name__ = test.__name__
    loops = [asyncio.SelectorEventLoop, uvloop.new_event_loop]
    return pytest.mark.parametrize("new_loop", loops, ids=["asyncio", "uvloop"])(run)


def make_tls(directory, name="rank.invalid"):
    """The files of a rank whose certificate a new authority has signed."""
    import trustme

    directory.mkdir(exist_ok=True)
    authority = trustme.CA()
    leaf = authority.issue_cert(name)
    files = TlsFiles(*(str(directory / name) for name in ("ca.pem", "cert.pem", "key.pem")))
    authority.cert_pem.write_to_path(files.ca)
    leaf.cert_chain_pems[0].write_to_path(files.cert)
    leaf.private_key_pem.write_to_path(files.key)
    return files


class FakeLink:
    closed = False

    def __init__(self, data, other, *segments):
        self.data, self.other = data, other

    def send_over(self, most):
        pass

    def close(self):
        self.data.close()
        self.other.close()


def use_fake_links(monkeypatch):
    monkeypatch.setattr(links, "ShmLink", FakeLink)
    monkeypatch.setattr(links, "TcpLink", FakeLink)
    monkeypatch.setattr(links, "StripedLink", lambda lanes, *_: lanes[0])
