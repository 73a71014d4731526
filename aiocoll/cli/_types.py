"""Kinds of option that subcommands share."""

from collections.abc import Callable
from typing import TypeVar

import click

from aiocoll._launch.job import MAX_RANKS
from aiocoll._units import parse_duration, parse_size

T = TypeVar("T")

RANKS = click.IntRange(1, MAX_RANKS)


def _option_type(parse: Callable[[object, str], T]) -> Callable[[object], T]:
    def convert(value: object) -> T:
        try:
            return parse(value, "value")
        except ValueError as error:
            raise click.BadParameter(str(error).removeprefix("value=")) from None

    return convert


SIZE = _option_type(parse_size)
DURATION = _option_type(parse_duration)
