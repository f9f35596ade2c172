"""A diagnosis for the terminal, in at most 30 lines."""

from collections.abc import Sequence
from textwrap import wrap

from rich.console import Group

from floodmark.report.terminal import MOST_LINES, NARROW, assumptions_view, gaps_view, paragraphs, plain, warnings_view

_FOOTER = _MOST_DETAILS = 2


def diagnosis_view(
    headline: str,
    why: Sequence[str],
    steps: Sequence[str],
    details: Sequence[str],
    *,
    gaps: Sequence[str],
    warnings: Sequence[str],
    assumptions: Sequence[str],
    verbose: bool,
) -> Group:
    """What does not fit is left to --verbose, the least needed first."""
    parts = {"why": why, "steps": steps, "gaps": gaps, "warnings": warnings, "assumptions": assumptions}
    firsts = [(name, sentence) for name in ("steps", "gaps", "warnings") for sentence in parts[name][:1]]
    wanted = [*firsts, *((name, x) for name in ("why", "steps", "gaps", "warnings") for x in parts[name])]
    wanted += [("assumptions", x) for x in assumptions[:1]] + [("why", x) for x in details[:_MOST_DETAILS]]
    wanted += [("assumptions", x) for x in assumptions] + [("why", x) for x in details if verbose]
    shown: dict[str, list[str]] = {name: [] for name in parts}
    room, left_out = MOST_LINES - _FOOTER - _height(headline), 0 if verbose else len(details[_MOST_DETAILS:])
    for name, sentence in dict.fromkeys(wanted):
        height = _height(sentence) + (0 if shown[name] else 2)  # a blank line and the title
        if height <= room or verbose:
            shown[name].append(sentence)
            room -= height
        else:
            left_out += 1
    return Group(
        plain(headline, "bold"),
        gaps_view(shown["gaps"]),
        warnings_view(shown["warnings"]),
        paragraphs("Why", shown["why"]),
        paragraphs("What to do", shown["steps"]),
        assumptions_view(shown["assumptions"]),
        Group("", plain(f"--verbose has {left_out} more.", "dim")) if left_out else Group(),
    )


def _height(sentence: str) -> int:
    """A long word starts a line of its own, and is then folded."""
    lines = wrap(plain(sentence).plain, NARROW, break_long_words=False, break_on_hyphens=False)
    return sum(-(-len(line) // NARROW) for line in lines)
