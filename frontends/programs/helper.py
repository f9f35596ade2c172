"""What a compiled program calls, under the name __floodmark__."""

import ast
import random
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

from floodmark.frontends.absent.values import Absent, has_absent
from floodmark.frontends.programs.absent.branches import AbsentBranches
from floodmark.frontends.programs.absent.calls import AbsentCalls
from floodmark.frontends.programs.absent.statements import GUARDS, Statements
from floodmark.frontends.programs.absent.world import ProgramAbsences
from floodmark.frontends.programs.code.crossing import Crossing, Sliced, is_builtin, is_own_function
from floodmark.frontends.programs.code.decisions import Decisions
from floodmark.frontends.programs.code.passive import Passive
from floodmark.frontends.programs.code.script import Code, takes_a_result
from floodmark.frontends.programs.code.sizes import Sizes
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.loops.course import Loops
from floodmark.frontends.programs.loops.rounds import rounds, start
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.old_keras import OldKeras
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.syntax.effects import Effect
from floodmark.frontends.tracing.user_code import describe

# A real run meets these too.
_EXPECTED = StopIteration, OSError, ImportError, EOFError, KeyboardInterrupt, SystemExit, GeneratorExit
_MOST_DRAWS = 100  # at one line, with no step between them
_EXPECTED_NAMES = "OutOfRangeError", "Empty"


class Helper:
    run_by_name: Callable[[str, bool], None]  # a model of a library, where the backend has one that loads them so

    def __init__(self, code: Code, follower: Follower, job: Job) -> None:
        self._code, self._follower, self._stages = code, follower, follower.stages
        self.absences, self.old_keras = ProgramAbsences(code, follower, job.sizes), OldKeras()
        self._absent_calls = AbsentCalls(self.absences)
        self.decisions = Decisions(code, follower, job.turns, AbsentBranches(self.absences, job.turns))
        self.sizes = Sizes(job.sizes)
        self._crossing, self.loops = Crossing(follower, self.decisions), Loops(code, follower, self.decisions)
        self._statements = Statements(self.absences, self.old_keras, self.loops.draws.lengths)
        self._draws = Counter[tuple[int, int]]()
        # Bound here, since the program calls them at every turn.
        self.begin_leaf, self.operand, self.leaf = (
            self.decisions.begin_leaf,
            self.decisions.operand,
            self.decisions.leaf,
        )
        self.test, self.rejoin, self.switch = self.decisions.test, self.decisions.rejoin, self.decisions.switch
        self.forward = follower.as_call
        self.rounds, self.start = partial(rounds, self.loops), partial(start, self.loops)
        self.entry, self.constant = self._crossing.entry, self.sizes.constant
        self.causes, self.old = self.absences.causes, self.old_keras.old
        for name in GUARDS:
            setattr(self, name, getattr(self._statements, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Passive, ()

    def callee(self, site: int, function: Any) -> object:
        """Before the first step no value is unknown, unless one of this call's arguments runs that step."""
        code, node = self._code, self._code.sites[site]
        code.called.add(site)
        if isinstance(function, Absent):
            return function
        if site in code.draws and code.flow.becomes_a_size(node, code.set_at(sys._getframe(1))):
            return partial(self._draw_largest, site, function)
        through = function
        if self._stages.steps or site in code.around_steps:
            through = self.loops.draws.next if function is next else self._crossing.callee(node, function)
        if is_own_function(function):
            return through
        if site in code.maybe_old:
            through = self.old_keras.calling(node, function, through)
        if maker := self.absences.maker_of(function):
            return partial(maker, function)
        is_watched = self.causes or (site in code.inner_calls and (not is_builtin(function) or takes_a_result(node)))
        return partial(self._absent_calls.call, node, function, through) if is_watched else through

    def _draw_largest(self, site: int, draw: Any, /, *given: Any) -> object:
        """A real run may draw any, whatever this one does. Code that draws until it gets another must end too."""
        if has_absent([self.absences.as_seen(x) for x in given]):
            return self._absent_calls.call(self._code.sites[site], draw, draw, *given)
        self._draws[site, self._stages.steps] += 1
        drawn, is_choice = draw(*given), draw.__name__ == "choice"
        is_index = is_choice and isinstance(given[0], Integral)
        if is_index or not isinstance(drawn, Integral) or self._draws[site, self._stages.steps] > _MOST_DRAWS:
            return drawn
        self._stages.assume(f"The size that {current_place()} draws at random is taken at its largest.")
        includes_end = draw.__name__ == "randint" and isinstance(draw.__self__, random.Random)
        return max(given[0]) if is_choice else given[-1] - (not includes_end)

    def sliced(self, whole: object) -> object:
        if self.causes and isinstance(whole := self.absences.as_seen(whole), Absent):
            return whole
        return Sliced(self._follower, whole) if self._stages.steps or self._follower.batch else whole

    def caught(self, site: int) -> None:
        """At the head of a handler. Stand-ins may have caused the error, and the rest of the `try` is left out."""
        error = sys.exception()
        if isinstance(error, Ended):
            raise error
        trace = error and error.__traceback__
        if not (error and trace) or isinstance(error, _EXPECTED) or type(error).__name__ in _EXPECTED_NAMES:
            return
        rest = [x for x in self._code.sites[site].body if x.end_lineno >= trace.tb_lineno]
        while trace.tb_next:
            trace = trace.tb_next
        raising = self._code.statements_at(trace.tb_frame.f_code.co_filename, trace.tb_lineno)
        if self._code.effects.of(rest) == Effect.STEP and not any(isinstance(x, ast.Raise) for x in raising):
            problem = f"The handler at {current_place()} caught an error that may have kept a step from running"
            self._stages.gap(
                "error", f"{problem}: {describe(error)}. Mend that, or take the `try` away to see its line."
            )
