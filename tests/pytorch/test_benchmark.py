import subprocess
import sys

import pytest

from support.commands import ROOT


@pytest.mark.slow
def test_the_benchmark_reports_each_case():
    pytest.importorskip("torch")
    flags = "--sizes 8B,1MiB --rounds 1 --width 16"
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/torch_backend.py", *flags.split()], text=True
    )
    assert [line.split(",")[0] for line in output.splitlines()[2:]] == [
        "all_reduce",
        "all_reduce",
        "DDP step",
        "DDP step",
    ]
