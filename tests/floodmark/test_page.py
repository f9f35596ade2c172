"""The HTML page, used in a real browser. The sizes come from the table in small_reports.two_layers."""

import json
from html.parser import HTMLParser
from pathlib import Path
from random import Random

import onnx
import pytest

import floodmark
from benchmarks.browser import find_chromium, launch
from benchmarks.page_speed import chain_report
from floodmark import Report
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.units import GIB, MIB, format_bytes
from tests.floodmark.small_reports import report_of, two_layers
from tests.frontends.decoders import decoder

MARKUP_NAMES = [
    "</script><script>window.ran=1</script>",
    '<img src=x onerror="window.ran=1"><!-- \'&amp; $data ${x}',
    "\u5c42_\xe9_\U0001f30a_\u05e9\u05db\u05d1\u05d4",
]


@pytest.fixture(scope="module")
def chromium():
    if find_chromium() is None:
        pytest.skip("Chromium is not on PATH")
    with launch() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.problems == []


def each(browser, selector, expression="node.textContent"):
    return browser.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => {expression})")


def rows(browser, table):
    return each(browser, f"#{table} tbody tr", "[...node.cells].map((cell) => cell.textContent)")


def column(browser, table, title, expression="node.textContent"):
    return each(browser, f"#{table} td:nth-child({position(browser, table, title)})", expression)


def position(browser, table, title):
    return each(browser, f"#{table} th").index(title) + 1


def sort(browser, table, title):
    browser.click(f"#{table} th:nth-child({position(browser, table, title)}) button")


def chosen(browser):
    return int(each(browser, ".plot.chosen", "node.ariaValueNow")[0])


def colors_down(browser, canvas, across):
    """The pixels of one column of a canvas, from the top, as CSS colours; None where nothing is drawn."""
    pixels = f"[...node.getContext('2d').getImageData(node.width * {across}, 0, 1, node.height).data]"
    return [
        [f"#{bytes(data[i : i + 3]).hex()}" if data[i + 3] else None for i in range(0, len(data), 4)]
        for data in each(browser, canvas, pixels)
    ]


def color_of(browser, name):
    return browser.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")


def height_of(browser, line):
    """Above the floor of the GPU's chart, in pixels."""
    above = "node.parentNode.getBoundingClientRect().bottom - node.getBoundingClientRect().bottom"
    return each(browser, f"#gpu {line}", above)[0]


def test_it_opens_at_the_peak_with_the_reports_sentences(browser):
    report = report_of(*two_layers(), notes=["A note."])
    browser.open(report.to_html())
    assert each(browser, "h1") == ["Peak 40.0 MiB on the GPU"]
    assert each(browser, ".fits p")[0].startswith("Fits on the small card: needs 50.0 MiB of 64.0 MiB")
    assert each(browser, ".fits .legend b") == ["40.0 MiB", "4.0 MiB", "6.0 MiB"]
    assert each(browser, "#why li") == report.to_dict()["explanation"]
    assert each(browser, "#warnings li") == each(browser, "#assumptions li") == ["A note."]
    assert each(browser, "#tensors h2") == ["40.0 MiB alive on the GPU at the peak"]
    assert column(browser, "tensors", "Size") == [f"{size}.0 MiB" for size in (17, 8, 8, 4, 2, 1)]


def test_a_click_chooses_the_op_and_the_device_under_it(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.click("#gpu .area", across=0.7)
    assert each(browser, "#moment") == ["Op 4 of 5, backward: MatMul in encoder (encoder/encode_grad)"]
    assert rows(browser, "tensors") == [
        ["8.0 MiB", "head", "uint8[8, 1048576]", "the gradient of encoder", "gradients", "Mul"],
        ["4.0 MiB", "encoder", "uint8[4, 1048576]", "the gradient of encoder", "activations", "MatMul"],
        ["2.0 MiB", "encoder", "uint8[2, 1048576]", "the layer's weights", "weights", "Variable"],
        ["2.0 MiB", "encoder", "uint8[2, 1048576]", "the update of encoder", "gradients", "MatMul"],
        ["1.0 MiB", "encoder", "uint8[1, 1048576]", "the batch", "inputs", "Input"],
    ]
    assert "gradients 10.0 MiB" in each(browser, "#gpu .legend span")
    browser.click("#cpu .area", across=0.1)
    assert each(browser, "#tensors h2") == ["1.0 MiB alive in the host's RAM at the peak"]
    assert column(browser, "tensors", "Kept for") == ["the batch"]
    browser.click("#gpu figcaption button")
    assert chosen(browser) == 3


def test_the_keyboard_and_the_table_of_ops_choose_too(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.press("Tab")
    browser.press("Tab")
    for key, op in [("ArrowLeft", 2), ("Home", 1), ("ArrowLeft", 1), ("End", 5), ("ArrowRight", 5), ("p", 3)]:
        browser.press(key)
        assert chosen(browser) == op
    browser.click("#ops tbody tr:nth-child(2) button")
    assert each(browser, "#tensors h2") == ["15.0 MiB alive on the GPU at this op"]


def test_the_keys_work_before_anything_has_the_focus(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.press("ArrowRight")
    assert chosen(browser) == 4


def test_the_chart_and_its_tensors_are_on_screen_together(browser):
    browser.open(report_of(*two_layers()).to_html(), width=1280, height=700)
    browser.click("#ops tbody tr:nth-child(2) button")
    for selector in ("#gpu .area", "#tensors tbody tr:first-child"):
        (box,) = each(browser, selector, "node.getBoundingClientRect().toJSON()")
        assert box["top"] >= 0 and box["bottom"] <= 700


def test_the_layers_follow_the_chosen_device(browser):
    browser.open(report_of(*two_layers()).to_html())
    assert column(browser, "layers", "At peak") == ["33.0 MiB", "7.0 MiB"]  # 8 + 8 + 17, and 4 + 2 + 1
    browser.click("#cpu .area")
    assert each(browser, "#layers h2") == ["Layers, in the host's RAM"]
    assert column(browser, "layers", "At peak") == ["1.0 MiB", "0 B"]


def test_the_ops_table_is_one_stop_for_tab_and_filters_by_each_word(browser):
    browser.open(report_of(*two_layers()).to_html())
    assert each(browser, "#ops td button", "node.tabIndex") == [-1] * 5
    browser.click("#ops input")
    browser.type("backward  MatMul ")
    assert column(browser, "ops", "Order") == ["4"]


def test_a_page_that_does_not_fit_names_the_file_and_the_miss(browser, tmp_path):
    onnx.save(decoder(), path := tmp_path / "chat.onnx")
    report = floodmark.analyze(path, prompt=8, new_tokens=8, host_memory=MIB)
    browser.open(report.to_html(), width=340)
    assert each(browser, "#model") == ["chat.onnx"]
    assert f"{format_bytes(report.required_bytes - MIB)} too much" in each(browser, ".overflows p")[0]
    assert each(browser, ".extra td:nth-child(2)") == ["prefill", "decode"]
    assert browser.evaluate("document.documentElement.scrollWidth") == 340


def test_a_tensor_that_outlives_its_last_reader_says_so(browser):
    graph, layers = two_layers()
    graph.ops[4].plan.holds = (graph.ops[1].outputs[0],)
    browser.open(report_of(graph, layers).to_html())
    reasons = []
    for across in (0.5, 0.7):
        browser.click("#gpu .area", across)
        reasons += [row[3] for row in rows(browser, "tensors") if row[5] == "Softmax"]
    assert reasons == ["the gradient of head", "a later reader or reuse of its buffer"]


@pytest.mark.parametrize("seed", range(4))
def test_the_tensors_at_the_peak_are_the_reports_on_any_graph(browser, seed):
    random, ops = Random(seed), []
    tensors = [Tensor("x", (8,), "float32", "inputs", "steps", GPU)]
    for index in range(30):
        inputs = random.choices(tensors, k=2)
        tensors.append(Tensor(f"t{index}", (random.choice([300, 70_000]),), "float32", count=random.choice([1, 3])))
        phase = "forward" if index < 15 else "backward"
        ops.append(Op(f"op{index}", "Add", inputs, tensors[-1:], random.choice(["steps", "b"]), phase, plan=Plan(GPU)))
    report = report_of(Graph(ops, tensors[:1], tensors[-1:]), [Layer("steps", "TimeDistributed"), Layer("b", "Dense")])
    browser.open(report.to_html())
    expected = []
    for t in report.to_dict()["at_peak"]:
        shape = (f"{t['count']} x " if t["count"] > 1 else "") + f"float32{t['shape']}"
        expected.append([format_bytes(t["bytes"]), t["layer"], shape, t["kept_for"], t["category"], t["op"]])
    assert sorted(rows(browser, "tensors")) == sorted(expected)


@pytest.mark.parametrize("dark", [False, True])
def test_the_chart_stacks_categories_on_the_scale_of_its_lines(browser, dark):
    browser.open(report_of(*two_layers()).to_html(), dark=dark)
    pixels_per_mib = height_of(browser, ".capacity") / 64
    assert height_of(browser, ".needed") == pytest.approx(50 * pixels_per_mib, abs=1)
    [at_peak] = colors_down(browser, "#gpu .area canvas", 0.5)
    for category, size in {"weights": 2, "inputs": 1, "activations": 12, "gradients": 8, "scratch": 17}.items():
        assert at_peak.count(color_of(browser, category)) == pytest.approx(size * pixels_per_mib, abs=1.1)
    assert (color_of(browser, "paper") < "#8") == dark


def test_each_phase_has_a_lane_marked_where_its_ops_run(browser):
    graph, layers = two_layers()
    graph.ops[0].phase = "update"
    browser.open(report_of(graph, layers).to_html())
    assert each(browser, "#gpu .lane") == ["forward", "backward", "update"]
    marks = [[any(lane) for lane in colors_down(browser, "#gpu .lane canvas", x / 10)] for x in (1, 3, 5, 7, 9)]
    assert marks == [[0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_a_capacity_far_from_the_curve_leaves_it_readable(browser):
    browser.open(report_of(*two_layers(), capacity=80 * GIB).to_html())
    assert each(browser, "#gpu .capacity") == ["\u2191 off the scale: capacity 80.0 GiB"]
    (chart,) = each(browser, "#gpu .area", "node.clientHeight")
    assert 40 < height_of(browser, ".needed") < chart / 3  # it looks roomy
    browser.open(report_of(*two_layers(), capacity=MIB).to_html())
    assert each(browser, ".overflows p")[0].startswith("Does not fit")
    assert height_of(browser, ".capacity") == pytest.approx(height_of(browser, ".needed") / 50, abs=1)


def test_tables_sort_by_value_and_filter(browser):
    browser.open(report_of(*two_layers(first="layer_10", second="layer_9")).to_html())
    sort(browser, "ops", "Alive")
    assert column(browser, "ops", "Alive") == [f"{size}.0 MiB" for size in (40, 17, 15, 7, 5)]
    sort(browser, "ops", "Alive")
    assert column(browser, "ops", "Order") == ["5", "1", "2", "4", "3"]
    assert each(browser, "#ops th[aria-sort=ascending]") == ["Alive"]
    sort(browser, "layers", "Layer")
    sort(browser, "layers", "Layer")
    assert column(browser, "layers", "Layer") == ["layer_10", "layer_9"]
    browser.click("#ops input")
    browser.type("matmul")
    assert column(browser, "ops", "Order") == ["1", "4"]


def test_a_long_table_keeps_few_rows_and_scrolls_to_its_last(browser):
    browser.open(chain_report(1500).to_html())
    browser.evaluate("document.querySelector('#ops .scroller').scrollTop = 1e9")
    browser.settle()
    assert len(rows(browser, "ops")) < 50
    assert column(browser, "ops", "Order")[-1] == "3,000"
    below = "node.getBoundingClientRect().bottom - node.closest('.scroller').getBoundingClientRect().bottom"
    assert each(browser, "#ops tbody tr:last-child", below) == [pytest.approx(0, abs=2)]


def test_a_spike_of_one_op_among_thousands_is_drawn_and_can_be_clicked(browser):
    ops = [Op(f"op{i}", "NoOp", [], [], "a", plan=Plan(GPU, 50 * MIB if i == 2503 else MIB)) for i in range(5000)]
    browser.open(report_of(Graph(ops, [], []), [Layer("a", "Dense")]).to_html())
    halfway_up = "[...node.getContext('2d').getImageData(0, node.height / 2, node.width, 1).data]"
    alphas = each(browser, "#gpu .area canvas", halfway_up)[0][3::4]
    assert alphas.count(255) == 1
    browser.click("#gpu .area", 0.1)
    browser.click("#gpu .area", (alphas.index(255) + 0.5) / len(alphas))
    assert chosen(browser) == 2504


@pytest.mark.parametrize("unit", [2**60 + 1, 10**320 + 1], ids=["beyond exact floats", "beyond any float"])
def test_huge_sizes_stay_exact(browser, unit):
    browser.open(report_of(*two_layers(unit)).to_html())
    assert column(browser, "ops", "Alive", "node.title") == [f"{n * unit:,} bytes" for n in (7, 15, 40, 17, 5)]
    assert column(browser, "ops", "Alive")[2] == format_bytes(40 * unit)
    assert column(browser, "tensors", "Shape")[0] == f"uint8[{17 * unit}]"
    [at_peak] = colors_down(browser, "#gpu .area canvas", 0.5)
    assert len(list(filter(None, at_peak))) == pytest.approx(height_of(browser, ".needed"), abs=1.1)
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("read_back", [False, True])
@pytest.mark.parametrize(
    ("name", "shown"),
    [*((name, name) for name in MARKUP_NAMES), ("a\x00\n\u202e\ud800", r"a\x00\n\u202e\ud800")],
    ids=["script", "markup", "non-ASCII", "controls"],
)
def test_names_stay_text(browser, name, shown, read_back):
    report = report_of(*two_layers(second=name), with_ops=True, notes=[name])
    html = (Report.from_dict(report.to_dict()) if read_back else report).to_html()
    assert html.isascii()
    browser.open(html)
    for table in ("layers", "ops", "tensors"):
        assert shown in column(browser, table, "Layer")
    assert each(browser, "#warnings li") == [shown]
    assert shown in each(browser, "#moment")[0]
    assert shown in each(browser, "#why")[0]
    assert browser.evaluate("[typeof ran, document.images.length, document.scripts.length]") == ["undefined", 0, 2]


def test_the_policy_refuses_any_other_script_or_resource(chromium):
    added = '<script>window.ran = 1</script><img src="data:image/gif,"></main>'
    chromium.open(report_of(*two_layers()).to_html().replace("</main>", added))
    assert chromium.evaluate("typeof ran") == "undefined"
    assert sum("Content Security Policy" in problem for problem in chromium.problems) == 2


def test_a_narrow_window_does_not_scroll_sideways(browser):
    browser.open(report_of(*two_layers(second="long" * 100)).to_html(), width=320)
    assert browser.evaluate("document.documentElement.scrollWidth") == 320


def test_a_report_that_was_read_back_shows_what_its_json_holds(browser):
    browser.open(Report.from_dict(report_of(*two_layers()).to_dict()).to_html())
    assert column(browser, "tensors", "Size") == [f"{size}.0 MiB" for size in (17, 8, 8, 4, 2, 1)]
    assert "activations 12.0 MiB" in each(browser, "#gpu .legend span")
    assert each(browser, "#ops", "node.hidden") == [True]
    browser.click("#gpu .area", across=0.7)
    assert each(browser, "#gpu .legend span") == ["all tensors 17.0 MiB"]
    assert rows(browser, "tensors") == []
    assert "only at the compute device's peak" in each(browser, "#tensors .empty:not([hidden])")[0]


def test_the_stored_report_has_its_whole_page(browser):
    stored = json.loads((Path(__file__).parent / "data/report_schema_1.json").read_bytes())
    browser.open(Report.from_dict(stored).to_html())
    assert each(browser, "figure", "node.id") == ["gpu", "cpu"]
    counts = [len(stored[key]) + 1 for key in ("at_peak", "layers", "ops")]
    assert each(browser, "table", "Number(node.ariaRowCount)") == counts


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


def test_the_frame_works_and_is_cut_off_from_the_notebook(browser):
    browser.open(f"<!doctype html><h1>Notebook</h1>{report_of(*two_layers())._repr_html_()}")
    assert each(browser, "iframe", "node.contentDocument") == [None]
    assert each(browser, "body", "getComputedStyle(node).margin") == ["8px"]  # the page's own is 0
    browser.enter_frame()
    assert each(browser, "#tensors h2") == ["40.0 MiB alive on the GPU at the peak"]
