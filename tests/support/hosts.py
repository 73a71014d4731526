"""Test hosts: network namespaces of our own on a private bridge, which lives in one more."""

import contextlib
import os
import pickle
import secrets
import shutil
import subprocess
import sys

import pytest

from aiocoll._launch import pickling

_CALL = """\
import asyncio, inspect, os, pickle, sys
sys.path[:] = sys.argv[1:]
report = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
fn, args = pickle.load(sys.stdin.buffer)
result = fn(*args)
with report:
    pickle.dump(asyncio.run(result) if inspect.iscoroutine(result) else result, report)
"""


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True, capture_output=True)


class Cluster:
    """Host `h` has the address 10.77.0.(h + 1) on its interface eth0."""

    def __init__(self, hosts):
        self._prefix = f"aiocoll-{secrets.token_hex(4)}"
        self.hosts = range(hosts)
        self.switch = self.namespace("switch")
        self._undo = contextlib.ExitStack()

    def namespace(self, host):
        return f"{self._prefix}-{host}"

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def __enter__(self):
        if not shutil.which("ip") or os.geteuid():
            pytest.skip("network namespaces need root and iproute2")
        with self._undo:
            try:
                self._add_namespace(self.switch)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
            ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")
            for host in self.hosts:
                name, port = self.namespace(host), f"port{host}"
                self._add_namespace(name)
                ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", port, "netns", self.switch)
                ip("-n", name, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
                ip("-n", name, "link", "set", "eth0", "up")
                ip("-n", self.switch, "link", "set", port, "master", "bridge0", "up")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _add_namespace(self, name):
        ip("netns", "add", name)
        self._undo.callback(ip, "netns", "delete", name)
        ip("-n", name, "link", "set", "lo", "up")

    def unplug_command(self, host):
        """Cuts `host` off without a word: its interface stays up, and its frames go nowhere."""
        return ["ip", "-n", self.switch, "link", "set", f"port{host}", "nomaster"]

    def start(self, host, fn, *args):
        """Call `fn(*args)`, async or not, in a new process on `host`. Returns a way to wait for it."""
        command = ["ip", "netns", "exec", self.namespace(host), sys.executable, "-c", _CALL, *sys.path]
        process = self._undo.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self._undo.callback(process.kill)
        with process.stdin:
            process.stdin.write(pickling.dumps((fn, args)))

        def result():
            report = process.stdout.read()
            assert process.wait() == 0, f"the process on host {host} failed"
            return pickle.loads(report)

        return result
