"""The short text: the verdict, one cause and the next thing to do."""

import json
import textwrap

import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import floodmark
from floodmark.analyzer.units import format_apart
from floodmark.cli import commands
from floodmark.explain.explanation import percentages
from tests.frontends.onnx_models import block

BLOCK = floodmark.load(block(), batch=8, dims={"steps": 2048})


@pytest.mark.parametrize(
    ("options", "opening", "step"),
    [
        ({}, "Needs ", "add --device"),
        ({"device": "A100"}, "Fits on the A100 40GB: needs ", "floodmark solve"),
        ({"host_memory": "512MiB"}, "Does not fit in RAM: needs ", "shorter sequence"),
        ({"host_memory": "4GiB", "concurrency": 9}, "Does not fit in RAM", "--for concurrency"),
    ],
)
def test_the_verdict_comes_first_and_the_rest_is_verbose(options, opening, step):
    short, long = (" ".join(str(floodmark.analyze(BLOCK, verbose=x, **options)).split()) for x in (False, True))
    assert short.startswith(opening)
    assert long.startswith(opening)
    assert short.index("Why: The attention softmax") < short.index("Next:") < short.index(step)
    assert ["Assumptions" in text and "Largest tensors" in text for text in (short, long)] == [False, True]


def test_many_gaps_and_warnings_stay_within_thirty_narrow_lines():
    data = floodmark.analyze(BLOCK, device="A100").to_dict()
    gap = {"kind": "absent", "file": None, "line": None, "device": None}
    data |= {"fits": None, "complete": False, "warnings": ["Mind this. " * 20] * 9}
    data["gaps"] = [gap | {"reason": f"Number {n} was not seen. " * 8} for n in range(9)]
    for use in data["devices"].values():
        use["fits"] = None
    text = str(floodmark.Report.from_dict(data))
    assert text.startswith("Cannot tell if it fits on the A100 40GB: needs at least")
    assert sum(len(textwrap.wrap(line, 110)) or 1 for line in text.splitlines()) <= 30
    assert f"adds {18 - text.count('- Number')} more" in text


def test_it_is_close_only_near_the_capacity():
    needed = floodmark.analyze(BLOCK).required_bytes
    near, far = (str(floodmark.analyze(BLOCK, host_memory=size)).splitlines()[0] for size in (needed - 1, needed // 2))
    assert ("close" in near, "close" in far) == (True, False)


@given(st.integers(0, 2**40), st.integers(0, 2**22))
def test_sizes_that_differ_never_read_alike(size, more):
    one, other = format_apart(size, size + more)
    assert (one == other) == (more == 0)


@given(st.lists(st.integers(1, 2**50), min_size=1, max_size=8))
def test_shares_add_up(sizes):
    shares = list(percentages(dict(enumerate(sizes))).values())
    assert sum(shares) == 100
    assert all(abs(share - 100 * size / sum(sizes)) <= 1 for share, size in zip(shares, sizes, strict=True))


def test_a_trace_replaces_only_a_trace_of_ours(tmp_path):
    onnx.save(block(), tmp_path / "m.onnx")
    words = ["analyze", str(tmp_path / "m.onnx"), "--dim", "steps=9", "--trace", str(trace := tmp_path / "t.json")]
    for _ in range(2):
        CliRunner().invoke(commands, words, catch_exceptions=False, standalone_mode=False)
    assert json.loads(trace.read_text())["traceEvents"]
    trace.write_text(theirs := '{"traceEvents": []}')
    assert "not a trace of floodmark's" in str(CliRunner().invoke(commands, words, standalone_mode=False).exception)
    assert trace.read_text() == theirs
