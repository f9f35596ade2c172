"""What the hooks of all libraries share: the follower, and the arguments that the program gives their calls."""

import ast
import inspect
from dataclasses import dataclass, field
from typing import Any

from floodmark.analyzer.graph.step import Library
from floodmark.frontends.backends.torch.follower import Steps
from floodmark.frontends.programs.code.sizes import Sizes
from floodmark.frontends.programs.loops.course import Loops
from floodmark.frontends.programs.stages import current_place, users_frame
from floodmark.frontends.tracing.arguments import arguments_set_by
from floodmark.frontends.tracing.patching import Original


@dataclass
class Calls:
    follower: Steps
    loops: Loops
    sizes: Sizes
    places: dict[str, tuple[str, int]] = field(default_factory=dict)  # at which each argument is given, or would be

    def edited(self) -> dict[str, Any]:
        """The arguments that advice tries in place of the program's."""
        return arguments_set_by(self.follower.asked("edits"))

    def note_places(self, *names: str) -> None:
        """During the call that takes these arguments."""
        place, frame = current_place(), users_frame()
        statements = self.loops.code.statements_at(frame.f_code.co_filename, frame.f_lineno) if frame else ()
        lines = {x.arg: x.lineno for node in statements for x in ast.walk(node) if isinstance(x, ast.keyword)}
        self.places |= {name: (place.file, lines.get(name, place.line)) for name in names if frame}

    def library(self, name: str, batch_argument: str = "", **arguments: object) -> Library:
        return Library(
            name, batch_argument, arguments, {x: place for x, place in self.places.items() if x in arguments}
        )


def by_name(original: Original, /, *arguments: object, **keywords: object) -> inspect.BoundArguments:
    """A call's arguments, to be read and changed whichever way they were given."""
    return inspect.signature(original).bind(*arguments, **keywords)
