import pytest

from aiocoll import local_group
from aiocoll_transports.rdma.memory import registrations


@pytest.fixture
async def pair():
    async with local_group(2, transport="rdma") as contexts:
        yield contexts
    assert registrations() == 0
