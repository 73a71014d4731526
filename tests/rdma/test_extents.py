"""Which memory is known to keep its pages, and until when."""

import numpy as np
import pytest

from aiocoll import local_group
from aiocoll_transports.extents import find_lasting

MiB = 1 << 20


@pytest.mark.parametrize("like", ["numpy", "torch"])
async def test_ctx_empty_lasts_as_long_as_any_view_of_it(like):
    pytest.importorskip(like)
    async with local_group(1) as (ctx,):
        whole = ctx.empty((2, MiB), np.uint8, like=like)
    address, view, heard = np.asarray(whole).ctypes.data, whole[1], []
    del whole
    extent = find_lasting(address + 1, 2 * MiB - 1)
    assert (extent.address, extent.nbytes, extent.shared) == (address, 2 * MiB, True)
    assert find_lasting(address + 1, 2 * MiB) is None
    extent.watchers.add(lambda *news: heard.append(news))
    del view
    assert heard == [(extent, True)]
    assert find_lasting(address, 1) is None


def test_an_ordinary_array_does_not_last():
    array = np.empty(2 * MiB, np.uint8)
    assert find_lasting(array.ctypes.data, 1) is None
