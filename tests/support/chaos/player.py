"""One member's way through a program, by the public API alone.

Its stage has `now()`, `note(entry)` for the journal, `begin(number, ctx)` to set off a round's
disasters, and `compute(seconds)`.
"""

import asyncio
import random
import traceback

import numpy as np

import aiocoll
from support.chaos.journal import LAST, Agreed, Called, Finished, Lost, Regrouped, TurnedAway, Violation
from support.chaos.part import CallError, NotRefusedError, Part, is_poisoned, poison
from support.chaos.program import TAGS


async def _all_of(coroutines):
    """As `gather`, but it leaves nothing running when it raises."""
    results = await asyncio.gather(*coroutines, return_exceptions=True)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results


class Player:
    def __init__(self, stage, program, member, ctx, members):
        self.stage, self.program, self.member = stage, program, member
        self.ctx, self.members = ctx, tuple(members)
        self.rng = random.Random(f"{program.seed} {member}")
        self.released = []

    def note(self, entry, *fields):
        self.stage.note(entry(self.member, self.members, *fields))

    def violate(self, check, text):
        self.stage.note(Violation(check, f"member {self.member} of {self.members}: {text}"))

    async def play(self, first_round=0):
        try:
            for number, round_ in list(enumerate(self.program.rounds))[first_round:]:
                await self.play_round(number, round_)
                if self.member in round_.victims:
                    await asyncio.Future()  # however late the signal is, it must find its victim
            await self.agree(LAST, True)
            self.note(Finished, self.stage.now())
        except aiocoll.PeerLostError as error:
            self.note(TurnedAway, str(error), self.stage.now())
        finally:
            await self.ctx.close()

    def check_released(self):
        for step, array in self.released:
            if not is_poisoned(array):
                self.violate("release", f"a buffer was written after the end of {step}")

    async def play_round(self, number, round_):
        self.stage.begin(number, self.ctx)
        alone = len(round_.steps) == 1
        answers = await _all_of(self.play_lane(number, *lane, alone) for lane in round_.lanes.items())
        if round_.has_bad_tag and not round_.ending:
            await _all_of(self.agree((number, "realign", tag), True, tag) for tag in TAGS)
        if round_.refused:
            await self.play_part(Part(self, self.ctx, 0, round_.refused))
        if round_.ending == "grow":
            await self.regroup((number, "grow"), self.ctx.grow(1, 1))
        elif round_.ending == "exclude" and round_.outcast in self.members:
            self.stage.note(Lost(round_.outcast, "excluded", self.stage.now()))
            await self.regroup((number, "exclude"), self.ctx.shrink([self.members.index(round_.outcast)]))
        elif round_.ending or not (all(answers) or await self.agree((number,), True, "roll call")):
            await self.regroup((number, "shrink"), self.ctx.shrink())

    async def play_lane(self, number, tag, steps, alone):
        await asyncio.sleep(self.rng.expovariate(2000))
        for step in steps:
            if step.fault == "timeout" and (step.culprit + 1) % self.ctx.size == self.ctx.rank:
                await asyncio.sleep(step.delay * self.rng.choice([0.9, 1, 1.1, 10, 100]))
        # Only a lane's last call can be waited for without holding up the start of another.
        waits = self.rng.choice([None, *["wait_here" if alone else "wait_in_thread"] * 2])
        parts = [Part(self, self.ctx, tag, step, waits if step is steps[-1] else None) for step in steps]
        return await self.agree((number, tag), all(await _all_of(map(self.play_part, parts))), tag)

    async def play_part(self, part):
        """Returns whether the call succeeded here."""
        if part.fault == "skip":
            return False
        began, error = self.stage.now(), None
        try:
            await part.play()
        except CallError as failure:
            error = failure.error
        except NotRefusedError as failure:
            self.violate("refusal", f"{failure} in {part.step}")
        except Exception:
            self.violate("value", f"{part.step}\n{traceback.format_exc()}")
        if not all(np.array_equal(array, content) for array, content in part.inputs):
            self.violate("input", f"an input was changed by {part.step}")
        for array in part.buffers:
            poison(array)
            self.released.append((part.step, array))
        if error is None:
            self.note(Called, part.step, began, self.stage.now(), "right")
        else:
            blamed = tuple(error.ranks) if isinstance(error, aiocoll.PeerLostError) else ()
            self.note(Called, part.step, began, self.stage.now(), type(error).__name__, str(error), blamed)
        return error is None

    async def linger(self):
        """Between the start of a call and its await: nothing, other tasks, or work that blocks the loop."""
        match self.rng.randrange(8):
            case 0:
                self.stage.compute(self.rng.expovariate(1000))
            case 1:
                await asyncio.sleep(self.rng.expovariate(1000))
            case 2 | 3:
                await asyncio.sleep(0)

    async def agree(self, question, vote, tag=0):
        answer = await self.ctx.agree(vote, tag)
        self.note(Agreed, question, vote, answer, self.stage.now())
        return answer

    async def regroup(self, question, making):
        old, self.ctx = self.ctx, await making
        joiner = self.program.size
        members = tuple(joiner if rank is None else self.members[rank] for rank in self.ctx.parent_ranks)
        self.note(Regrouped, question, members, self.stage.now())
        self.members = members
        await old.close()
