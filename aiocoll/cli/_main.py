"""The top of the command line. A subcommand's module is imported only when it is needed."""

import difflib
import importlib

import click

import aiocoll

# Subcommand `x` is the function `x` in the module `_x`.
SUBCOMMANDS = ("run", "bench", "doctor", "store", "trace")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in SUBCOMMANDS:
            command: click.Command = getattr(importlib.import_module(f"aiocoll.cli._{name}"), name)
            return command
        if not ctx.resilient_parsing and (close := difflib.get_close_matches(name, SUBCOMMANDS, n=1)):
            ctx.fail(f"No such command {name!r}. Did you mean {close[0]!r}?")
        return None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(aiocoll.__version__)
def main() -> None:
    """Collective communications for asyncio."""
