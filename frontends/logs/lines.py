"""Undoes what terminals, mails and log collectors do to the lines of a log."""

import html
import re
from collections.abc import Callable

from floodmark.frontends.files import text

_PREFIX = re.compile(
    r"^(?:\s{0,9}(?:[>#]+ ?|[\w.-]{1,80} {1,40}\| ?|\[(?:(?:rank|default)\d+|pod/[^\]]{1,200})\]:? ?|E {3}"
    r"|\[\d+,\d+\]<std\w+>:|\(\w+ pid=[^)]{1,40}\) |\d{4}-\d\d-\d\dT[\d:.]{8,20}Z |[\u2502\u2503] ?)){1,9}"
)
# A logger's time, level and place, or Kaggle's seconds. Such a line is never the rest of a wrapped word.
_STAMP = re.compile(
    r"^(?:\[?(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?:? |\[ {0,6}\d{1,9}\.\d{6}\] "
    r"|[IWEF]\d{4} [\d:.]{8,26} {1,9}\d{1,20} |[A-Z][a-z]{2} [ \d]\d [\d:]{8} \S{1,60} \S{1,60}: "
    r"|\d{1,6}\.\ds \d{1,6} "
    r"|(?:- )?\[?(?:ERROR|WARNING|INFO)\]?(?: -|:| \d\d-\d\d)? |\[?\w{1,60}\.py:\d{1,6}\] ){1,6}"
)
_TASK = re.compile(r"^ {0,3}\d{1,4}: ")  # of srun --label, where every line has one
_MARKUP = re.compile(r"\*\*|`|</?(?:pre|code|b|span)\b[^<>]{0,200}>")
_BREAK = re.compile(r"<br ?/?>|</?p>|\\n(?:\\t){0,9}|[\u2502\u2503]")  # also as JSON writes it
_STARTS_A_RECORD = re.compile(r"\d{4}-\d\d-\d\d|\d+/\d+|\d+%[|:]|\d\d:\d\d|[IWEF]\d{4} |Traceback|Epoch ")
_INSIDE_A_NUMBER = re.compile(r"\.?\d")
_LONGEST_READ_WHOLE, _AROUND, _MOST_PLACES = 200_000, 3_000, 4  # characters, characters, and for each word
_TELLING = (
    *("out of memory", "out_of_memory", "outofmemory", "oom when", "oom-kill", "oom_kill", "killed", "exhausted"),
    *("memoryerror", "to allocate", "allocate memory", "alloc_failed", "bad_alloc", "bad allocation", "dst tensor"),
    *("shared memory", "paging file", "memory limit", "limit:", "mb memory", "exceeds", "rematerialization"),
    *("peak buffers", "buffer 5:", "largest program", "cudnn", "driver", "error:", "traceback"),
)
_NARROWEST, _USUAL_WIDTHS = 40, (80, 120)


def flattenings(log: str) -> list[str]:
    """The log as one line, the likeliest first. A terminal wraps in mid-word, but the longest line may just end."""
    lines = list(text.lines(_excerpt(text.normalise(log))))
    if len(lines) > 1 and all(map(_TASK.match, lines)):
        lines = [_TASK.sub("", line) for line in lines]
    width = max(map(len, lines), default=0)

    def flat(continues: Callable[[str], object]) -> str:
        pieces, is_full = [], False
        for line in lines:
            own = _PREFIX.sub("", line)
            is_joined = is_full and continues(own) and not _STARTS_A_RECORD.match(own) and not _STAMP.match(own)
            pieces.append(own if is_joined else f" {_STAMP.sub('', own)}")
            is_full = len(line) == width >= _NARROWEST
        spaced = re.sub(r"[ \t]{2,}|\t", " ", html.unescape(_BREAK.sub(" ", _MARKUP.sub("", "".join(pieces)))))
        return spaced.replace("\\[", "[").replace("\\]", "]").replace("\\_", "_")

    readings = [flat(_INSIDE_A_NUMBER.match), flat(lambda _: False)]
    is_wrapped = width in _USUAL_WIDTHS or len({line for line in lines if len(line) == width}) > 2
    readings.insert(0 if is_wrapped else 2, flat(bool))
    return list(dict.fromkeys(readings))


def _excerpt(log: str) -> str:
    """Of a long log: its ends, and what is around the first and last uses of each telling word."""
    if len(log) <= _LONGEST_READ_WHOLE:
        return log
    lower, places = log.encode("ascii", "replace").decode().lower(), {0, len(log)}  # each character keeps its place
    for word in _TELLING:
        first, last = -1, len(log)
        for _ in range(_MOST_PLACES):
            if (first := lower.find(word, first + 1, last)) < 0:
                break
            last = lower.rfind(word, first, last)
            places |= {first, last}
    passages, end = [], 0
    for place in sorted(places):
        start = max(place - _AROUND, end)
        passages += ["\n" * (start > end), log[start : place + _AROUND]]
        end = place + _AROUND
    return "".join(passages)
