"""Undoes what forums, loggers and terminals do to the lines of a table."""

import html
import re
from collections.abc import Iterator

from floodmark.frontends.files.text import lines

RULE = "\u2500"
HEADER = re.compile(r"Layer\s*\(type")

_LONGEST_LINE = 2000
_LINE_BREAK_TAG = re.compile(r"<(?:br ?/?|/p|/tr|/pre)>")
_MARKUP = re.compile(r"</?(?:span|pre|code|p|b|div|strong)\b[^<>]{0,500}>|`+|\*\*|\\(?=[_\[\]#=()])")
_RULE = re.compile("[-_=+\u00af\u2500\u2501\u250c-\u254b\u2550\u2552-\u2570]{8,}")
_BARS = str.maketrans("\u2502\u2503\u2551\t", "||| ")
_QUOTE = re.compile(r"^\s*(?:[>#]+ ?){1,9}")
# Where a paste has lost its line breaks: between a count or a link, and the next row or total.
_LOST_BREAK = re.compile(
    r"(?<=[\d\]#o]) {1,200}(?=[^\s(]{1,200} \(\w{0,60}\)? {1,60}\[?\(None)"
    r"|(?<=[\d)]) (?=(?:Total|Trainable|Non-trainable|Optimizer) params)"
)


def table_lines(text: str) -> Iterator[str]:
    """Lines without markup or prefixes, with "|" for every bar and `RULE` for every rule."""
    text = html.unescape(_MARKUP.sub("", _LINE_BREAK_TAG.sub("\n", text))).translate(_BARS).replace("\xa0", " ")
    prefix = re.compile("")
    for line in lines(_RULE.sub(f"\n{RULE}\n", text)):
        if header := HEADER.search(line):
            prefix = _prefix_like(line[: header.start()][:200], is_boxed=bool(re.search(r"[|?]", line[header.end() :])))
        if found := prefix.match(line):
            line = line[found.end() :]
        line = _QUOTE.sub("", line).replace("...", "\u2026")
        if line.lstrip().startswith("? "):  # a console without box characters
            line = line.replace("?", "|")
        for part in [line] if "|" in line else _LOST_BREAK.split(line):
            if len(part) <= _LONGEST_LINE:
                yield part.rstrip()


def _prefix_like(start: str, is_boxed: bool) -> re.Pattern[str]:
    """What a logger has put before the header, with any time in it."""
    start = re.sub(r"[|?] *$", "", start) if is_boxed else start  # the box's own edge
    return re.compile(r"[ \d]{1,20}".join(map(re.escape, re.split(r"[ \d]*\d", start.rstrip(" "))[:12])))
