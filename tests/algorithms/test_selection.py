"""Names, settings, `auto`, and users' own algorithms."""

import re
from pathlib import Path

import numpy as np
import pytest

from aiocoll.algorithms import names, register
from aiocoll.algorithms._registry import ALGORITHMS, PARAMETERS
from aiocoll.algorithms._selection import AUTO, Rule, Situation, choose

MANUAL = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text()
SMALL = Situation(nbytes=8, ranks=4, hosts=1)


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    for collective, known in ALGORITHMS.items():
        monkeypatch.setitem(ALGORITHMS, collective, dict(known))


async def nothing(group, buf):
    pass


def test_auto_always_has_an_answer():
    assert AUTO.keys() == ALGORITHMS.keys() == PARAMETERS.keys()
    for collective, rules in AUTO.items():
        assert {rule.algorithm for rule in rules} <= set(names(collective))
        assert rules[-1] == Rule(rules[-1].algorithm)


def test_among_few_ranks_auto_is_hierarchical_only_where_hosts_hold_several():
    chosen = [choose("allreduce", "auto", Situation(1 << 26, 8, hosts)).name for hosts in (1, 2, 7, 8)]
    assert [name == "hierarchical" for name in chosen] == [False, True, True, False]


@pytest.mark.parametrize("typed", ["Ring_Chunked", " ring-chunked\n", "ring chunked"])
def test_names_as_people_type_them(typed):
    assert choose("allreduce", typed, SMALL).name == "ring_chunked"


@pytest.mark.parametrize(("algorithm", "kind"), [("rign", ValueError), ("", ValueError), (None, TypeError)])
def test_an_unknown_algorithm_lists_the_known_ones(algorithm, kind):
    with pytest.raises(kind, match="choose from auto, ring, bruck, direct"):
        choose("allgather", algorithm, SMALL)


@pytest.mark.parametrize(("base", "shown"), [(None, 2), (3, 3), (np.int8(4), 4)])
def test_the_base_is_in_the_name(base, shown):
    assert choose("allreduce", "bcube", SMALL, base=base).name == f"bcube(base={shown})"


@pytest.mark.parametrize(
    ("base", "kind"),
    [
        (1, ValueError),
        (-2, ValueError),
        (10**30, ValueError),
        (2.0, TypeError),
        (True, TypeError),
        ("3", TypeError),
        (np.arange(2), TypeError),
        (np.timedelta64(3, "ns"), TypeError),
    ],
)
def test_a_bad_base(base, kind):
    with pytest.raises(kind, match=re.escape(f"base={base!r}")):
        choose("allreduce", "bcube", SMALL, base=base)


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_a_base_is_never_ignored(algorithm):
    assert choose("allreduce", algorithm, SMALL, base=None) == choose("allreduce", algorithm, SMALL)
    with pytest.raises(ValueError, match=r"base=3 means nothing .* or pass algorithm='bcube'"):
        choose("allreduce", algorithm, SMALL, base=3)


def test_a_registered_algorithm_can_be_chosen():
    assert register("Scan", "My-Own")(nothing) is nothing
    assert names("scan")[-1] == "my_own"
    assert choose("scan", "my_own", SMALL).run is nothing
    assert "my_own" not in names("allreduce")


def test_a_program_that_registered_shared_keeps_its_own_and_auto_keeps_ours():
    ours = choose("allreduce", "auto", SMALL._replace(shared=True))
    register("allreduce", ours.name)(nothing)
    theirs = choose("allreduce", ours.name, SMALL)
    assert (theirs.run, theirs.name) == (nothing, "shared_one_shot(registered)")
    assert choose("allreduce", "auto", SMALL._replace(shared=True)) == ours
    with pytest.raises(ValueError, match="is taken"):
        register("allreduce", ours.name)(nothing)


@pytest.mark.parametrize(
    ("collective", "name", "function", "kind", "text"),
    [
        ("allreduce", "Ring", nothing, ValueError, "'Ring' is taken for allreduce"),
        ("allreduce", "auto", nothing, ValueError, "'auto' is taken"),
        ("allreduce", "a(b)", nothing, ValueError, "letters, digits and underscores"),
        ("allreduce", "", nothing, ValueError, "letters, digits and underscores"),
        ("allreduce", nothing, nothing, TypeError, "not a string"),
        ("all_reduce", "mine", nothing, ValueError, "choose from allreduce, reduce_scatter"),
        (None, "mine", nothing, TypeError, "choose from allreduce"),
        ("allreduce", "mine", lambda group, buf: None, TypeError, "not an async function"),
        ("reduce", "mine", nothing, TypeError, "async def f(group, src, dst, root)"),
    ],
)
def test_a_bad_registration(collective, name, function, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        register(collective, name)(function)
    assert not any("mine" in known for known in ALGORITHMS.values())


def test_the_manual_lists_every_algorithm_and_signature():
    listed = re.findall(r"^\| (\w+) \| `(\w+)` \|", MANUAL.partition("## How `auto`")[0], re.MULTILINE)
    assert listed == [(collective, name) for collective in ALGORITHMS for name in names(collective)]
    for collective, parameters in PARAMETERS.items():
        assert f"| {collective} | `({', '.join(parameters)})` |" in MANUAL


def test_the_manual_has_the_rules_of_auto():
    def row(collective, rule):
        limit = f"{rule.max_bytes // 1024} KiB" if rule.max_bytes < np.inf else "any"
        ranks = rule.max_ranks if rule.max_ranks < np.inf else "any"
        marks = ["crowded"] * rule.crowded + ["shared memory"] * rule.shared
        layout = ", ".join(marks) or rule.layout or "any"
        return f"| {collective} | {limit} | {ranks} | {layout} | `{rule.algorithm}` |"

    table = "\n".join(row(collective, rule) for collective, rules in AUTO.items() for rule in rules)
    assert f"--- |\n{table}\n\n" in MANUAL, f"the table should be:\n{table}"


def test_the_manuals_algorithm_runs(capsys):
    exec(re.search(r"## Your own algorithm.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "[6. 6. 6.]\n" * 4
