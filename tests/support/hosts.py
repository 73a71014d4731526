"""Test hosts: network namespaces of our own on a private bridge, which lives in one more."""

import contextlib
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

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


def _skip(reason):
    import pytest  # Not before it is needed: the benchmarks make hosts too.

    pytest.skip(reason)


class Cluster:
    """On its interface eth`n`, host `h` has the addresses 10.77.`n`.(h + 1) and fd77:`n`::(h + 1).

    Each interface has a bridge of its own, and sends at most `rate`, as `tc` writes it. No route leads out.
    """

    def __init__(self, hosts, interfaces=1, rate=None):
        self._prefix = f"aiocoll-{secrets.token_hex(4)}"
        self.hosts, self._networks, self._rate = range(hosts), range(interfaces), rate
        self.switch = self.namespace("switch")
        self._names = {}
        self._undo = contextlib.ExitStack()

    def namespace(self, host):
        return f"{self._prefix}-{host}"

    def address(self, host, network=0):
        return f"10.77.{network}.{host + 1}"

    def address6(self, host, network=0):
        return f"fd77:{network}::{host + 1:x}".replace(":0::", "::")

    def __enter__(self):
        if not shutil.which("ip") or os.geteuid():
            _skip("network namespaces need root and iproute2")
        with self._undo:
            try:
                self._add_namespace(self.switch)
            except subprocess.CalledProcessError as error:
                _skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
            self.configure("switch", *(f"link add bridge{n} up type bridge" for n in self._networks))
            for host in self.hosts:
                self._add_namespace(self.namespace(host))
                for network in self._networks:
                    self._plug_in(host, network)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _add_namespace(self, name):
        ip("netns", "add", name)
        self._undo.callback(ip, "netns", "delete", name)
        ip("-n", name, "link", "set", "lo", "up")

    def _plug_in(self, host, network):
        device, port = f"eth{network}", f"port{host}-{network}"
        self.configure(
            host,
            f"link add {device} type veth peer {port} netns {self.switch}",
            f"address add {self.address(host, network)}/24 dev {device}",
            f"address add {self.address6(host, network)}/64 dev {device} nodad",
            f"link set {device} up",
        )
        self.configure("switch", f"link set {port} master bridge{network} up")
        if self._rate:
            shape = f"qdisc add dev {device} root tbf rate {self._rate} burst 128kb latency 50ms"
            subprocess.run(["tc", "-n", self.namespace(host), *shape.split()], check=True)

    def configure(self, host, *commands):
        """Run these commands of `ip` on `host`."""
        batch = ["ip", "-n", self.namespace(host), "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)

    def command(self, host):
        """What to put before a command so that it runs on `host`."""
        return ["ip", "netns", "exec", self.namespace(host)]

    def delay(self, host, seconds):
        """Delay all that `host` sends or receives on eth0."""
        near, far, bridge = f"near{host}", f"far{host}", f"delay{host}"
        script = Path(__file__).with_name("delay_line.py")
        command = [*self.command("switch"), sys.executable, "-I", script, str(seconds), near, far]
        process = self._undo.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._undo.callback(process.kill)
        assert process.stdout.readline(), "the delay line could not start"
        self.configure(
            "switch",
            f"link add {bridge} up type bridge",
            f"link set port{host}-0 master {bridge}",
            f"link set {near} master {bridge} txqueuelen 10000 up",
            f"link set {far} master bridge0 txqueuelen 10000 up",
        )

    def cap_flows(self, host, mbits, flow_mbits):
        """As in a cloud: eth0 sends `mbits` a second, but no TCP connection more than `flow_mbits`.

        A rule hashes each flow to one of 4,096 classes, so two flows seldom share a cap.
        """
        classes = range(0x1000, 0x2000)
        bursts = "burst 128kb cburst 128kb quantum 65536"
        limits = f"rate {mbits * 1000 // 32}kbit ceil {flow_mbits}mbit {bursts}"
        commands = [
            "qdisc add dev eth0 root handle 1: htb",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {mbits}mbit {bursts}",
            *(f"class add dev eth0 parent 1:1 classid 1:{number:x} htb {limits}" for number in classes),
        ]
        batch = [*self.command(host), "tc", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)
        choice = ", ".join(f"{number - classes[0]}: 1:{number:x}" for number in classes)
        rule = f"meta priority set jhash tcp sport . tcp dport mod {len(classes)} map {{ {choice} }}"
        self.filter(host, f"table ip cap {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")

    def filter(self, host, rules):
        """Load nftables rules on `host`."""
        if not shutil.which("nft"):
            _skip("filtering packets needs nftables")
        subprocess.run([*self.command(host), "nft", "-f", "-"], input=rules, text=True, check=True)

    def add_docker_bridge(self, host):
        """As on a host with a running container: up, and with the address that it has everywhere."""
        self.configure(
            host,
            "link add docker0 up type bridge",
            "address add 172.17.0.1/16 dev docker0",
            "link add veth0 up master docker0 type veth peer veth1",
            "link set veth1 up",
        )

    def forward(self, host, rules):
        """Make `host` a router with these nftables rules."""
        self.filter(host, rules)
        subprocess.run(
            [*self.command(host), "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True
        )

    def name(self, host, **addresses):
        """Give the processes that start on `host` an /etc/hosts of their own, with these names."""
        file = self._undo.enter_context(tempfile.NamedTemporaryFile("w"))  # noqa: SIM115
        for name, known_as in {"localhost": "127.0.0.1", **addresses}.items():
            file.writelines(f"{address} {name}\n" for address in known_as.split())
        file.flush()
        self._names[host] = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file.name]

    def unplug_command(self, host, network=0):
        """Cuts `host` off without a word: its interface stays up, and its frames go nowhere."""
        return ["ip", "-n", self.switch, "link", "set", f"port{host}-{network}", "nomaster"]

    def start(self, host, fn, *args):
        """Call `fn(*args)`, async or not, in a new process on `host`. Returns a way to wait for it."""
        enter = [*self.command(host), *self._names.get(host, ())]  # with private mounts
        command = [*enter, sys.executable, "-c", _CALL, *sys.path]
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
