"""torch's own distributed tests pass, as many as docs/pytorch.md says."""

import json
import re
import subprocess
import sys

import pytest

from support.commands import ROOT
from support.torch_ranks import has_backends


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_torchs_own_cases_pass():
    pytest.importorskip("torch")
    pytest.importorskip("expecttest")
    not_only_for_gloo = "^(?!test_monitored_barrier|test_barrier_timeout)"
    command = [sys.executable, ROOT / "tests/support/torch_suite.py", "4", not_only_for_gloo]
    outcomes = json.loads(subprocess.check_output(command))
    failures = {name: outcome for name, outcome in outcomes.items() if outcome.startswith("failed")}
    if has_backends():
        assert "'custom' != 'aiocoll'" in failures.pop("test_ddp_logging_data_cpu")
    assert failures == {}
    documented = re.search(r"\| pass \| (\d+) \| (\d+) \|", (ROOT / "docs/pytorch.md").read_text()).groups()
    assert list(outcomes.values()).count("passed") == int(documented[has_backends()])
