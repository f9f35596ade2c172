"""Cuts a program's loops short once their rounds repeat the same steps."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from floodmark.analyzer.graph.ops import Tensor
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.specs import elements
from floodmark.frontends.tracing.streams import MOST_BATCHES, MOST_SECONDS, is_regular, length_of

# In ops followed. A loop that costs less runs to its end, so that the lines after it find all that it collected.
_WORK_FOR_LIKE_ROUNDS, _MOST_WORK = 8_000, 150_000
_LIKE_ROUNDS = 2
_SHORT_LIST = 32  # its items may be settings, each of which deserves a round


class Loops:
    """The compiled program calls `rounds` for each `for`, and `goes_on` for each test of a `while`."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self._stages = follower, follower.stages
        self._work: Counter[Place] = Counter()  # a nested loop has one budget for all its runs
        self._skimmed: set[Place] = set()

    def start(self, place: tuple[str, int]) -> "_Run":
        return _Run(self._follower, Place(*place), self._work)

    def rounds(self, iterable: Iterable[Any], place: tuple[str, int], tested: Callable[[], Any]) -> Iterator[Any]:
        """`tested` gives the numbers in the loop's conditions."""
        run, items, largest, stages = self.start(place), iter(iterable), 0, self._stages
        is_short = isinstance(iterable, list | tuple | dict) and len(iterable) <= _SHORT_LIST
        for position, item in enumerate(items):
            steps = stages.steps
            yield item
            if stages.steps != steps and not is_short:
                largest = max(largest, elements(item))
                if not run.goes_on(True):
                    yield from self._skim(run, iterable, items, position + 1, largest, _telling(tested))
                    return

    def _skim(
        self, run: "_Run", iterable: object, items: Iterator[Any], done: int, largest: int, telling: set[int]
    ) -> Iterator[Any]:
        """Of the remaining items: the last, those at which a condition may turn, and any that is larger than before."""
        length, pile = length_of(iterable), run.pile()
        if isinstance(iterable, range):
            rest = iterable[done:]
            yield from sorted({*(number for number in telling if number in rest), *rest[-1:]}, reverse=rest.step < 0)
        elif run.place not in self._skimmed and not (is_regular(iterable) and not telling):
            self._skimmed.add(run.place)
            deadline, position, most = time.monotonic() + MOST_SECONDS, done - 1, self._stages.work + _MOST_WORK
            best: list[Any] = []
            for position, item in enumerate(islice(items, MOST_BATCHES), start=done):
                if elements(item) > largest:
                    best, largest = [item], elements(item)
                elif position in telling and self._stages.work < most:
                    paused = time.monotonic()
                    yield item
                    deadline += time.monotonic() - paused
                if time.monotonic() > deadline:
                    break
            else:
                length = length or (position + 1 if position + 1 < done + MOST_BATCHES else None)
            yield from best
            if length != position + 1 and not is_regular(iterable):
                self._stages.warn(
                    f"Only {position + 1:,} rounds of the loop at {run.place} were looked at. "
                    "If a later batch is larger, it needs more memory."
                )
        run.cut(length and length - done, pile)


class _Run:
    """One run of one loop."""

    def __init__(self, follower: Follower, place: Place, work: Counter[Place]) -> None:
        self.place, self._follower, self._stages, self._work = place, follower, follower.stages, work
        self._before = self._stages.steps, self._stages.work, self._stages.distinct
        self._like_rounds = 0
        self._held: list[int] = []

    def goes_on(self, wanted: object) -> bool:
        """Called between rounds."""
        stages, (steps, work, distinct) = self._stages, self._before
        if not wanted or stages.steps == steps or not self._follower.is_between_steps:
            return bool(wanted)
        self._follower.finish_step()
        self._before = stages.steps, stages.work, stages.distinct
        self._work[self.place] += stages.work - work
        self._like_rounds = self._like_rounds + 1 if stages.distinct == distinct else 0
        self._held = [*self._held[-2:], sum(tensor.nbytes for tensor in self._follower.leftovers())]
        is_alike = self._like_rounds >= _LIKE_ROUNDS
        return self._work[self.place] < (_WORK_FOR_LIKE_ROUNDS if is_alike else _MOST_WORK) or len(self._held) < 3

    def test(self, wanted: object) -> bool:
        """For a `while`."""
        if not (goes_on := self.goes_on(wanted)) and wanted:
            self.cut(None, self.pile())
        return goes_on

    def pile(self) -> int:
        """The bytes of tensors that each round leaves behind."""
        first, second, third = self._held
        return max(min(third - second, second - first), 0)

    def cut(self, skipped: int | None, pile: int) -> None:
        stages = self._stages
        self._follower.finish_step()
        if skipped == 0:
            return
        self._follower.begin_dry_run()
        if self._like_rounds < _LIKE_ROUNDS:
            stages.warn(
                f"The loop at {self.place} was cut short while its steps still differed. Later ones may be larger."
            )
        elif not stages.is_history:
            stages.assumptions[f"The loop at {self.place} was cut short, since its rounds run the same steps."] = None
        if pile and skipped:
            name = f"what the other rounds of the loop at {self.place} keep"
            for recorded in stages.latest:
                recorded.held.append(Tensor(name, (pile,), "uint8", "activations", count=skipped, role="earlier"))
        elif pile > 1024:
            stages.warn(
                f"Each round of the loop at {self.place} keeps {pile:,} more bytes. Later rounds are not counted."
            )


def _telling(tested: Callable[[], Any]) -> set[int]:
    """Each number with its neighbours: `step % 1000 == 0` turns at 1000, and `(step + 1) % 1000 == 0` at 999."""
    numbers: set[int] = set()
    for getter in tested():
        try:
            number = getter()
        except (NameError, AttributeError):
            continue
        if type(number) is int and number > 1:
            numbers.update((number - 1, number, number + 1))
    return numbers
