import dataclasses
import inspect
import math
import re
from types import SimpleNamespace

import pytest

from aiocoll._settings import Options, Settings, TlsFiles, resolve
from support.commands import ROOT

STORE = "tcp://127.0.0.1:1"


def settle(environ=None, **keywords):
    named = {key: keywords.pop(key) for key in list(keywords) if key in inspect.signature(resolve).parameters}
    return resolve(**named, options=keywords, environ=environ or {})


def test_nothing_given_is_a_lone_rank():
    settings = settle()
    assert (settings.store, settings.rank, settings.size, settings.transport) == (None, 0, 1, "auto")
    assert (settings.name, settings.timeout, settings.connect_timeout) == ("default", 600, 120)


def test_every_setting_is_an_argument_or_an_option():
    arguments = set(inspect.signature(resolve).parameters) - {"options", "environ"}
    assert arguments | set(Options.__annotations__) == {field.name for field in dataclasses.fields(Settings)}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("loop", "loop"), (" LOOP\n", "loop"), ("'Loop'", "loop"), ('"auto"', "auto"), ("", "auto")],
)
def test_progress_as_people_type_it(typed, meant):
    assert settle({"AIOCOLL_PROGRESS": typed}).progress == meant
    assert settle({"AIOCOLL_PROGRESS": typed}, progress=None).progress == meant
    assert settle({"AIOCOLL_PROGRESS": typed}, progress="Auto").progress == "auto"


def test_arguments_win_over_the_environment():
    environ = {
        "AIOCOLL_STORE": f" {STORE} ",
        "AIOCOLL_RANK": "nonsense that is never read",
        "AIOCOLL_SIZE": " 4\n",
        "AIOCOLL_TRANSPORT": " SHM",
        "AIOCOLL_NAME": "Job",
        "AIOCOLL_TIMEOUT": "inf",
        "AIOCOLL_CHUNK_SIZE": "4 mb",
        "AIOCOLL_POOL_SIZE": "1G",
        "AIOCOLL_JOIN": "No",
        "AIOCOLL_TOKEN": " ",
        "AIOCOLL_CLOSE_TIMEOUT": "",
    }
    assert settle(environ, rank=0, pool_size=0, chunk_size=None) == Settings(
        store=STORE, size=4, transport="shm", name="Job", timeout=math.inf, chunk_size=4 << 20, pool_size=0
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": 2, "rank": 0}, "size=2 needs a store.*AIOCOLL_STORE"),
        ({"store": STORE}, "store needs a size.*AIOCOLL_SIZE"),
        ({"store": STORE, "size": 2}, "size=2 needs a rank"),
        ({"environ": {"AIOCOLL_RANK": "0"}}, "AIOCOLL_RANK=0 needs a size"),
        ({"join": True}, "join=True needs a store"),
        ({"store": STORE, "size": 2, "rank": 2}, "rank=2 is out of range for size=2.* 0 to 1"),
        ({"rank": -1}, "rank=-1 must be a whole number from 0"),
        ({"size": 0}, "size=0 must be a whole number from 1"),
        ({"environ": {"AIOCOLL_SIZE": "two"}}, "AIOCOLL_SIZE='two' must be a whole number"),
        ({"progress": "lop"}, "progress='lop' is not known.*did you mean 'loop'"),
        ({"environ": {"AIOCOLL_PROGRESS": "thread"}}, "AIOCOLL_PROGRESS='thread' is not known.*'auto' for a"),
        ({"environ": {"AIOCOLL_PROGRESS": "0"}}, "AIOCOLL_PROGRESS='0' is not known.*'loop' for none"),
        ({"transport": "smh"}, "transport='smh' is not a transport.*'shm'.*auto, tcp"),
        ({"timeout": 0}, "timeout=0 leaves no time"),
        ({"liveness_timeout": "inf"}, "liveness_timeout='inf' must be .* finite"),
        ({"chunk_size": 0}, "chunk_size=0 is too small"),
        ({"join": "maybe"}, "join='maybe' must be true or false"),
        ({"environ": {"AIOCOLL_TRACE": "1"}}, "AIOCOLL_TRACE='1' names no folder"),
        ({"name": " "}, "name=' ' is empty"),
        ({"token": b""}, "token is empty"),
        ({"tls": "ca=a,cert=b"}, "lacks key"),
        ({"tls": "ca=a,cert=b,key=c,crl=d"}, "nothing else"),
        ({"tls": "ca=absent.pem,cert=b,key=c"}, "tls: ca=.*absent.pem' is not a file"),
    ],
)
def test_bad_values(keywords, message):
    with pytest.raises(ValueError, match=message):
        settle(**keywords)


@pytest.mark.parametrize(
    "keywords", [{"size": 2.0}, {"rank": True}, {"name": 3}, {"store": ("host", 1)}, {"tls": True}]
)
def test_wrong_types(keywords):
    with pytest.raises(TypeError, match=f"^{next(iter(keywords))}"):
        settle(**keywords)


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"'chunksize' \(did you mean 'chunk_size'\?\).*advertise.*tls"):
        settle(chunksize=1)
    with pytest.raises(TypeError, match="did you mean 'size'"):
        settle(world_size=1)


def test_quotes_from_an_env_file_are_dropped_except_from_a_token():
    typed = {"TIMEOUT": '"2 min"', "NAME": " 'job' ", "HOST": '""', "TOKEN": '"a"'}
    settings = settle({f"AIOCOLL_{name}": value for name, value in typed.items()})
    assert settings == Settings(timeout=120, name="job", token='"a"')


def test_a_trace_that_is_switched_off_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settle({"AIOCOLL_TRACE": "0"}) == settle({"AIOCOLL_TRACE": "traces"}, trace=False) == Settings()
    assert not list(tmp_path.iterdir())


def test_a_joiner_needs_only_a_store():
    store = SimpleNamespace(set=print, get=print, compare_set=print, delete=print)
    assert settle(store=store, join=True) == Settings(store=store, join=True)


@pytest.mark.parametrize("secret", [b"S3cret", "pässword".encode(), b"\xff\x00\xfe"])
def test_a_token_is_the_same_however_it_is_given(secret):
    from_variable = settle({"AIOCOLL_TOKEN": secret.decode(errors="surrogateescape")}).token
    assert settle(token=secret).token.encode() == from_variable.encode()
    assert settle(token=secret.swapcase() + b"x").token != from_variable


def test_secrets_are_never_shown():
    assert "hunter2" not in repr(settle(store="redis://:hunter2@localhost", size=1, token="hunter2"))
    pem = "-----BEGIN PRIVATE KEY-----hunter2"
    for keywords in (
        {"token": ["hunter2"]},
        {"store": "redis://:hunter2@localhost"},
        {"tls": pem},
        {"tls": {"ca": __file__, "cert": __file__, "key": pem}},
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            settle(**keywords)
        assert "hunter2" not in str(caught.value)


def test_tls_paths(tmp_path, monkeypatch):
    paths = {role: tmp_path / f"{role}.pem" for role in ("ca", "cert", "key")}
    for path in paths.values():
        path.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = TlsFiles(*map(str, paths.values()))
    assert settle(tls=paths).tls == expected
    assert settle({"AIOCOLL_TLS": "key = key.pem, CA=~/ca.pem, cert=cert.pem,"}).tls == expected


def test_the_docs_list_every_setting_once():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(Settings))


@pytest.mark.parametrize("typed", ["104", " 0104", "0x68", "0X68"])
def test_whole_numbers_as_people_type_them(typed):
    assert settle({"AIOCOLL_RDMA_TRAFFIC_CLASS": typed}).rdma_traffic_class == 104
