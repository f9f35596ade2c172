"""Undoes what terminals, mails and log collectors do to the lines of a log."""

import html
import re
from collections.abc import Callable

from floodmark.frontends.files import text

_PREFIX = re.compile(
    r"^(?:\s{0,9}(?:[>#]+ ?|[\w.-]{1,80} {1,40}\| ?|\[(?:rank\d+|pod/[^\]]{1,200})\]:? ?|\(\w+ pid=[^)]{1,40}\) "
    r"|\d{4}-\d\d-\d\dT[\d:.]{8,20}Z )){1,9}"
)
_STARTS_A_RECORD = re.compile(r"\d{4}-\d\d-\d\d|\d+/\d+|\d+%[|:]|\d\d:\d\d|[IWEF]\d{4} |Traceback|Epoch ")
_INSIDE_A_NUMBER = re.compile(r"\.?\d")
_NARROWEST, _USUAL_WIDTHS = 40, (80, 120)


def flattenings(log: str) -> list[str]:
    """The log as one line, the likeliest first. A terminal wraps in mid-word, but the longest line may just end."""
    lines = list(text.lines(text.normalise(log)))
    width = max(map(len, lines), default=0)

    def flat(continues: Callable[[str], object]) -> str:
        pieces, is_full = [], False
        for line in lines:
            own = _PREFIX.sub("", line)
            is_joined = is_full and continues(own) and not _STARTS_A_RECORD.match(own)
            pieces.append(own if is_joined else f" {own}")
            is_full = len(line) == width >= _NARROWEST
        spaced = re.sub(r"[ \t]{2,}|\t", " ", html.unescape("".join(pieces)))
        return spaced.replace("\\[", "[").replace("\\]", "]").replace("\\_", "_")

    readings = [flat(_INSIDE_A_NUMBER.match), flat(lambda _: False)]
    is_wrapped = width in _USUAL_WIDTHS or len({line for line in lines if len(line) == width}) > 2
    readings.insert(0 if is_wrapped else 2, flat(bool))
    return list(dict.fromkeys(readings))
