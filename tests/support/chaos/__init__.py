"""Random programs of calls and faults, played on the simulated network or by real processes.

program     what a seed makes: rounds of calls, with faults and disasters
player      a rank's way through the rounds: `part` makes each call, `blocking` adapts ranks with no await
journal     what the ranks write down
verdict     the checks, which read the journal
simulated   the stage on the simulated network
processes   the stage on real processes, each of which runs `worker`
seeds       which seeds to play, and the command that repeats one
planted     faults in the product, which show that each check can fail
"""
