"""torch's own distributed tests pass, as many as docs/pytorch.md says."""

import json
import re
import subprocess
import sys

import pytest

from support.commands import ROOT


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_torchs_own_cases_pass():
    pytest.importorskip("torch")
    pytest.importorskip("expecttest")
    not_only_for_gloo = "^(?!test_monitored_barrier|test_barrier_timeout)"
    command = [sys.executable, ROOT / "tests/support/torch_suite.py", "4", not_only_for_gloo]
    outcomes = json.loads(subprocess.check_output(command))
    assert {name: outcome for name, outcome in outcomes.items() if outcome.startswith("failed")} == {}
    documented = re.search(r"\*\*(\d+) pass\*\*", (ROOT / "docs/pytorch.md").read_text())
    assert list(outcomes.values()).count("passed") == int(documented[1])
