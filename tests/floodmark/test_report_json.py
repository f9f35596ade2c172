"""The JSON Schema, and reading a report back."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

import floodmark
from floodmark import FloodmarkError, Report
from floodmark.cli import commands
from floodmark.report.schema import schema
from tests.floodmark.schemas import SCHEMA, validate, validator
from tests.floodmark.small_reports import report_of, two_layers

# Written by the first release. Never regenerate it: every later release must open it.
STORED = Path(__file__).parent / "data/report_schema_1.json"
REMOVED = object()


def small():
    return report_of(*two_layers(), with_ops=True).to_dict()


def changed(document, path, value):
    document = json.loads(json.dumps(document))
    parent = reduce(getitem, path[:-1], document)
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


def paths(value, path=()):
    """To every key, and to the first item of every list."""
    keys = value if isinstance(value, dict) else range(len(value[:1])) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from paths(value[key], (*path, key))


def test_the_schema_is_a_valid_one_and_that_of_the_record():
    assert schema() == SCHEMA, "Run: python -m floodmark.report.schema"
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("make", [small, lambda: floodmark.analyze(dataset=["10x10"]).to_dict()])
def test_reports_follow_the_schema_and_come_back_unchanged(make):
    document = make()
    validate(document)
    assert Report.from_dict(document).to_dict() == document


def test_the_list_of_cards_follows_the_schema():
    validate(json.loads(CliRunner().invoke(commands, ["devices", "--json"]).stdout), "devices")


def test_the_other_commands_schemas_require_their_keys_and_allow_more():
    change = {"title": "", "layers": [], "peak_bytes": 1, "saved_bytes": 1, "fits": None, "cost": "", "code": ""}
    failure = {"failed_bytes": None, "device": "gpu", "failed_layers": []}
    outputs = {
        "solve": {"for": "batch", "value": 3, "report": small()},
        "advise": {"peak_bytes": 2, "advice": [change]},
        "diagnose": {**failure, "cause": "environment", "cause_layers": [], "explanation": []},
    }
    for command, keys in outputs.items():
        output = {"schema": 1, **keys}
        validate({**output, "added": 1}, command)
        for key in output:
            assert not validator(command).is_valid(changed(output, [key], REMOVED))
            assert not validator(command).is_valid(changed(output, [key], {}))
        with pytest.raises(FloodmarkError, match="another floodmark command"):
            Report.from_dict(output)


def test_the_stored_report_opens_whole():
    stored = json.loads(STORED.read_bytes())
    validate(stored)
    report = Report.from_dict(stored)
    assert report.to_dict() == stored
    assert (report.peak_bytes, report.required_bytes) == (stored["peak_bytes"], stored["required_bytes"])
    assert (list(report.peak_range_bytes), report.fits) == (stored["peak_range_bytes"], True)
    assert "Fits on the T4" in str(report)
    assert "Fits on the T4" in report.to_html()


def test_keys_from_a_later_release_are_kept():
    document = changed(changed(small(), ["added"], [1.5]), ["layers", 0, "added"], None)
    assert Report.from_dict(document).to_dict() == document


def test_a_report_does_not_share_its_callers_dictionary():
    document = small()
    report = Report.from_dict(document)
    document["layers"].clear()
    assert report.to_dict() == small()


@pytest.mark.parametrize("data", [None, [], json.dumps({"schema": 1}), {}, {"schema": True}, {"schema": "1"}])
def test_what_is_no_report_is_refused(data):
    with pytest.raises(FloodmarkError, match="not a floodmark report"):
        Report.from_dict(data)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["schema"], 2, "Upgrade floodmark"),
        (["added"], {1, 2}, "not JSON"),
        (["layers", 1, "name"], REMOVED, r"missing required field `name` - at `\$.layers\[1\]`"),
        (["peak_bytes"], 41943040.0, r"Expected `int`, got `float` - at `\$.peak_bytes`"),
        (["devices", "tpu"], {}, "Invalid enum value 'tpu'"),
        (["devices", "gpu", "timeline", 2, "bytes"], 1, "timeline, breakdown and peak_bytes disagree"),
        (["devices", "gpu", "reserve_bytes"], 1, "not the sum"),
        (["devices", "gpu", "capacity_bytes"], None, "does not follow from its capacity"),
        (["peak_bytes"], 0, "not that of the compute device"),
        (["fits"], False, "not that of its devices"),
        (["at_peak", 0], REMOVED, "does not add up"),
        (["ops", 0], REMOVED, "differ in length"),
    ],
)
def test_damage_is_named(path, value, message):
    with pytest.raises(FloodmarkError, match=message):
        Report.from_dict(changed(small(), path, value))


def test_a_damaged_report_is_refused_or_else_is_valid_and_can_be_shown():
    document, random, opened = small(), Random(0), 0
    for path in paths(document):
        for value in (REMOVED, *random.sample([None, True, -1, 0, 10**30, 0.5, "", "x", [], [[]], {}, {"a": "b"}], 4)):
            damaged = changed(document, path, value)
            try:
                report = Report.from_dict(damaged)
            except FloodmarkError:
                continue
            opened += 1
            validate(damaged)
            assert str(report).startswith(("Fits", "Does not fit", "Cannot tell", "Needs"))
            assert report.to_html().endswith("</html>\n")
    assert opened > 20
