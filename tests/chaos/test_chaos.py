import signal

import pytest

from support.chaos import processes, program, simulated
from support.chaos.seeds import PROCESSES, SIMULATED


@pytest.mark.timeout(300)
@pytest.mark.parametrize("batch", list(SIMULATED.batches()))
def test_simulated_chaos(batch):
    outcomes = SIMULATED.check(batch, lambda seed: simulated.play(program.for_simulation(seed)))
    if len(batch) == SIMULATED.batch:
        expected = {
            "right",
            "shrink",
            "killed",
            "AbortedError",
            "MismatchError",
            "PeerLostError",
            "DataLostError",
        }
        assert outcomes.keys() >= expected, "the programs were too tame to show anything"


@pytest.mark.timeout(600)  # the supervisor tells of a hang sooner, and says more
@pytest.mark.parametrize("batch", list(PROCESSES.batches()))
def test_chaos_on_processes(batch):
    with processes.supervisor() as play:
        PROCESSES.check(batch, lambda seed: play(program.for_processes(seed)))


@pytest.mark.parametrize(
    ("seeds", "make"), [(SIMULATED, program.for_simulation), (PROCESSES, program.for_processes)]
)
def test_the_default_seeds_have_every_call_fault_and_disaster(seeds, make):
    programs = [make(seed) for seed in range(seeds.default)]
    assert programs[-1] == make(seeds.default - 1)
    rounds = [round_ for each in programs for round_ in each.rounds]
    steps = [step for round_ in rounds for step in round_.steps]
    assert {step.case.call for step in steps if not step.fault} == program.FAULTS.keys()
    assert {step.fault for step in steps} == {None, "bad tag"}.union(*program.FAULTS.values())
    assert {round_.refused.case.call for round_ in rounds if round_.refused} >= {"agree", "shrink"}
    assert any(step.case.replicas > 1 for step in steps)
    assert any(True in step.case.shared for step in steps)
    assert {step.case.algorithm for step in steps} >= {"shared", "shared_one_shot", "shared_two_shot"}
    signals = {each.number for round_ in rounds for each in round_.signals}
    assert signals == {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}
    assert {round_.ending for round_ in rounds} >= {"shrink", "exclude"}
    assert any(round_.resets for round_ in rounds)
    assert any(round_.partition and round_.partition.deaf_to for round_ in rounds)
    if seeds is SIMULATED:
        assert any(round_.partition and not round_.partition.deaf_to for round_ in rounds)
    else:
        assert any(round_.ending == "grow" for round_ in rounds)
        assert {each.size for each in programs} == {3, 4, 5, 6}
        assert {each.settings["transport"] for each in programs} == {"shm", "tcp", "auto"}
        assert any(0 < len(each.blocking) < each.size for each in programs)
