"""Takes the settings from arguments, the environment and the launcher, in that order."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from aiocoll._settings import readers
from aiocoll._settings.fields import Duration, Options, Settings
from aiocoll._settings.launchers import detect_launcher


def resolve(
    store: object = None,
    rank: int | None = None,
    size: int | None = None,
    name: str | None = None,
    transport: str | None = None,
    token: str | bytes | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration | None = None,
    options: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Takes each setting from its argument unless that is None, else from `environ`, else its default.

    In `environ`, aiocoll's own variables come before a launcher's.
    """
    options = options or {}
    known = Options.__annotations__
    arguments = {
        "store": store,
        "rank": rank,
        "size": size,
        "name": name,
        "transport": transport,
        "token": token,
        "timeout": timeout,
        "connect_timeout": connect_timeout,
    }
    for option in options:
        if option not in known:
            raise TypeError(
                f"unknown option {option!r:.80}{readers.suggestion(option, [*known, *arguments])}; "
                f"the options are {', '.join(sorted(known))}"
            )
    arguments.update(options)

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for setting in fields(Settings):
        origin, value = setting.name, arguments.get(setting.name)
        if value is None:
            origin, value = f"AIOCOLL_{setting.name.upper()}", variable(setting.name, environ)
            if not value:
                continue
        values[setting.name] = setting.metadata["read"](value, origin)
        origins[setting.name] = origin
    _ask_launcher(values, origins, environ)
    settings = Settings(**values)
    _check_membership(settings, origins)
    return settings


def variable(setting: str, environ: Mapping[str, str] = os.environ) -> str:
    """What the environment holds for `setting`, or "". Quotes may be part of a token, and of nothing else."""
    typed = environ.get(f"AIOCOLL_{setting.upper()}", "")
    if setting == "token":
        return typed if typed.strip() else ""
    return readers.unquoted(typed)


def _ask_launcher(values: dict[str, Any], origins: dict[str, str], environ: Mapping[str, str]) -> None:
    """Fills in the size, rank and store that nothing else has given."""
    joining = values.get("join", False)
    if values.get("size") == 1 or values.keys() >= ({"store"} if joining else {"store", "rank", "size"}):
        return
    if (launcher := detect_launcher(environ)) is None:
        return
    size = readers.integer(1)(environ[launcher.size], launcher.size) if launcher.size else None
    if launcher.size and "size" not in values:
        values["size"], origins["size"] = size, launcher.size
    # The launcher's rank means nothing in a group of another size.
    if "rank" not in values and size in (None, values.get("size")):
        values["rank"], origins["rank"] = (
            readers.integer(0)(environ[launcher.rank], launcher.rank),
            launcher.rank,
        )
    if (
        "store" not in values
        and (joining or values.get("size", 1) > 1)
        and (store := launcher.store(environ))
    ):
        values["store"], origins["store"] = store, launcher.name


def _check_membership(settings: Settings, origins: Mapping[str, str]) -> None:
    """Refuses a half-described group, which would otherwise run as so many lone ranks."""

    def shown(name: str) -> str:
        return f"{origins[name]}={getattr(settings, name)}"

    def lacks(name: str, given: str) -> ValueError:
        return ValueError(f"{given} needs a {name} too; pass {name}= or set AIOCOLL_{name.upper()}")

    if settings.join:
        if settings.store is None:
            raise lacks("store", shown("join"))
    elif "size" not in origins:
        if settings.store is not None:
            raise lacks("size", origins["store"])
        if "rank" in origins:
            raise lacks("size", shown("rank"))
    elif settings.rank >= settings.size:
        raise ValueError(
            f"{shown('rank')} is out of range for {shown('size')}; ranks go from 0 to {settings.size - 1}"
        )
    elif settings.size > 1:
        if settings.store is None:
            raise lacks("store", shown("size"))
        if "rank" not in origins:
            raise lacks("rank", shown("size"))
