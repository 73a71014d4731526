"""tools/gpu_report.py, with commands that stand in for its long steps."""

import importlib
import signal
import sys
import threading
import time
import zipfile

import psutil
import pytest

from support.commands import ROOT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    module = importlib.import_module("gpu_report")
    monkeypatch.setattr(sys.modules["steps"], "GRACE", 0.2)
    return module


@pytest.fixture
def run(tool, monkeypatch, tmp_path):
    """Takes a share and shell commands for each step. Gives the status, the outcomes and the report."""

    def run(*plan, **options):
        steps = [
            tool.Step(f"step {index}", share, [["sh", "-c", command] for command in commands], **options)
            for index, (share, *commands) in enumerate(plan)
        ]
        monkeypatch.setattr(tool, "plan", lambda *_: steps)
        monkeypatch.setattr(tool, "PACKAGES", tmp_path / "packages")
        monkeypatch.setattr(sys, "argv", ["", f"--report={tmp_path}/report", f"--wheels={tmp_path}"])
        status, report = tool.main(), (tmp_path / "report").read_text()
        summary = report.partition("====")[0].splitlines()
        return status, [line.partition(" s  ")[2] for line in summary if line.startswith("step")], report

    return run


def test_it_goes_on_after_a_failure(run):
    status, outcomes, report = run((1, "echo $((6 * 7)) >&2; exit 3", "echo $((7 * 7))"), (1, "true"))
    assert (status, outcomes) == (1, ["FAILED in 1 of 2 commands", "passed"])
    assert "\n42\nFAILED with status 3\n" in report
    assert "\n49\n" in report


@pytest.mark.slow
def test_a_step_that_overruns_is_ended_with_all_that_it_started(run, tmp_path):
    stubborn = f"trap '' INT TERM; sleep 100 & echo $! > {tmp_path}/pid; wait"
    status, outcomes, _ = run((0.005, stubborn), (1, "true"))
    assert (status, outcomes) == (1, ["OUT OF TIME", "passed"])
    while True:
        try:
            if psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE:
                break
        except psutil.NoSuchProcess:
            break
        time.sleep(0.01)


@pytest.mark.slow
def test_a_step_that_need_not_finish_says_how_far_it_got_and_hides_no_failure(run):
    plan = [(0.004, first, "sleep 100") for first in ("true", "false")]
    _, (cut_short, failed), _ = run(*plan, must_finish=False)
    assert cut_short == "passed 1 of 2 commands, and had no time for more"
    assert failed == "OUT OF TIME with 1 of 2 commands unfinished; 1 FAILED"


def test_commands_run_side_by_side_and_keep_their_output_apart(run, tmp_path):
    def meeting(own, other):
        wait = f"until [ -e {tmp_path}/{other} ]; do sleep 0.01; done"
        return f"echo {own}1; touch {tmp_path}/{own}; {wait}; echo {own}2 >&2"

    status, outcomes, report = run((0.05, meeting("a", "b"), meeting("b", "a") + "; exit 3"), jobs=2)
    assert (status, outcomes) == (1, ["FAILED in 1 of 2 commands"])
    assert "\na1\na2\n" in report
    assert "\nb1\nb2\nFAILED with status 3\n" in report


def test_a_file_of_the_suite_that_runs_no_test_has_not_passed(tool):
    """As those of the torch backend do not, where torch has no CUDA."""
    [suite] = [step for step in tool.plan(True, [], 1) if step.name == "GPU suite"]
    assert not suite.is_success(pytest.ExitCode.NO_TESTS_COLLECTED)


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_its_report(run, number, jobs):
    interrupting = f"echo $((6 * 7)); kill -{number:d} $PPID; sleep 100"
    status, outcomes, report = run((1, interrupting), (1, "true"), jobs=jobs)
    assert (status, outcomes) == (1, ["interrupted", "interrupted"])
    assert "\n42\n" in report
    assert "$ sh -c true" not in report


def test_a_signal_that_another_thread_takes_interrupts_it_too(run, tmp_path):
    def interrupt():
        while not (tmp_path / "begun").exists():
            time.sleep(0.01)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    _, outcomes, report = run((1, f"sleep 0.1; touch {tmp_path}/begun; sleep 20"))
    assert outcomes == ["interrupted"]
    assert "ENDED before it had finished" in report


def test_the_report_has_versions_and_no_secrets(run, monkeypatch):
    for name in "AIOCOLL_TOKEN", "NVIDIA_API_KEY", "ANYTHING":
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("CCACHE_REMOTE_STORAGE", "redis://me:hush@127.0.0.1")
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    status, _, report = run((1, "env"))
    assert status == 0
    assert f"\npytest {pytest.__version__}\n" in report
    assert report.count("CUDA_MODULE_LOADING=EAGER") == 2
    assert "hush" not in report


def test_it_takes_the_wheels_that_fit_and_names_all_the_others(run, tool, monkeypatch, tmp_path):
    def wheel(name, version, *needs, tag="py3-none-any"):
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-{tag}.whl", "w") as archive:
            archive.writestr(f"{name}.py", f"print('{name} is', {version})")
            lines = f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)
            archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))

    wheel("top", 1)
    wheel("top", 2, "its-need>=3", "unasked; extra == 'more'")
    wheel("too_old", 1)
    wheel("foreign", 1, tag="cp27-cp27m-win32")
    (tmp_path / "cut-1-py3-none-any.whl").write_text("P")
    monkeypatch.setattr(tool, "requirements", lambda: ["pytest", "top", "too-old>=2", "foreign", "cut"])
    status, outcomes, report = run((1, f"{sys.executable} -m top"))
    assert (status, outcomes) == (1, ["passed"])
    assert "top is 2" in report
    assert ": too-old>=2, foreign, cut, its-need>=3\n" in report
    assert " 'too-old>=2' foreign cut 'its-need>=3'\n" in report
