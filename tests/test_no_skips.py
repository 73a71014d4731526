import os
import subprocess
import sys

import pytest

from support.commands import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "summary"), [("true", "1 failed, 2 errors"), ("", "3 skipped")])
def test_skips_fail_only_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')\n")
    (tmp_path / "test_each.py").write_text(
        "import pytest\ndef test_body(): pytest.skip()\n@pytest.mark.skip\ndef test_marked(): pass\n"
    )
    environment = {"CI": ci, "PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "support.no_skips",
        "--continue-on-collection-errors",
    ]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary)
