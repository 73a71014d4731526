import dataclasses
import json
import os
import pty
import subprocess
from functools import reduce

import numpy as np
import pytest
from click.testing import CliRunner

from aiocoll.cli import main
from aiocoll.cli._bench import _sizes, _types_and_ops
from aiocoll.cli._bench.workloads import DTYPES, OPS, WORKLOADS, Case
from support.commands import AIOCOLL, aiocoll_command

QUICK = "--iters", "3", "-w", "1"
LONE_RANK = {"AIOCOLL_RANK": "0", "AIOCOLL_SIZE": "1"}


def rows_of(output):
    return [line.split() for line in output.splitlines() if "#" not in line]


@pytest.mark.slow
def test_table_and_json_agree_with_nccl_tests_definitions(tmp_path):
    path = tmp_path / "out.json"
    done = aiocoll_command(
        "bench", "allreduce", "-n", 3, "-b", 8, "-e", "512K", "-f", 256, "--time", "10ms", "--json", path
    )
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(path.read_text())
    assert (report["ranks"], report["transports"]) == (3, ["shm"])
    assert [row["size"] for row in report["rows"]] == [8, 2048, 524288]
    for row, printed in zip(report["rows"], rows_of(done.stdout), strict=True):
        assert printed[:5] == [
            str(row["size"]),
            str(row["size"] // 4),
            "float32",
            "sum",
            f"{row['time_us']:.2f}",
        ]
        assert row["algbw_gb_per_s"] == pytest.approx(row["size"] / row["time_us"] / 1e3)
        assert row["busbw_gb_per_s"] == pytest.approx(row["algbw_gb_per_s"] * 4 / 3)
        assert 0 < row["p50_us"] <= row["p99_us"]
        assert (row["wrong"], printed[-1]) == (0, "0")


@pytest.mark.slow
def test_every_type_and_reduction_verifies():
    done = aiocoll_command(
        "bench", "allreduce", "-n", 3, "-b", "4K", "-e", "4K", "-d", "all", "-o", "all", *QUICK
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [row[-1] for row in rows_of(done.stdout)] == ["0"] * len(_types_and_ops("all", "all"))


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["barrier", "broadcast", "sendrecv"])
def test_joins_the_job_of_a_launcher(collective):
    bench = "bench", collective, "-b", "1k", "-e", "1k", "-r", 1, "--transport", "tcp", *QUICK
    done = aiocoll_command("run", "-n", 2, "-m", "aiocoll", *bench)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"[0] # {collective}, 2 ranks, tcp transport\n")
    assert [row[-1] for row in rows_of(done.stdout)] == ["0" if WORKLOADS[collective].has_data else "-"]


def test_wrong_results_are_counted_and_fail_the_command(monkeypatch):
    def faulty(ctx, case):
        trial = honest.prepare(ctx, case)

        async def call():
            await trial.call()
            trial.output[[0, -1]] += 1

        return dataclasses.replace(trial, call=call)

    honest = WORKLOADS["allreduce"]
    monkeypatch.setitem(WORKLOADS, "allreduce", dataclasses.replace(honest, prepare=faulty))
    result = CliRunner().invoke(main, ["bench", "allreduce", "-b", "1M", "-e", "1M", *QUICK], env=LONE_RANK)
    assert result.exit_code == 1
    assert rows_of(result.stdout)[0][-1] == "2"
    assert "2 elements were wrong" in result.stderr


@pytest.mark.parametrize(("flags", "fresh_inputs"), [([], 4), (["--rewrite", "0"], 1)])
def test_the_input_is_rewritten_before_each_call(flags, fresh_inputs, monkeypatch):
    def spoiling(ctx, case):
        trial = honest.prepare(ctx, case)

        async def call():
            inputs.append(np.array_equal(trial.input, np.resize(trial.values, case.count)))
            trial.input[...] = -1

        return dataclasses.replace(trial, call=call)

    honest, inputs = WORKLOADS["allreduce"], []
    monkeypatch.setitem(WORKLOADS, "allreduce", dataclasses.replace(honest, prepare=spoiling))
    arguments = ["bench", "-b", "1M", "-e", "1M", "-c", "0", *QUICK, *flags]
    assert CliRunner().invoke(main, arguments, env=LONE_RANK).exit_code == 0
    assert (len(inputs), sum(inputs)) == (4, fresh_inputs)


@pytest.mark.parametrize("collective", [[], ["All_Reduce"]])
def test_flags_as_people_type_them(collective, tmp_path):
    flags = ["-e", "8", "-d", "BF16", "--json=~/a b.json", *QUICK]
    result = CliRunner().invoke(main, ["bench", *collective, *flags], env=LONE_RANK | {"HOME": str(tmp_path)})
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "a b.json").read_text())
    assert (report["collective"], report["rows"][0]["type"]) == ("allreduce", "bfloat16")
    # Scripts read these, so none may go or change.
    assert " ".join(report) == "collective ranks transports device gpu_routes algorithm root rows"
    assert " ".join(report["rows"][0]) == (
        "size count type op iterations time_us p50_us p99_us algbw_gb_per_s busbw_gb_per_s wrong"
    )


@pytest.mark.slow
def test_only_rank_0_needs_the_folder_of_the_report(tmp_path):
    (tmp_path / "0/out").mkdir(parents=True)
    (tmp_path / "1").mkdir()
    bench = *AIOCOLL, "bench", "barrier", "--json", "out/rows.json", *QUICK
    in_own_folder = "sh", "-c", 'cd $AIOCOLL_RANK && exec "$@"', "-"
    done = aiocoll_command("run", "-n", 2, "--no-python", *in_own_folder, *bench, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads((tmp_path / "0/out/rows.json").read_text())["ranks"] == 2


def test_plot(tmp_path):
    flags = ["-e", "32", "--plot", str(tmp_path / "plot.svg"), *QUICK]
    assert CliRunner().invoke(main, ["bench", *flags], env=LONE_RANK).exit_code == 0
    assert "bus bandwidth, GB/s" in (tmp_path / "plot.svg").read_text()


def test_values_differ_by_rank_and_index_and_reduce_alike_in_any_order():
    for dtype, op in _types_and_ops("all", "all"):
        case = Case(100, DTYPES[dtype], op, 0, "auto")
        values = [case.values(rank, 9) for rank in range(9)]
        assert len({each.tobytes() for each in values}) == 9
        assert all((each != each[0]).any() for each in values)
        assert np.array_equal(reduce(OPS[op][0], values), reduce(OPS[op][0], values[::-1]))


@pytest.mark.slow
def test_progress_bar_is_drawn_on_a_terminal():
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as drawn, open(terminal, "wb") as stderr:
        command = [*AIOCOLL, "bench", "allreduce", "-n", "1", "-e", "16", *QUICK]
        table = subprocess.check_output(
            command, stderr=stderr, text=True, env={**os.environ, "TERM": "xterm"}
        )
        os.set_blocking(screen, False)
        assert b"1/2" in drawn.read()
    assert [row[0] for row in rows_of(table)] == ["8", "16"]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ((8, 70, None, None), [8, 16, 32, 64]),
        ((0, 4, 2, None), [0, 1, 2, 4]),
        ((100, 300, 1.5, None), [100, 150, 225]),
        ((0, 20, None, 10), [0, 10, 20]),
        ((2**30, None, None, None), [2**30]),
    ],
)
def test_sizes(flags, sizes):
    assert _sizes(*flags) == sizes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b lots", "'lots' is not a size"),
        ("-b 2M -e 1M", "-b 2097152 is above -e 1048576"),
        ("-f 1", "give a factor above 1"),
        ("-f nan", "give a factor above 1"),
        ("-f 2 -i 1K", "exclude each other"),
        ("-i 1", "more than 10000 sizes"),
        ("-e 1000T", "do not fit"),
        ("-d int8 -o avg", "-o avg is not defined for -d int8"),
        ("-d int8 -o mean", "-o mean is not defined for -d int8"),
        ("--json /no/such/folder/out.json", "not in a folder"),
        ("--json --check", "'--check' is not a file's name"),
        ("--plot plot.txt", "must end in one of .png"),
        ("-n two", "'two' is not a valid whole number"),
    ],
)
def test_bad_flags_are_explained(flags, message):
    result = CliRunner().invoke(main, ["bench", "allreduce", *flags.split()])
    assert result.exit_code == 2
    assert message in result.stderr
