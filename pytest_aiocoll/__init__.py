"""The pytest plugin: `@pytest.mark.ranks(4)` runs `async def test_x(ctx)` as four ranks, side by side.

The marker is `ranks(*sizes, network=None, seeds=None, hosts=None, **connect_options)`, and needs
pytest-asyncio. The test runs once for each size and seed.

- `sizes`: The numbers of ranks.
- `network`: An `aiocoll.testing.Network` to run on. A test that has an argument `network` gets its copy.
- `seeds`: A count or a list of seeds, each of which gives a simulated network other random delays.
- `hosts`: The host that each rank counts as being on, as for `aiocoll.local_group`.
- `connect_options`: The settings of `aiocoll.connect`.
"""

# pytest loads this wherever aiocoll is installed. So it stands outside that package, imports it only for
# a marked test, and defines no fixture whose name could clash with somebody's own.

import dataclasses
import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from aiocoll.testing import Network

_TEST = pytest.StashKey[Callable[..., Any]]()


@dataclasses.dataclass(frozen=True, eq=False)
class _ContextParameter:
    """Stands in for `ctx` among a test's parameters until its ranks exist."""

    _size: int
    _network: "Network | None"
    _options: dict[str, Any]

    def __repr__(self) -> str:
        seed = None if self._network is None else self._network.seed
        return f"{self._size}rank{'s' * (self._size != 1)}" + ("" if seed is None else f"-seed{seed}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a fixture runs once for all ranks, so it cannot use ctx.{name}; do that in the test"
        )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, network=None, seeds=None, hosts=None, **connect_options): "
        "run an async test that takes ctx as every rank of an aiocoll group",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> None:
    """Hand marked tests to pytest-asyncio, in its strict mode too."""
    if not inspect.isfunction(obj) or not collector.config.pluginmanager.has_plugin("asyncio"):
        return
    own = getattr(obj, "pytestmark", [])
    marks = {mark.name for mark in [*(own if isinstance(own, list) else [own]), *collector.iter_markers()]}
    if "ranks" in marks and "asyncio" not in marks and _is_async(obj) and _takes(obj, "ctx"):
        pytest.mark.asyncio(obj)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    if not _takes(metafunc.function, "ctx") and marker not in metafunc.definition.own_markers:
        return  # a module or class that is marked as a whole may hold plain tests too
    try:
        if not _is_async(metafunc.function) or not _takes(metafunc.function, "ctx"):
            raise TypeError("the test must be an async def that takes ctx")
        if not metafunc.config.pluginmanager.has_plugin("asyncio"):
            raise TypeError("it needs the plugin pytest-asyncio; install and enable that")
        cases = _cases(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        problem = f"{metafunc.definition.nodeid}: @pytest.mark.ranks: {error}"
        raise pytest.fail.Exception(problem, pytrace=False) from None
    ids = list(map(repr, cases))
    if cases[0]._network is not None and _takes(metafunc.function, "network"):
        metafunc.parametrize(("ctx", "network"), [(case, case._network) for case in cases], ids=ids)
    else:
        metafunc.parametrize("ctx", cases, ids=ids)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Give pytest-asyncio one coroutine function that runs all the ranks."""
    case = _case_of(item)
    if case is None:
        return (yield)
    from aiocoll.testing import run_ranks

    test = item.stash[_TEST] = getattr(*_holder(item))

    @functools.wraps(test)
    async def on_all_ranks(*args: Any, **kwargs: Any) -> None:
        await run_ranks(_rank_function(test, args, kwargs), case._size, **case._options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*_holder(item), on_all_ranks)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """A simulated network has its own loop, so its test is taken back from pytest-asyncio's."""
    case = _case_of(pyfuncitem)
    if case is None or case._network is None:
        return (yield)
    test, network = pyfuncitem.stash[_TEST], case._network

    @functools.wraps(test)
    def simulate(*args: Any, **kwargs: Any) -> None:
        network.run(_rank_function(test, args, kwargs), case._size, **case._options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*_holder(pyfuncitem), simulate)
        return (yield)


def _cases(*sizes: Any, network: Any = None, seeds: Any = None, **options: Any) -> list[_ContextParameter]:
    from aiocoll.testing import Network

    if len(sizes) == 1 and isinstance(sizes[0], Iterable):
        sizes = tuple(sizes[0])
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(
            f"{sizes!r:.80} are not sizes; give numbers of ranks, as in ranks(4) or ranks(2, 3, 8)"
        )
    if "return_exceptions" in options:
        raise TypeError("return_exceptions= would hide the test's failures; use pytest.raises in the test")
    if not isinstance(network, Network | None):
        raise TypeError(f"network={network!r:.80} must be an aiocoll.testing.Network")
    if seeds is None:
        return [_ContextParameter(size, network and dataclasses.replace(network), options) for size in sizes]
    chosen = range(seeds) if isinstance(seeds, int) else list(seeds) if isinstance(seeds, Iterable) else ()
    if not chosen:
        raise ValueError(
            f"seeds={seeds!r:.80} gives no seed; give a count, as in seeds=20, or a list of seeds"
        )
    network = network or Network()
    return [
        _ContextParameter(size, dataclasses.replace(network, seed=seed), options)
        for size in sizes
        for seed in chosen
    ]


def _case_of(item: pytest.Item) -> _ContextParameter | None:
    case = item.callspec.params.get("ctx") if hasattr(item, "callspec") else None
    return case if isinstance(case, _ContextParameter) else None


def _rank_function(
    test: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[Any], Any]:
    return lambda ctx: test(*args, **kwargs | {"ctx": ctx})


def _holder(item: Any) -> tuple[object, str]:
    """Where the user's coroutine function is kept. Hypothesis calls it once for each example."""
    return (item.obj.hypothesis, "inner_test") if hasattr(item.obj, "hypothesis") else (item, "obj")


def _is_async(test: Any) -> bool:
    return inspect.iscoroutinefunction(test.hypothesis.inner_test if hasattr(test, "hypothesis") else test)


def _takes(test: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(test).parameters
