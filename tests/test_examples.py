import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

from support.commands import ROOT, aiocoll_command
from support.hosts import Cluster


def run_example(name, ranks, *args):
    done = aiocoll_command("run", "-n", ranks, ROOT / "examples" / name, *args)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def load_weights(path):
    with np.load(path) as saved:
        return np.concatenate([array.ravel() for array in saved.values()])


def test_hello():
    expected = [f"[{rank}] rank {rank} of 3 has the sum [3 6 9]" for rank in range(3)]
    assert sorted(run_example("hello.py", 3)) == expected


@pytest.mark.slow
def test_two_contexts():
    results = [f"worst loss at step {step}: {2 / step:.2f}" for step in (1, 2, 3)] + ["mean gradient: 0.5"]
    expected = [f"[{rank}] {result}" for rank in range(2) for result in results]
    assert sorted(run_example("two_contexts.py", 2)) == sorted(expected)


@pytest.mark.slow
def test_the_halo_exchange_finds_the_exact_solution(tmp_path):
    points = 13
    # The five-point equations separate: sin(πx) along the rows, and a sinh that decays down the columns.
    angles = np.linspace(0, np.pi, points + 2)
    decay = np.sinh(np.arccosh(2 - np.cos(angles[1])) * np.arange(points + 1, -1, -1))
    exact = np.outer(decay / decay[0], np.sin(angles))[1:-1, 1:-1]
    reports = set()
    for ranks in 1, 4:
        path = tmp_path / f"{ranks}.npy"
        reports.update(
            run_example("halo.py", ranks, "--points", points, "--tolerance", 1e-11, "--save", path)
        )
        assert np.load(path) == pytest.approx(exact, abs=1e-9)
    (report,) = reports  # the same steps and residual
    assert report.startswith("[0] converged after")


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax_ranks_agree_with_each_other_and_with_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    losses = {}
    for ranks in 1, 2:
        *epochs, last_line = run_example("train_jax.py", ranks, "--save", tmp_path / str(ranks))
        assert float(re.fullmatch(r".*held-out accuracy (.*)%", last_line)[1]) > 95
        losses[ranks] = [float(re.search(r"loss (.*),", line)[1]) for line in epochs]
    assert losses[2] == pytest.approx(losses[1], abs=2e-4)
    alone, first, second = (np.load(tmp_path / f"{name}.npy") for name in ("1-0", "2-0", "2-1"))
    assert first.tobytes() == second.tobytes()
    assert first == pytest.approx(alone, abs=1e-4)


@pytest.mark.slow
def test_training_ends_at_the_same_weights_on_any_number_of_ranks(tmp_path):
    weights = []
    for ranks in 1, 2, 3, 4:
        path = tmp_path / f"{ranks}.npz"
        last_line = run_example("train_digits.py", ranks, "--save", path)[-1]
        assert float(re.fullmatch(r".*held-out accuracy (.*)%", last_line)[1]) > 95
        weights.append(load_weights(path))
    for other in weights[1:]:
        assert other == pytest.approx(weights[0], abs=1e-9)


@pytest.mark.slow
def test_elastic_training_ends_where_undisturbed_training_does(tmp_path):
    calm, elastic = tmp_path / "calm.npz", tmp_path / "elastic.npz"
    run_example("train_digits.py", 1, "--save", calm)
    done = aiocoll_command("run", "-n", 3, "--keep-going", ROOT / "examples/elastic.py", "--save", elastic)
    assert done.returncode == 128 + 9, done.stderr  # the job goes on, but the kill is still reported
    assert "Traceback" not in done.stderr
    assert re.findall(r"going on with (\d) ranks", done.stdout) == ["2", "3"]
    assert load_weights(elastic) == pytest.approx(load_weights(calm), abs=1e-9)


@pytest.mark.slow
def test_int8_trains_to_the_same_accuracy_on_fewer_bytes():
    flags = "--mbits 1000 --hidden 128 --epochs 10"
    with Cluster(0):  # or skip
        output = subprocess.check_output(
            [sys.executable, ROOT / "examples/train_compressed.py", *flags.split()], text=True
        )
    exact, int8 = np.array(re.findall(r"accuracy (.*)% in .* s, (.*) MB sent", output), float)
    assert exact[0] > 94
    assert abs(exact[0] - int8[0]) <= 0.5
    assert exact[1] > 3.5 * int8[1]


def test_the_readme_shows_the_first_example_and_every_page():
    readme = (ROOT / "README.md").read_text()
    assert (ROOT / "examples/hello.py").read_text().partition("\n")[2] in readme
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []
