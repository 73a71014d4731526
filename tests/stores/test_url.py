"""URLs of the stores other than `tcp://`, which test_store.py covers."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll._stores.redis_url import redis_server
from aiocoll._stores.schemes import parse_url
from aiocoll._stores.url import file_directory, split_url

SPELLINGS = ["{}", "  {}\r\n", "{}/", '"{}"', "'{}/' ", "\ufeff{}", "\u00a0{}\t"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("text", "directory"),
    [
        ("file:///shared/My%20Job", "/shared/My Job"),
        ("FILE:///shared/My Job", "/shared/My Job"),
        ("file://localhost/shared", "/shared"),
        ("file:/shared", "/shared"),
        ("/shared/100%25", "/shared/100%25"),
        ("file://./meet", Path("meet").absolute()),
        ("./meet", Path("meet").absolute()),
        (".", Path.cwd()),
        ("/shared/why?", "/shared/why?"),
        ("~/meet", os.path.expanduser("~/meet")),
    ],
)
def test_file(spelling, text, directory):
    url = split_url(spelling.format(text))
    assert (url.scheme, file_directory(url)) == ("file", Path(directory))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://Cache", ("cache", 6379, 0, None, None)),
        ("Redis://cache : 7000 / 2", ("cache", 7000, 2, None, None)),
        ("redis://[::1]/1", ("::1", 6379, 1, None, None)),
        ("redis://Pass@cache", ("cache", 6379, 0, None, "Pass")),
        ("redis://Ann:p@s/s?w#d:1%21@cache:1/4", ("cache", 1, 4, "Ann", "p@s/s?w#d:1!")),
        ("rediss://cache?Password=a@b&DB=5", ("cache", 6379, 5, None, "a@b")),
        ("redis://:@cache:/", ("cache", 6379, 0, None, None)),
    ],
)
def test_redis(text, expected):
    for spelling in SPELLINGS:
        if "?P" not in text or "/" not in spelling:
            server = redis_server(split_url(spelling.format(text)))
            assert (*server.address, server.database, server.username, server.password) == expected


def test_a_host_named_like_a_scheme_and_bare_mpi():
    assert split_url("redis:6379") == ("tcp", "redis:6379")
    assert {split_url(text) for text in ("mpi", "MPI:", " mpi:// ")} == {("mpi", "")}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("file://shared/dir", "three slashes"),
        ("file://", "names no directory"),
        ("file:///a%00", "names no directory"),
        ("file:///shared?rank=1", "cannot have a query"),
        ("shared", "write ./name"),
        ("shared/dir", "write ./name"),
        ("mpi://world", "nothing after"),
        ("redis://", "names no host"),
        ("redis://:hunter2", "names no host"),
        ("redis://ann:hunter2", "needs a port"),
        ("redis://ann:12hunter2/0", "needs a port"),
        ("redis://cache:6379,password=hunter2", "needs a port"),
        ("redis://cache:6379,password=a@hunter2:x", "needs a port"),
        ("redis://cache/hunter2", "number for its database"),
        ("redis://cache/0#hunter2", "number for its database"),
        ("redis://cache?pasword=hunter2", "unknown option.*password"),
        ("redis://cache?password=a&hunter2", "unknown option"),
        ("redis://:hunter2@cache?ttl=soon", "ttl=10m"),
        ("redis://:hunter2@cache?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://:hunter2@cache?ssl_ca_certs=absent.pem", "ssl_ca_certs that is not a file"),
        ("rediss://:hunter2@cache?ssl_cert_reqs=maybe", "required or none"),
        ("redis//:hunter2@cache", "cannot hold a user"),
        ("redsi://:hunter2@cache", "unknown scheme.*redis://"),
        ("redis://:" + "hunter2" * 2000, "at most 8192"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_url(text, pattern):
    with pytest.raises(ValueError, match=pattern) as caught:
        parse_url(text)
    assert "hunter2" not in str(caught.value)


@settings(deadline=None)
@given(st.sampled_from(["redis", "tcp", "file", "other"]), st.text(":/@?#=&[]% a1"), st.text(":/@?#=&[]% a1"))
def test_no_password_shows_whatever_it_holds(scheme, before, after):
    password = f"{before}hunter2{after}"
    for text in f"{scheme}://ann:{password}@cache:x", f"{scheme}://cache:x?password={password}":
        assert "hunter2" not in repr(split_url(text))
        with contextlib.suppress(ValueError):
            parse_url(text)
