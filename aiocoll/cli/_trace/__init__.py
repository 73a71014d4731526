"""`aiocoll trace`: merges the ranks' traces into one for Perfetto, and says where the time went."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from aiocoll.cli._trace import chrome, files, pairing, summary
from aiocoll.cli._trace.files import Trace
from aiocoll.cli._types import OutputFile, UserPath
from aiocoll_transports.protocol.observe.wording import printable


@click.command()
@click.argument("folder", type=UserPath(exists=True, file_okay=False), envvar="AIOCOLL_TRACE")
@click.option("-o", "--output", type=OutputFile(), help="The merged trace.  [default: FOLDER/merged.json]")
def trace(folder: Path, output: Path | None) -> None:
    """Merge the ranks' traces, and say where the time went.

    FOLDER is where a job wrote them under AIOCOLL_TRACE=FOLDER; they may be in subfolders, and gzipped.
    It prints the time in each kind of call, which rank is usually last, and the first call that failed or
    never ended. It also writes a Chrome trace, which Perfetto opens.
    """
    runs = _read_runs(folder)
    if not any(trace.calls for run in runs for trace in run):
        raise click.ClickException(
            f"{str(folder)!r} holds no traced call. Run a job with AIOCOLL_TRACE set to it."
        )
    for run in runs:
        paired = pairing.pair_up(run)
        pairing.align(run, paired)
        click.echo(printable(summary.title(run)))
        for line in summary.findings(run, paired):
            click.echo(f"  {printable(line)}")

    output = output or folder / "merged.json"
    try:
        output.write_bytes(msgspec.json.encode({"traceEvents": list(chrome.events(runs))}))
    except OSError as error:
        raise click.ClickException(
            f"cannot write {str(output)!r}: {error.strerror}. Give another with -o."
        ) from None
    click.echo(f"The merged trace is {str(output)!r}.")


def _read_runs(folder: Path) -> list[list[Trace]]:
    """Oldest first, and each by rank."""
    runs: dict[str, list[Trace]] = defaultdict(list)
    for trace in sorted(_read_all(folder), key=lambda trace: trace.header.rank):
        runs[trace.header.run].append(trace)
    return sorted(runs.values(), key=lambda run: run[0].header.wall_ns)


def _report_unreadable(path: str | Path, error: OSError) -> None:
    click.echo(f"{str(path)!r} cannot be read ({error.strerror}), and is left out", err=True)


def _read_all(folder: Path) -> Iterator[Trace]:
    seen: set[tuple[str, str]] = set()
    for path in files.find(folder, lambda error: _report_unreadable(error.filename, error)):
        name = repr(str(path))
        try:
            found = files.read(path)
        except files.LaterFormatError as error:
            raise click.ClickException(f"{name} {error}; upgrade it") from None
        except OSError as error:
            _report_unreadable(path, error)
            continue
        if found is None:
            click.echo(f"{name} is no trace, and is left out", err=True)
        elif (writer := (found.header.run, found.header.member)) in seen:
            click.echo(f"{name} is a copy of another file, and is left out", err=True)
        else:
            if found.damaged_lines:
                click.echo(
                    f"{name} is cut short or damaged: {found.damaged_lines} of its lines left out", err=True
                )
            seen.add(writer)
            yield found
