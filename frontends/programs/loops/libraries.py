"""A loop in a library's own code, which floodmark has not compiled. A few of its rounds stand for all."""

from collections.abc import Iterable
from typing import Any

from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.programs.code.script import place_of
from floodmark.frontends.programs.loops.course import Loops
from floodmark.frontends.programs.loops.piles import Piles
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.programs.values.arrays import LEDGER
from floodmark.frontends.syntax.branches import Branch, Leaf

_TO_TELL_A_PILE = 3  # rounds


class LibraryLoop:
    """The program's own code in it, such as a callback, may keep results or test a counter. Then more rounds run."""

    def __init__(self, loops: Loops, least: int, holders: Iterable[object] = (), runs_last: bool = False) -> None:
        """The lists that `holders` have are left as long as all rounds would have made them."""
        self._loops, self._follower, self._least, self._runs_last = loops, loops.follower, least, runs_last
        self._holders, self._lengths = list(holders), dict[int, int]()
        self._piles, self._held, self._done = Piles(set()), 0, 0
        self._operands: dict[Leaf, object] = {leaf: leaf.operands for leaf in loops.code.leaves.values()}
        self._tested: set[Leaf] = set()
        self._moving: set[Branch] = set()
        self._mark = self._follower.mark_round()
        self._growing_lists()

    def end_round(self, left: int) -> int:
        """Returns how many of the rounds that are left are to be skipped now."""
        follower = self._follower
        follower.finish_step()
        held, mark = [*follower.held(), *LEDGER.alive()], self._mark
        self._piles.observe(None, held)
        lists, self._done, self._mark = self._growing_lists(), self._done + 1, follower.mark_round()
        keeps = (self._done > 1 and len(held) > self._held) or bool(lists) or any(x.count > 1 for x in held)
        self._held = len(held)
        self._note_tests()
        self._least = max(self._least, _TO_TELL_A_PILE * keeps, 2 * bool(self._tested))
        if not left:
            follower.begin_sequel()
        if not left or self._done < self._least or self._turn_tests():
            return 0
        skipped = left - (self._runs_last or keeps or bool(self._tested))
        self._piles.skip(None, skipped)
        self._piles.write()
        for entries, each in lists:
            entries += entries[-each:] * skipped
        follower.repeat_round(mark, skipped)
        if (size := (each := self._piles.each_round(None)) * (self._done + left)) >= MIB:
            sentence = f"Each round of the loop at {current_place()} keeps {format_bytes(each)} more."
            follower.stages.note_pile(current_place(), size, f"{sentence} That adds up to {format_bytes(size)}.")
        return skipped

    def _growing_lists(self) -> list[tuple[list[Any], int]]:
        tables = (x if isinstance(x, list) else list(vars(x).values()) for x in self._holders)
        lists = {id(x): x for table in tables for x in table if type(x) is list}
        before, self._lengths = self._lengths, {key: len(x) for key, x in lists.items()}
        return [(x, len(x) - before[key]) for key, x in lists.items() if len(x) > before.get(key, len(x))]

    def _note_tests(self) -> None:
        for leaf in list(self._loops.code.leaves.values()):
            before, self._operands[leaf] = self._operands.get(leaf), leaf.operands
            if leaf.operands is not None and leaf.operands is not before and leaf not in self._loops.decisions.guessed:
                self._moving |= {leaf.branch} if leaf in self._tested and leaf.operands != before else set()
                self._tested.add(leaf)

    def _turn_tests(self) -> bool:
        """Those of a counter, with a side that has not run and could need more."""
        decisions = self._loops.decisions
        untaken = {x for x in self._moving for side in {False, True} - x.taken if decisions.is_costly(x, side)}
        for branch in (untaken := untaken - decisions.to_turn):
            self._follower.stages.assume(f"The test at {place_of(branch.node)} is taken to turn in some round.")
            self._least = self._done + 2  # the round after it starts with what that one has made
        decisions.to_turn |= untaken
        return bool(untaken)
