"""A pytest plugin: with CI=true a skipped test fails, so a missing dependency cannot pass for success."""

import os

import pytest


def _refuse_skip(report):
    if (
        report.skipped
        and not hasattr(report, "wasxfail")
        and os.environ.get("CI", "").lower() in ("true", "1")
    ):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"CI runs every test, but this one was not run. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
