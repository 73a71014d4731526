import asyncio
import sys
import time
import traceback

import pytest

import aiocoll
from support.clock import count_time_in_turns
from support.net import descriptors, free_port, make_tls, until
from support.stores import add_up, all_fail, cancel, opened, redis_server, start

PASSWORD = "hunter2@/#?:x"


@pytest.fixture(scope="module")
def port():
    users = "--user", "ann", "on", ">hunter2", "~*", "+@all", "--user", "bob", "on", ">hunter2", "~*", "+ping"
    with redis_server("--requirepass", PASSWORD, *users) as port:
        yield port


@pytest.fixture
def admin(port):
    import redis

    with redis.Redis("127.0.0.1", port, db=2, password=PASSWORD) as client:
        client.flushall()
        yield client


async def refusal(url, pattern, **options):
    with pytest.raises(aiocoll.RendezvousError, match=pattern) as caught:
        await start(url, "refused", 0, 2, **options)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "form",
    [
        f"redis://:{PASSWORD}@127.0.0.1:PORT/2",
        " REDIS://default:hunter2%40%2F%23%3F%3Ax@127.0.0.1:PORT/2/ ",
        "redis://ann:hunter2@127.0.0.1:PORT?db=2",
        f"redis://127.0.0.1:PORT/2?password={PASSWORD}",
    ],
)
async def test_password_user_and_database(port, admin, form):
    async with opened(form.replace("PORT", str(port))) as store:
        await store.set("key", b"value")
    assert admin.keys() == [b"key"]
    assert 0 < admin.ttl("key") <= 600


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("redis://:hunter3@127.0.0.1:PORT", "user and password"),
        ("redis://127.0.0.1:PORT", "user and password"),
        ("redis://ann:hunter2@127.0.0.1:PORT/99", "a database that it has"),
        ("redis://bob:hunter2@127.0.0.1:PORT", "lists and EVAL"),
    ],
)
async def test_refusals_come_at_once_and_hide_the_password(port, form, pattern):
    await refusal(form.replace("PORT", str(port)), pattern, connect_timeout="inf")


async def test_a_server_that_repeats_the_password():
    with redis_server("--rename-command", "AUTH", "") as port:
        await refusal(f"redis://:hunter2@127.0.0.1:{port}", "unknown command")


async def test_an_untrusted_certificate(tmp_path):
    with redis_server(tls=make_tls(tmp_path, "127.0.0.1")) as port:
        await refusal(f"rediss://:hunter2@127.0.0.1:{port}", "verify failed.*ssl_ca_certs")


async def test_keys_live_as_long_as_their_writer(port, admin):
    async with opened(f"redis://ann:hunter2@127.0.0.1:{port}/2?ttl=1s") as store:
        await store.set("key", b"value")
        admin.persist("key")
        await until(lambda: admin.pttl("key") > 0)
    await until(lambda: not admin.keys())


async def test_a_server_that_starts_late_or_restarts():
    count_time_in_turns()
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with redis_server():  # Skips if there is none.
        await refusal(f"redis://:hunter2@127.0.0.1:{port}", f"cannot reach.*{port}", connect_timeout=0.05)
    leader = start(url, "late", 0, 2)
    await asyncio.sleep(0.02)
    with redis_server(port=port):
        async with opened(url) as store:
            await store.get("aiocoll/late")
    with redis_server(port=port):
        await add_up(leader, start(url, "late", 1, 2))


def loading(admin):
    """Reloads slowly, and answers in between as a server does that has just started."""
    admin.execute_command("DEBUG", "POPULATE", 20_000, "key", 2000)
    admin.config_set("key-load-delay", 10_000)
    loader = admin.connection_pool.get_connection()
    loader.send_command("DEBUG", "RELOAD")
    return lambda: admin.config_set("key-load-delay", 0)


def busy(admin):
    admin.config_set("lua-time-limit", 1)
    admin.connection_pool.get_connection().send_command("EVAL", "while true do end", 0)
    return admin.script_kill


def without_its_primary(admin):
    admin.config_set("replica-serve-stale-data", "no")
    admin.replicaof("127.0.0.1", free_port())
    return lambda: admin.replicaof("no", "one")


def without_replicas(admin):
    admin.config_set("min-replicas-to-write", 1)
    return lambda: admin.config_set("min-replicas-to-write", 0)


@pytest.mark.parametrize(
    ("hinder", "complaint"),
    [(loading, "loading"), (busy, "BUSY"), (without_its_primary, "MASTER"), (without_replicas, "NOREPLICAS")],
)
async def test_a_server_that_is_not_ready_is_asked_again(tmp_path, hinder, complaint):
    options = "--enable-debug-command", "yes", "--loading-process-events-interval-bytes", 1024
    with redis_server(*options, "--dir", tmp_path) as port:
        import redis

        with redis.Redis("127.0.0.1", port, single_connection_client=True) as admin:
            recover = hinder(admin)
            async with opened(f"redis://127.0.0.1:{port}/1") as store:

                async def write():
                    while True:  # The hindrance may begin late.
                        await store.set("key", b"value")

                writing = asyncio.create_task(write())
                await until(lambda: writing.done() or complaint in (store.trouble or ""))
                assert not writing.done(), writing.exception()
                recover()
                await until(lambda: store.trouble is None or complaint not in store.trouble)
                await cancel(writing)
            await add_up(*(start(f"redis://127.0.0.1:{port}", "ready", rank, 2) for rank in range(2)))


async def test_a_flush_while_the_group_meets(port, admin):
    url = f"redis://ann:hunter2@127.0.0.1:{port}/2"
    leader = start(url, "flushed", 0, 2)
    await until(admin.keys)
    admin.flushall()
    await add_up(leader, start(url, "flushed", 1, 2))


async def test_cancelling_at_any_point_leaves_no_connection(port, admin):
    for turns in range(40):
        task = start(f"redis://ann:hunter2@127.0.0.1:{port}", "cancelled", 0, 2)
        for _ in range(turns * 2):
            await asyncio.sleep(0)
        await cancel(task)
    await until(lambda: not [client for client in admin.client_list() if client["user"] == "ann"])


@pytest.mark.slow
async def test_no_tls_connection_outlasts_a_cancelled_call(tmp_path):
    with redis_server("--tls-auth-clients", "no", tls=make_tls(tmp_path, "127.0.0.1")) as port:
        async with opened(f"rediss://127.0.0.1:{port}?ssl_cert_reqs=none") as store:
            await store.set("other", b"")
            before = descriptors()
            for turns in range(30):
                getting = asyncio.create_task(store.get("key"))
                for _ in range(turns):
                    time.sleep(0.003)  # the server answers between turns, so each stage gets its cancel
                    await asyncio.sleep(0)
                await cancel(getting)
                assert descriptors() <= before, turns


async def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    await all_fail(r"pip install 'aiocoll\[redis\]'", start("redis://127.0.0.1:1", "none", 0, 2))
