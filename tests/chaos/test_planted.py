"""Each check fails under a fault in the product, no other check does, and none does without the fault."""

import contextlib
from functools import partial

import pytest

from support.chaos import processes, simulated
from support.chaos.planted import PLANTS, planted
from support.chaos.verdict import CHECKS


def plants_for(stage):
    return [name for name, plant in PLANTS.items() if stage in plant.stages]


def failed_checks(verdict):
    return {violation.check for violation in verdict.violations}


@pytest.fixture(scope="module")
def play():
    with processes.supervisor() as play:
        yield play


@pytest.mark.parametrize(
    ("stage", "absent"), [("simulated", {"descriptor", "leftover"}), ("processes", {"delay", "split brain"})]
)
def test_every_check_has_a_plant(stage, absent):
    assert {PLANTS[name].check for name in plants_for(stage)} == CHECKS.keys() - absent


@pytest.mark.parametrize("name", plants_for("simulated"))
def test_on_the_simulated_network(name):
    plant = PLANTS[name]
    assert simulated.play(plant.program).violations == []
    with planted(name):
        assert failed_checks(simulated.play(plant.program)) == {plant.check}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", plants_for("processes"))
def test_on_processes(play, name):
    plant = PLANTS[name]
    patience = 1 if plant.check == "hang" else processes.PATIENCE
    assert play(plant.program, contextlib.nullcontext).violations == []
    assert failed_checks(play(plant.program, partial(planted, name), patience)) == {plant.check}
