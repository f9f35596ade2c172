"""Holds every figure in a report's sentences to the report's own numbers."""

import re
from collections.abc import Iterator
from math import ceil, prod

import msgspec

from floodmark import analysis
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import BITS
from floodmark.frontends.source import Source
from floodmark.report.recording import record_of

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_NUMBER = r"\d[\d,]*(?:\.\d+)?"
_SIZE = rf"({_NUMBER}) ({'|'.join(_UNITS)})\b"
_PRODUCT = rf"(?:(?:[a-z]+ )?{_NUMBER} x )+{_NUMBER} bytes?"
_BROKEN = r"^ |  | ,|in \.|\( ?\)|\b(\w+) op \1\b|activations holds"


def checked_run(source: Source, settings: Settings) -> analysis.Analysis:
    found = analysis.run(source, settings)
    if wrong := list(faults(msgspec.to_builtins(record_of(found, False, False)))):
        raise AssertionError(wrong[0])
    return found


def faults(report: dict) -> Iterator[str]:
    device = report["devices"]["cpu"] if "at_host_peak" in report else report
    rows, peak = report.get("at_host_peak", report["at_peak"]), device["peak_bytes"]
    if not sum(row["bytes"] for row in rows) == sum(device["breakdown"].values()) == peak:
        yield "The tensors, the categories and the peak differ."
    for claim in report["claims"]:
        evidence, text = [rows[at] for at in claim["evidence"]], claim["text"]
        shaped = list(map(_shaped_bytes, evidence))
        sizes = [peak, claim["bytes"], *shaped, *(row["bytes"] for row in evidence), *_figures(claim, report, evidence)]
        checks = {
            "its bytes are not its evidence's": claim["bytes"] == sum(row["bytes"] for row in evidence),
            "a size is not in the record": all(_is_among(x, sizes) for x in re.findall(_SIZE, text)),
            "a product is no tensor's size": all(_product(x) in shaped for x in re.findall(_PRODUCT, text)),
            "a product is not what it equals": all(
                _is_among((size, unit), [_product(x)]) for x, size, unit in re.findall(f"({_PRODUCT}) = {_SIZE}", text)
            ),
            "a share is wrong": _has_right_shares(claim, sizes, peak, device["breakdown"]),
            "its words are broken": not re.search(_BROKEN, text),
        }
        yield from (f"{fault}: {text}" for fault, holds in checks.items() if not holds)
    if peak and sum(claim.get("leads", False) for claim in report["claims"]) != 1:
        yield "Not one claim leads."


def _shaped_bytes(row: dict) -> int:
    """Of one of the row's tensors, which may lie in a larger buffer."""
    return ceil(prod(row["shape"]) * BITS[row["dtype"]] / 8)


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _is_among(size: tuple[str, str], sizes: list[int]) -> bool:
    return any(abs(x / 1024 ** _UNITS.index(size[1]) - _number(size[0])) <= 0.0501 for x in sizes)


def _product(text: str) -> int:
    return int(prod(map(_number, re.findall(_NUMBER, text))) + 0.99)


def _figures(claim: dict, report: dict, evidence: list[dict]) -> list[int]:
    """Those of its figures that the rest of the record bears out."""
    loops, rate = report.get("loops") or (), report.get("cache_bytes_per_token", 0)
    tokens = {report.get("prompt", 0) + report.get("new_tokens", 0), 1 + report.get("new_tokens", 0)}
    right = {
        "each_step": [x["bytes_per_step"] for x in loops],
        "all_steps": [x["bytes_per_step"] * x["steps"] for x in loops],
        "each_token": [rate],
        "all_tokens": [rate * report["batch"] * count for count in tokens],
        "output": [x["output_bytes"] for x in report["layers"]],
        "others": range(claim["bytes"] - sum(x["count"] * _shaped_bytes(x) for x in evidence[:1]) + 1),
    }
    return [size for name, size in claim["figures"].items() if size in right[name]]


def _has_right_shares(claim: dict, sizes: list[int], peak: int, breakdown: dict[str, int]) -> bool:
    text = claim["text"]
    if claim["kind"] == "moment":
        shares = {name.replace(" ", "_"): int(share) for share, name in re.findall(r"(\d+)% ([a-z ]+)", text)}
        named = (abs(share - 100 * breakdown[name] / peak) < 1.5 for name, share in shares.items() if name != "other")
        return not peak or (sum(shares.values()) == 100 and all(named))
    if claim["kind"] == "growth":
        return all(sum(map(int, re.findall(r"(\d+)%", part))) <= 100 for part in text.split(". "))
    portions = re.findall(rf"{_SIZE}, (\d+)% of the peak", text)
    return all(
        _is_among((size, unit), [x for x in sizes if abs(100 * x / peak - int(share)) <= 0.51])
        for size, unit, share in portions
    )
