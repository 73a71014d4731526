"""Running real launchers and engines on test hosts, from which nothing else can be reached."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import tempfile

import pytest

from support.commands import ROOT


def need(package):
    """Like `importorskip`, without the cost of importing it here."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


@contextlib.contextmanager
def running(cluster, host, *command, **variables):
    """Starts `command`, and returns a way to wait for its output. Nothing that it starts stays."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(
            ["ip", "netns", "exec", cluster.namespace(host), *map(str, command)],
            env=os.environ | {"PYTHONPATH": path} | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):

        def finish(fails=False):
            process.wait()
            output.seek(0)
            text = output.read()
            assert bool(process.returncode) == fails, text
            return text

        try:
            yield finish
        except BaseException:  # such as the test's timeout
            output.seek(0)
            print(output.read())
            raise
        finally:
            process.kill()
            listed = subprocess.check_output(["ip", "netns", "pids", cluster.namespace(host)])
            for pid in listed.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


def run_on(cluster, *command, fails=False, **variables):
    with running(cluster, 0, *command, **variables) as finish:
        return finish(fails)
