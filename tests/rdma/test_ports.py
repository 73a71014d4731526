"""Finding ports in a made-up sysfs, and the errors of a machine that cannot use RDMA."""

import asyncio
import itertools
import logging
import sys

import pytest

import aiocoll
from aiocoll._settings import resolve
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.fabric import RdmaFabric, RdmaOptions
from aiocoll_transports.net.processors import Processors
from aiocoll_transports.rdma import native, nearness, ports, verbs
from support.net import make_tls

LINK_LOCAL, MAPPED = "fe80:0000:0000:0000:0002:c903:0001:0002", "0000:0000:0000:0000:0000:ffff:0a00:0001"
UNUSED = "fe80:0000:0000:0000:0000:0000:0000:0000"
V1, V2 = "IB/RoCE v1", "RoCE v2"
ROCE = [(LINK_LOCAL, V1), (LINK_LOCAL, V2), (MAPPED, V1), (MAPPED, V2)]


@pytest.fixture
def add_port(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    monkeypatch.setattr(ports, "NODES", tmp_path)

    def add(
        name, layer="Ethernet", state="4: ACTIVE", rate=100, gids=ROCE, node_type="1: CA", passed_in=True
    ):
        device, number = name.split(":")
        entry = tmp_path / "class/infiniband_verbs" / f"uverbs{device.rpartition('_')[2]}"
        entry.mkdir(parents=True, exist_ok=True)
        (entry / "ibdev").write_text(device + "\n")
        if passed_in:
            (tmp_path / entry.name).touch()
        files = {"link_layer": layer, "state": state, "rate": f"{rate} Gb/sec (4X EDR)", "lid": "0x1a"}
        files["../../node_type"] = node_type
        for index, (gid, kind) in enumerate(gids):
            files |= {f"gids/{index}": gid, f"gid_attrs/types/{index}": kind}
        for file, text in files.items():
            path = tmp_path / "class/infiniband" / device / "ports" / number / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")

    return add


@pytest.fixture
def plug(tmp_path):
    """Puts a PCI device at a path. Of two sockets with 32 processors each, the second has pci0000:80."""

    def plug(link, path):
        device, socket = tmp_path / "devices" / path, int("pci0000:80" in path)
        device.mkdir(parents=True, exist_ok=True)
        (device / "numa_node").write_text(f"{socket}\n")
        (device / "local_cpus").write_text("ffffffff,00000000\n" if socket else "00000000,ffffffff\n")
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(device)

    return plug


@pytest.fixture
def _no_pyverbs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs.addr", None)
    verbs.library.cache_clear()


async def connect(**options):
    async with aiocoll.local_group(2, transport="rdma", **options):
        pass


def test_roce_takes_the_routable_gid_of_its_ipv4_address(add_port):
    add_port("mlx5_0:1")
    assert ports.choose_ports()[0].gid.number == 3
    assert str(ports.choose_ports()[0].gid) == MAPPED
    assert ports.choose_ports(gid_index=0)[0].gid.number == 0


def test_infiniband_has_a_lid(add_port):
    add_port("mlx5_0:1", "InfiniBand", gids=[(LINK_LOCAL, V1), (UNUSED, V1)])
    (port,) = ports.choose_ports()
    assert (port.lid, port.gid.number) == (26, 0)


def test_the_fastest_active_port_is_taken_unless_others_are_named(add_port):
    add_port("mlx5_0:1", rate=25)
    add_port("mlx5_1:1", state="1: DOWN", rate=400)
    add_port("mlx5_1:2", rate=200)
    assert list(map(str, ports.choose_ports())) == ["mlx5_1:2"]
    assert list(map(str, ports.choose_ports(["mlx5_0:1", "mlx5_1", "mlx5_0"]))) == ["mlx5_0:1", "mlx5_1:2"]


def test_a_container_takes_the_device_that_it_was_given(add_port):
    add_port("mlx5_0:1", rate=400, passed_in=False)
    add_port("mlx5_1:1")
    assert list(map(str, ports.choose_ports())) == ["mlx5_1:1"]


@pytest.mark.parametrize(
    ("port", "options", "fix"),
    [
        (None, {}, "no RDMA device; load the adapter's driver"),
        ({"state": "1: DOWN"}, {}, "mlx5_0:1 is down; check its cable"),
        ({"layer": "InfiniBand", "state": "2: INIT"}, {}, "start one, such as opensm"),
        ({"gids": ROCE[:1]}, {}, "give its interface an IP address"),
        ({"passed_in": False}, {}, "give it access to .*uverbs0, in a container by --device"),
        ({"layer": "Unknown"}, {}, "neither InfiniBand nor RoCE; use transport='tcp'"),
        ({"node_type": "4: RNIC", "gids": ROCE[:1]}, {}, "neither InfiniBand nor RoCE"),
        ({}, {"rdma_device": "^mlx5"}, "excludes every port; choose from mlx5_0:1"),
        ({}, {"rdma_device": "=mlx5"}, "'=mlx5' names no port here"),
        ({}, {"rdma_gid_index": 7}, "no GID at rdma_gid_index=7"),
        ({}, {"rdma_device": "mlx5_0:2"}, "'mlx5_0:2' names no port here; choose from mlx5_0:1"),
        ({}, {}, "pyverbs cannot be imported .* install the system's python3-pyverbs"),
    ],
)
@pytest.mark.usefixtures("_no_pyverbs")
async def test_what_is_missing_is_named_with_its_fix(add_port, port, options, fix):
    if port is not None:
        add_port("mlx5_0:1", **port)
    with pytest.raises(aiocoll.TransportError, match=fix):
        await connect(**options)


async def test_rdma_does_not_pretend_to_encrypt(tmp_path):
    with pytest.raises(aiocoll.TransportError, match="tls= does not encrypt RDMA"):
        await connect(tls=make_tls(tmp_path))


@pytest.mark.usefixtures("add_port")
async def test_auto_says_once_why_it_takes_tcp(caplog):
    async def rank(url, number):
        async with aiocoll.connect(url, rank=number, size=3, token="secret", host=f"h{number}") as ctx:
            await ctx.barrier()
            return ctx.transport_to((number + 1) % 3)

    caplog.set_level(logging.INFO, "aiocoll")
    async with aiocoll.serve_store(token="secret") as server:
        assert await asyncio.gather(*(rank(server.url, number) for number in range(3))) == ["tcp"] * 3
    assert [record.levelno for record in caplog.records if ports.NO_DEVICE in record.message] == [20] * 3


def test_the_nearest_adapter_shares_most_bridges_with_the_gpu(add_port, plug):
    plug("bus/pci/devices/0000:3b:00.0", "pci0000:00/root/switch/a/0000:3b:00.0")
    for number, path in enumerate(["pci0000:80/x", "pci0000:00/root/switch/b/y", "pci0000:00/other/c/d/z"]):
        add_port(f"mlx5_{number}:1")
        plug(f"class/infiniband/mlx5_{number}/device", path)
    ranked = sorted(ports.list_ports(), key=lambda port: ports.pci_distance(port, "00000000:3B:00.0"))
    assert [port.device for port in ranked] == ["mlx5_1", "mlx5_2", "mlx5_0"]


@pytest.fixture
def server(add_port, plug, tmp_path, monkeypatch):
    """Two sockets, each with a switch that has two adapters. With `gpus`, each switch has two of those too.

    Returns the numbers of the adapters that ranks with these processors take.
    """
    monkeypatch.setattr(nearness, "NVIDIA_PROC", tmp_path / "gpus")
    monkeypatch.setattr(nearness, "DEV", tmp_path)
    monkeypatch.setattr(verbs, "check_device", lambda _name: None)
    monkeypatch.setattr(native, "kernel_protects_forks", lambda: True)
    for name in "CUDA_VISIBLE_DEVICES", *nearness._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)
    switches = ["pci0000:00/root/switch"] * 2 + ["pci0000:80/root/switch"] * 2
    for number, switch in enumerate(reversed(switches)):  # the names say nothing of the place
        add_port(f"mlx5_{number}:1")
        plug(f"class/infiniband/mlx5_{number}/device", f"{switch}/nic{number}/function")
    add_port("mlx5_4:1", rate=25)

    def taken(processors, gpus=(), devices=(), **environment):
        for number, switch in enumerate(switches if gpus else ()):
            address = f"0000:{number}1:00.0"
            for folder in "devices", "drivers/nvidia":
                plug(f"bus/pci/{folder}/{address}", f"{switch}/gpu{number}/{address}")
            (tmp_path / "gpus" / address).mkdir(parents=True)
            facts = (
                f"Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{number}abc-def\nDevice Minor: \t {7 - number}\n"
            )
            (tmp_path / "gpus" / address / "information").write_text(facts)
            if number in gpus:
                (tmp_path / f"nvidia{7 - number}").touch()
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        cards = [
            Card(1 + index, machine, machine, "", [], "auto", Processors.of(cpus))
            for index, (cpus, machine) in enumerate(itertools.product(processors, ["there", "here"]))
        ]
        fabrics = [RdmaFabric(RdmaOptions(devices), "rdma", False, 30) for _ in processors]
        for fabric, card in zip(fabrics, cards[1::2], strict=True):
            fabric.take_place(card, cards)
        return "".join(port.device[-1] for fabric in fabrics for port in fabric.ports)

    return taken


ANY, LEFT, RIGHT = range(64), range(4), range(32, 36)


@pytest.mark.parametrize(
    ("processors", "options", "expected"),
    [
        ([ANY] * 6, {}, "012301"),
        ([LEFT] * 3 + [RIGHT] * 3, {}, "232010"),
        ([LEFT, RIGHT] * 2, {}, "2031"),
        ([ANY] * 3, {"devices": ["^mlx5_0"]}, "123"),
        ([ANY] * 2, {"devices": ["mlx5_3"]}, "33"),
        ([ANY], {"LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, "2"),
        ([ANY] * 2, {"SLURM_LOCALID": "0"}, "01"),
        ([ANY] * 6, {"gpus": range(4)}, "230123"),
        ([LEFT] * 2, {"gpus": range(4), "CUDA_VISIBLE_DEVICES": "3, 0"}, "12"),
        ([ANY], {"gpus": range(4), "CUDA_VISIBLE_DEVICES": "GPU-1ab"}, "3"),
        ([LEFT], {"gpus": [3]}, "1"),
        ([RIGHT] * 2, {"gpus": range(4), "CUDA_VISIBLE_DEVICES": ""}, "01"),
        ([RIGHT] * 2, {"gpus": range(4), "CUDA_VISIBLE_DEVICES": "-1,0"}, "01"),
    ],
    ids=[
        "unbound",
        "bound by socket",
        "bound in turns",
        "one excluded",
        "named",
        "a group of one rank for each host",
        "a launcher of their parent",
        "GPUs",
        "some GPUs",
        "a GPU by UUID",
        "a container's GPU",
        "no GPU",
        "a GPU that does not exist",
    ],
)
def test_ranks_are_spread_over_the_nearest_adapters(server, processors, options, expected):
    assert server(processors, **options) == expected


def test_adapters_on_a_gpus_socket_are_equally_near_unless_they_share_its_switch(add_port, plug):
    plug("bus/pci/devices/0000:3b:00.0", "pci0000:00/root/switch/a/0000:3b:00.0")
    for number, path in enumerate(["pci0000:00/other/x", "pci0000:40/root/switch/b/y"]):
        add_port(f"mlx5_{number}:1")
        plug(f"class/infiniband/mlx5_{number}/device", path)
    assert len({ports.pci_distance(port, "0000:3b:00.0") for port in ports.list_ports()}) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mlx5_0:1,mlx5_1", [0, 1]),
        (" mlx5_1:1, MLX5_0 ", [1, 0]),
        ("mlx5_0/1 mlx5_1", [0, 1]),
        ("=mlx5_0:1,mlx5_10:1", [0, 10]),
        ("mlx5", [0, 1, 10]),
        ("mlx5:1", [0, 1, 10]),
        ("mlx5_[01]", [0, 1]),
        ("mlx5,^mlx5_1", [0, 10]),
        ("^mlx5_0,mlx5_1", [10]),
        ("^=mlx5_0:1", [1]),
    ],
)
def test_devices_as_people_type_them(add_port, text, expected):
    for number in 0, 1, 10:
        add_port(f"mlx5_{number}:1")
    add_port("mlx5_2:1", state="1: DOWN")
    for settings in (
        resolve(environ={"AIOCOLL_RDMA_DEVICE": text}),
        resolve(options={"rdma_device": text.split(",")}, environ={}),
    ):
        chosen = ports.choose_ports(settings.rdma_device)
        assert list(map(str, chosen)) == [f"mlx5_{number}:1" for number in expected]


@pytest.mark.parametrize(
    ("option", "value"), [("rdma_device", ","), ("rdma_gid_index", 256), ("rdma_traffic_class", "-1")]
)
def test_bad_settings_are_refused(option, value):
    with pytest.raises(ValueError, match=option):
        resolve(options={option: value}, environ={})
