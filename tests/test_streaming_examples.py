"""The examples and the benchmark of docs/streaming.md. Those with a model download it from Hugging Face."""

import ast
import importlib
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from support.commands import ROOT, aiocoll_command

pytestmark = pytest.mark.slow


def run_script(path, *args):
    for module in "huggingface_hub", "safetensors", "tokenizers":
        pytest.importorskip(module)
    done = subprocess.run([sys.executable, ROOT / path, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_overlapping_does_not_change_the_weights(tmp_path):
    def train(ranks, flag):
        path = tmp_path / f"{ranks}.npz"
        done = aiocoll_command(
            "run", "-n", ranks, ROOT / "examples/overlap.py", flag, "--width=64", "--save", path
        )
        assert (done.returncode, done.stderr) == (0, "")
        assert float(re.search(r"accuracy (.*)%", done.stdout)[1]) > 90
        with np.load(path) as saved:
            return np.concatenate(list(saved.values()), axis=None)

    np.testing.assert_allclose(train(3, "--overlap"), train(1, "--no-overlap"), atol=1e-9)


@pytest.mark.timeout(600)
def test_servers_answer_throughout_and_switch_only_to_whole_versions():
    output = run_script("examples/weight_sync.py")
    halfway = re.findall(r"halfway through version (\d): server (\d) answers with version (\d)", output)
    assert ["".join(line) for line in halfway] == ["100", "110", "201", "211", "211", "300", "312"]
    assert re.search(r"killing server 0\n.*broadcast_stream.*rank 1", output)
    words = re.findall(r"version \d is out: My favorite programming language is (\S+)", output)
    assert len(words) == 3
    assert words[0] != words[2] == "Python"
    served = dict(re.findall(r"server (\d): right answers by version: (.*)", output))
    killed, survivor = (ast.literal_eval(served[index]) for index in "01")
    assert 2 not in killed
    assert 3 in killed
    assert 3 in survivor


@pytest.mark.timeout(600)
def test_a_real_model_arrives_in_bounded_memory(tmp_path):
    run_script("benchmarks/stream.py", "--rounds=1", "--transport=shm", "--json", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    extra = [row["extra_mib"] for row in rows if row["method"] == "stream"]
    assert len(extra) == 2
    assert max(extra) < 128


def test_the_benchmark_notices_one_wrong_bit(monkeypatch):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with pytest.raises(RuntimeError, match="bit for bit"):
        importlib.import_module("stream").check({"w": np.array([-0.0])}, {"w": np.array([0.0])})
