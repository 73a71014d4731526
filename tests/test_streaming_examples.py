"""The examples and benchmarks of docs/weights.md. Some download a model."""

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
def test_servers_answer_as_the_trainer_does_though_one_is_slow_and_one_is_killed():
    pytest.importorskip("torch")
    output = run_script("examples/weight_sync.py")
    published = re.findall(r"trainer: version (\d+) says (.*)%, sent (.*) MB, failed ranks (.*)", output)
    right = {version: float(odds) for version, odds, _, _ in published}
    assert sorted(right.values()) == list(right.values())
    failed = [json.loads(ranks) for *_, ranks in published]
    assert any({4, 5} <= set(ranks) for ranks in failed)
    assert any(2 in ranks for ranks in failed)
    sent = [float(megabytes) for _, _, megabytes, _ in published]
    assert min(sent) < 0.25 * max(sent)
    before, after = output.split("server 0 has died, and is replaced")
    answers = re.findall(r"server (\d): version (\d+) says (.*)%", before + after)
    for _, version, odds in answers:  # bfloat16 rounds, but never as much as a step of training moves
        assert min(right, key=lambda other: abs(right[other] - float(odds))) == version
    assert {server for server, version, _ in answers if int(version) >= 4} == {"0", "1"}
    assert "server 0: version" in after


def test_the_reshard_benchmark_runs(tmp_path):
    model = {f"h.{n}.c_fc.weight": np.ones((65, 64), np.float32) for n in range(3)}
    pytest.importorskip("safetensors.numpy").save_file(model, path := tmp_path / "model.safetensors")
    options = "--rounds=1", "--shape=2,1,2", "--tensors=64", "--ranks=16", f"--model={path}"
    run_script("benchmarks/reshard.py", "host", "plan", *options, "--json", tmp_path / "rows.json")
    tables = json.loads((tmp_path / "rows.json").read_text())
    assert [row["% sent"] for row in tables["host"]] == [0, 100, 100]
    assert [row["tensors"] for row in tables["plan"]] == [16, 32, 64, 64]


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
