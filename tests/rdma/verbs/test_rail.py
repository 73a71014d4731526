"""What is asked of pyverbs, where Soft-RoCE would not notice a mistake."""

import contextlib
import dataclasses
import ipaddress
import os
from unittest import mock

import msgspec
import pytest

from aiocoll import TransportError, local_group
from aiocoll_transports.rdma import ports, verbs
from aiocoll_transports.rdma.domain import Domain
from aiocoll_transports.rdma.rail import Rail
from support.links import check_delivery


class OpenContext(verbs.library().Context):
    """Unlike those of the compiled class, its methods can be replaced."""


def path_of(layer, *, flags=0, traffic_class=0, liveness_timeout=30, **peer):
    """The attributes with which a port of this kind would connect its queue pair. Nothing is sent."""
    port = dataclasses.replace(ports.choose_ports()[0], link_layer=layer, lid=5)
    context = OpenContext(name=port.device)
    context.query_port = lambda _number: mock.Mock(flags=flags, active_mtu=4)
    with mock.patch.object(verbs, "open_device", return_value=context):
        rail = Rail(port, Domain(port.device), first=False)
    with contextlib.closing(rail), mock.patch.object(rail, "_pair") as pair:
        rail.connect(msgspec.structs.replace(rail.address, **peer), traffic_class, liveness_timeout)
    return pair.to_rts.call_args.args[0]


def test_infiniband_goes_by_lid():
    route = path_of("InfiniBand", lid=26).ah_attr
    assert (route.dlid, route.is_global) == (26, False)


@pytest.mark.parametrize("reason", [{"flags": 1}, {"global_header": True}, {"traffic_class": 8}])
def test_infiniband_has_a_global_header_if_either_end_needs_one(reason):
    route = path_of("InfiniBand", lid=26, **reason).ah_attr
    assert (route.dlid, route.is_global) == (26, True)


def test_roce_can_cross_routers():
    route, gid = path_of("Ethernet", traffic_class=104).ah_attr, ports.choose_ports()[0].gid
    assert (route.is_global, route.hop_limit, route.traffic_class) == (True, 255, 104)
    assert (route.sgid_index, ipaddress.ip_address(route.dgid)) == gid


def test_the_smaller_mtu_is_taken():
    assert [path_of("Ethernet", mtu=mtu).path_mtu for mtu in (3, 5)] == [3, 4]


def test_retries_end_within_the_liveness_timeout():
    path = path_of("Ethernet", liveness_timeout=10)
    assert 5 < (path.retry_cnt + 1) * 4.096e-6 * 2**path.timeout <= 10


@pytest.mark.parametrize(
    ("peer", "problem"),
    [
        ({"infiniband": False}, "the other on Ethernet"),
        ({"gid": ":".join(["fec0"] * 8)}, "different subnets"),
    ],
)
def test_ends_that_cannot_meet(peer, problem):
    with pytest.raises(OSError, match=problem):
        path_of("InfiniBand", **peer)


@pytest.mark.parametrize("most", [1000, 100, 0])
async def test_small_frames_are_sent_inline_as_far_as_the_adapter_can(most):
    make, sends = verbs.library().QP, {}

    def limited(domain, kind):
        if kind.cap.max_inline_data > most:
            raise verbs.library().PyverbsError("too much inline data")
        return make(domain, kind)

    def post(rail, opcode, address, nbytes, *rest):
        real_post(rail, opcode, address, nbytes, *rest)
        if opcode == verbs.SEND_WITH_IMMEDIATE:
            sends[nbytes] = bool(rail._request.send_flags & 8)

    real_post = Rail._post
    with mock.patch.object(verbs.library(), "QP", limited), mock.patch.object(Rail, "_post", post):
        async with local_group(2, transport="rdma") as (a, b):
            for nbytes in 8, 8, 150, 150, 2000:
                await check_delivery(a, b, nbytes)
    inline = [nbytes for nbytes, is_inline in sends.items() if is_inline]
    assert {1000: 150, 100: 8, 0: 0}[most] <= max(inline, default=0) <= most
    assert not sends[max(sends)]


async def test_a_device_that_libibverbs_does_not_know():
    unknown = dataclasses.replace(ports.choose_ports()[0], device="unknown0")
    with (
        mock.patch.object(ports, "list_ports", return_value=[unknown]),
        pytest.raises(TransportError, match=r"cannot be used: cannot open unknown0: .* ibverbs-providers"),
    ):
        async with local_group(2, transport="rdma"):
            pass


def test_a_channel_is_found_while_others_come_and_go():
    context, make = verbs.open_device(ports.choose_ports()[0].device), verbs.library().CompChannel
    others = []
    # What another thread might do meanwhile: one more descriptor appears, and then one is reused.
    meanwhile = [lambda: others.pop().close(), lambda: others.append(make(context))]

    def disturbed(context):
        if meanwhile:
            meanwhile.pop()()
        return make(context)

    with mock.patch.object(verbs.library(), "CompChannel", disturbed):
        channel, fd = verbs.open_channel(context)
    assert not os.get_blocking(fd)
    channel.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)
