"""The page as a whole: its words, stages and answers, and what it may and may not do."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest

import floodmark
from floodmark import Report
from floodmark.analysis import StageOutcome
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.source import Place, Stage
from floodmark.report.page.extras import Extra, Offer
from floodmark.report.verdict import headline
from tests.floodmark.page.reading import CHART, box, color_of, colors, column, each, height_of, shown
from tests.floodmark.small_reports import report_of, two_layers
from tests.frontends.decoders import decoder

MARKUP_NAMES = [
    "</script><script>window.ran=1</script>",
    '<img src=x onerror="window.ran=1"><!-- \'&amp; $data ${x}',
    "\u5c42_\xe9_\U0001f30a_\u05e9\u05db\u05d1\u05d4",
]


def test_it_opens_with_the_verdict_and_has_the_reports_sentences(browser):
    report = report_of(*two_layers(), notes=["A note."])
    browser.open(html := report.to_html())
    assert each(browser, "h1.fits") == [headline(report._record)]
    assert each(browser, ".lead") == [claim["text"] for claim in report.to_dict()["claims"] if claim.get("leads")]
    assert html.index("default-src 'none'") < html.index(" - floodmark</title>") < 2000
    assert each(browser, "#devices button") == ["small card needs 50.0 MiB of 64.0 MiB", "Host RAM needs 11.0 MiB"]
    assert each(browser, "#gauges .legend b")[:3] == ["40.0 MiB", "4.0 MiB", "6.0 MiB"]
    assert each(browser, "#why li") == report.to_dict()["explanation"]
    assert each(browser, "#warnings li") == each(browser, "#assumptions li") == ["A note."]


def test_each_stage_is_in_the_file_as_its_own_report_has_it(browser, tmp_path):
    onnx.save(decoder(), path := tmp_path / "chat.onnx")
    options = {"prompt": 8, "new_tokens": 8, "host_memory": MIB}
    browser.open(floodmark.analyze(path, **options).to_html(), width=340)
    assert each(browser, "#model") == ["chat.onnx"]
    assert len(each(browser, "h1.overflows")) == 1
    for number, kind in [(2, "decode"), (1, "prefill"), (2, "decode")]:
        own = floodmark.analyze(path, stage=number, **options).to_dict()
        browser.click(f"#stages button:nth-child({number})")
        assert each(browser, "#stages [aria-pressed=true] b") == [f"{number}. {kind}"]
        assert each(browser, "#peak") == [f"Peak {format_bytes(own['peak_bytes'])}"]
        assert each(browser, CHART, "Number(node.ariaValueMax)") == [len(own["devices"]["cpu"]["timeline"])]
        assert shown(browser, "#why li") == own["explanation"]
    assert each(browser, ".sheet th")[:3] == ["Stage", "Fits", "Needs"]
    assert max(each(browser, ".sheet td", "node.getBoundingClientRect().right")) <= 340
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_many_stages_are_chosen_from_a_list_and_the_device_stays(browser):
    outcomes = []
    for number in range(1, 7):
        own, stage = report_of(*two_layers(number * MIB))._analysis, Stage("training", Place("a.py", number), 1, "fit")
        own = replace(own, settings=own.settings.having(stage=number))
        outcomes.append(StageOutcome(number, stage, 1, own.peak, own.required(GPU), own.fits, own.verdict, own))
    browser.open(Report(replace(own, stages=tuple(outcomes))).to_html())
    assert each(browser, "option:checked") == ["6. training, line 6: needs 250.0 MiB, does not fit"]
    browser.click("#devices [value=cpu]")
    browser.evaluate("document.querySelector('select').focus()")
    browser.type("2")
    assert each(browser, "#alive h2") == ["2.0 MiB alive in the host's RAM at the peak"]
    assert "a.py:2" in shown(browser, ".subject")[0]


def test_the_first_change_is_open_and_its_code_can_be_copied(browser):
    code = "\n".join(f"if a < {line}:  # \u5c42 &amp;" for line in range(40))
    offers = [Offer(f"Change {number}", "Saves some.", "Costs some.", code, True) for number in (1, 2)]
    browser.open(report_of(*two_layers())._page(Extra("What to change", offers=offers)))
    assert each(browser, ".offer", "node.open") == [True, False]
    browser.evaluate("addEventListener('copy', () => (window.taken = String(getSelection())))")
    browser.click(".copy")
    assert (each(browser, ".copy")[0], browser.evaluate("window.taken")) == ("Copied", code)


def test_a_comparison_names_both_files_and_draws_both_curves(browser, tmp_path):
    (path := tmp_path / "earlier.json").write_text(json.dumps(report_of(*two_layers(3 * MIB // 2)).to_dict()))
    browser.open(floodmark.compare(path, report_of(*two_layers())).to_html(), width=390)
    assert each(browser, ".answer h2")[0].startswith("From earlier.json to ")
    assert each(browser, ".curve-key") == ["before (earlier.json), peak 60.0 MiB"]
    pixels_per_mib = height_of(browser, ".capacity") / 64
    for op, size in enumerate((7, 15, 40, 17, 5)):
        [pixels] = colors(browser, f"{CHART} canvas", (op + 0.5) / 5)
        above_floor = len(pixels) - pixels.index(color_of(browser, "earlier"))
        assert above_floor == pytest.approx(1.5 * size * pixels_per_mib, abs=1.5)
    assert each(browser, ".sheet td:nth-child(2)") == ["-16.5 MiB", "-3.5 MiB"]  # half of 33, and of 7
    assert box(browser, ".sheet td:nth-child(2)")["right"] <= 390


@pytest.mark.parametrize("read_back", [False, True])
@pytest.mark.parametrize(
    ("name", "spelled"),
    [*((name, name) for name in MARKUP_NAMES), ("a\x00\n\u202e\ud800", r"a\x00\n\u202e\ud800")],
    ids=["script", "markup", "non-ASCII", "controls"],
)
def test_names_stay_text(browser, name, spelled, read_back):
    report = report_of(*two_layers(second=name), with_ops=True, notes=[name])
    html = (Report.from_dict(report.to_dict()) if read_back else report).to_html()
    assert html.isascii()
    browser.open(html)
    for table in ("layers", "ops", "tensors"):
        assert spelled in column(browser, table, "Layer")
    assert each(browser, "#warnings li") == [spelled]
    assert spelled in each(browser, "#moment")[0]
    browser.hover(CHART)
    assert spelled in each(browser, ".tip .title")[0]
    assert browser.evaluate("[typeof ran, document.images.length, document.scripts.length]") == ["undefined", 0, 2]


def test_the_policy_refuses_any_other_script_or_resource(chromium):
    added = '<script>window.ran = 1</script><img src="data:image/gif,"></main>'
    chromium.open(report_of(*two_layers()).to_html().replace("</main>", added))
    assert chromium.evaluate("typeof ran") == "undefined"
    assert sum("Content Security Policy" in problem for problem in chromium.problems) == 2


def test_a_narrow_window_does_not_scroll_sideways(browser):
    browser.open(report_of(*two_layers(second="long" * 100)).to_html(), width=320)
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_report_that_was_read_back_shows_what_its_json_holds(browser):
    browser.open(Report.from_dict(report_of(*two_layers()).to_dict()).to_html())
    assert column(browser, "tensors", "Size") == [f"{size}.0 MiB" for size in (17, 8, 8, 4, 2, 1)]
    assert "activations 12.0 MiB" in each(browser, "#timeline .legend > span")
    assert each(browser, "#ops, #lifetimes", "node.hidden") == [True, True]
    browser.click(CHART, across=0.7)
    assert each(browser, "#timeline .legend > span") == ["all tensors 17.0 MiB"]
    assert each(browser, "#tensors td") == []
    assert "only at the compute device's peak" in each(browser, "#tensors .empty:not([hidden])")[0]


def test_the_stored_report_has_its_whole_page(browser):
    stored = json.loads((Path(__file__).parents[1] / "data/report_schema_1.json").read_bytes())
    browser.open(Report.from_dict(stored).to_html())
    assert each(browser, "#tensors table", "Number(node.ariaRowCount)") == [len(stored["at_peak"]) + 1]
    for device in ("gpu", "cpu"):
        browser.click(f"#devices [value={device}]")
        assert each(browser, "#peak") == [f"Peak {format_bytes(stored['devices'][device]['peak_bytes'])}"]
        count = sum(op["device"] == device for op in stored["ops"])
        assert each(browser, "#ops table", "Number(node.ariaRowCount)") == [count + 1]


def test_a_dataset_alone_has_a_page(browser):
    browser.open(floodmark.analyze(dataset=["1024x1024:uint8"], host_memory="8GB").to_html())
    assert set(column(browser, "tensors", "Size")) == {"1.0 MiB"}
    assert each(browser, "#layers", "node.hidden") == [True]


def test_a_step_that_holds_nothing_has_a_page(browser):
    browser.open(report_of(Graph([], [], []), []).to_html())
    assert each(browser, "#tensors .empty") == ["No tensor is alive here."]


def test_a_notebook_gets_the_page_in_one_sandboxed_frame():
    report, tags = report_of(*two_layers(second=MARKUP_NAMES[1])), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(report._repr_html_())
    [(tag, attributes)] = tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "allow-scripts", report.to_html())


def test_the_frame_works_and_is_cut_off_from_the_notebook(chromium):
    chromium.open(f"<!doctype html><h1>Notebook</h1>{report_of(*two_layers())._repr_html_()}")
    assert each(chromium, "iframe", "node.contentDocument") == [None]
    assert each(chromium, "body", "getComputedStyle(node).margin") == ["8px"]  # the page's own is 0
    chromium.enter_frame()
    assert each(chromium, "#alive h2") == ["40.0 MiB alive on the GPU at the peak"]
    assert chromium.problems == []
