"""The timeline, its lanes and the lifetimes. The sizes come from the table in small_reports.two_layers."""

import keras
import pytest

import floodmark
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.units import GIB, MIB, format_bytes
from tests.floodmark.page.reading import CHART, box, chosen, color_of, colors, column, each, height_of, shown
from tests.floodmark.small_reports import report_of, two_layers

CANVAS = f"{CHART} canvas"


def flat(length, spikes):
    """Each op takes 1 MiB of scratch, but for the spikes."""
    ops = [Op(f"op{i}", "NoOp", [], [], "a", plan=Plan(GPU, spikes.get(i, 1) * MIB)) for i in range(length)]
    return report_of(Graph(ops, [], []), [Layer("a", "Dense")])


def axis(browser):
    return [int(label.replace(",", "")) for label in each(browser, "#timeline .axis span")]


@pytest.mark.parametrize(("width", "height"), [(1920, 950), (1280, 650), (390, 750)])
def test_the_timeline_is_wide_and_whole_on_the_first_screen(browser, width, height):
    browser.open(report_of(*two_layers()).to_html(), width, height)
    chart = box(browser, CHART)
    assert chart["width"] > 0.72 * width and chart["height"] >= 200
    assert box(browser, "#timeline .axis")["bottom"] <= height
    assert axis(browser)[-1] in (4, 5)


def test_the_chart_stacks_categories_on_the_scale_of_its_lines(browser):
    browser.open(report_of(*two_layers()).to_html())
    pixels_per_mib = height_of(browser, ".capacity") / 64
    assert height_of(browser, ".needed") == pytest.approx(50 * pixels_per_mib, abs=1)
    [at_peak] = colors(browser, CANVAS, 0.5)
    for category, size in {"weights": 2, "inputs": 1, "activations": 12, "gradients": 8, "scratch": 17}.items():
        assert at_peak.count(color_of(browser, category)) == pytest.approx(size * pixels_per_mib, abs=1.1)


def test_the_dark_scheme_colours_the_canvas_too(chromium):
    chromium.open(report_of(*two_layers()).to_html(), dark=True)
    assert color_of(chromium, "paper") < "#8"
    assert color_of(chromium, "scratch") in colors(chromium, CANVAS, 0.5)[0]


def test_a_capacity_far_from_the_curve_leaves_it_readable(browser):
    browser.open(report_of(*two_layers(), capacity=80 * GIB).to_html())
    assert each(browser, ".beyond") == ["\u2191 capacity 80.0 GiB"]
    assert height_of(browser, ".needed") > 0.8 * box(browser, CHART)["height"]
    browser.open(report_of(*two_layers(), capacity=MIB).to_html())
    assert height_of(browser, ".capacity") == pytest.approx(height_of(browser, ".needed") / 50, abs=1)


def test_hovering_tells_of_an_op_without_choosing_it(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.hover(CHART, 0.7)
    opening = ["Op 4 of 5, backward", "MatMul in encoder", "Alive17.0 MiB"]
    parts = ["gradients10.0 MiB", "activations4.0 MiB", "inputs1.0 MiB", "weights2.0 MiB"]
    assert shown(browser, ".tip p") == opening + parts
    assert chosen(browser) == 3
    browser.hover("h1")
    assert shown(browser, ".tip") == []


def test_a_category_can_be_left_out(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.click("#timeline .legend [value=scratch]")
    [at_peak] = colors(browser, CANVAS, 0.5)
    assert color_of(browser, "scratch") not in at_peak
    assert at_peak.count(color_of(browser, "gradients")) / sum(map(bool, at_peak)) == pytest.approx(8 / 23, abs=0.01)
    assert each(browser, ".level") == []  # a part of the bytes is not to be read against the capacity


def test_the_keys_choose_an_op(browser):
    browser.open(report_of(*two_layers()).to_html())
    browser.press("ArrowRight")  # before anything has the focus
    assert chosen(browser) == 4
    browser.click(CHART, 0.5)
    for key, op in [("ArrowLeft", 2), ("Home", 1), ("ArrowLeft", 1), ("End", 5), ("ArrowRight", 5), ("p", 3)]:
        browser.press(key)
        assert chosen(browser) == op


def test_spikes_of_one_op_among_thousands_are_drawn_and_the_peak_is_easy_to_hit(browser):
    browser.open(flat(5000, {1200: 45, 2503: 50}).to_html())
    [halfway_up] = colors(browser, CANVAS, down=0.5)
    lesser, peak = (at for at, color in enumerate(halfway_up) if color)
    for pixel, op in [(lesser, 1201), (peak - 6, 2504), (lesser, 1201), (peak + 6, 2504)]:
        browser.click(CHART, (pixel + 0.5) / len(halfway_up))
        assert chosen(browser) == op
    browser.click(CHART, 0.9)
    browser.click("#peak")
    assert chosen(browser) == 2504


def test_a_drag_zooms_and_the_view_follows_the_choice(browser):
    browser.open(flat(1000, {900: 50}).to_html())
    browser.drag(CHART, 0.2, 0.3)
    assert 200 <= axis(browser)[0] <= 210 and 290 <= axis(browser)[-1] <= 300
    assert (chosen(browser), each(browser, "#peak")) == (901, ["Peak 50.0 MiB \u2192"])
    assert sum(map(bool, colors(browser, CANVAS, 0.5)[0])) > 0.8 * box(browser, CHART)["height"]  # the scale follows
    browser.click(CHART, 0.5)
    assert chosen(browser) == pytest.approx(251, abs=1)
    browser.press("p")
    assert 850 <= axis(browser)[0] < 901 < axis(browser)[-1] <= 951
    browser.click(".overview", 0.5)
    assert 440 <= axis(browser)[0] < axis(browser)[-1] <= 560
    browser.click("#zoom-reset")
    assert axis(browser)[0] <= 100 and axis(browser)[-1] >= 900
    browser.press("+")
    assert 450 <= axis(browser)[0] <= 500  # half of the ops, with the chosen one where it was
    browser.press("-")
    assert each(browser, "#zoom-out", "node.disabled") == [True]


def test_the_wheel_zooms_only_with_control(chromium):
    chromium.open(flat(1000, {}).to_html())
    chart = box(chromium, CHART)
    for control, is_whole in [(0, True), (2, False)]:
        turn = {"x": chart["x"] + 100, "y": chart["y"] + 100, "deltaX": 0, "deltaY": -100, "modifiers": control}
        chromium.call("Input.dispatchMouseEvent", type="mouseWheel", **turn)
        chromium.settle()
        assert each(chromium, "#zoom-reset", "node.disabled") == [is_whole]


def test_a_finger_chooses_by_a_tap_and_zooms_by_a_drag(chromium):
    chromium.open(flat(100, {}).to_html(), width=390)
    chart = box(chromium, CHART)
    for shares in ([0.505], [0.205, 0.3, 0.395]):
        first, *rest = ([{"x": chart["x"] + share * chart["width"], "y": chart["y"] + 50}] for share in shares)
        for kind, points in [("touchStart", first), *(("touchMove", points) for points in rest), ("touchEnd", [])]:
            chromium.call("Input.dispatchTouchEvent", type=kind, touchPoints=points)
        chromium.settle()
    assert chosen(chromium) == 51
    assert 21 <= min(axis(chromium)) <= max(axis(chromium)) <= 40


def test_each_phase_has_a_lane_marked_where_its_ops_run(browser):
    graph, layers = two_layers()
    graph.ops[0].phase = "update"
    browser.open(report_of(graph, layers).to_html())
    assert each(browser, ".lane.phase") == ["forward", "backward", "update"]
    marks = [[any(lane) for lane in colors(browser, ".phase canvas", x / 10)] for x in (1, 3, 5, 7, 9)]
    assert marks == [[0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]]


@pytest.fixture(scope="module")
def recurrent():
    def build():
        first = keras.layers.LSTM(32, return_sequences=True, name="an_encoder_with_quite_a_long_name")
        return keras.Sequential([keras.Input((50, 8)), first, keras.layers.GRU(16, name="gru"), keras.layers.Dense(1)])

    return floodmark.analyze(build, device="T4", by="op")


def test_a_cudnn_loop_is_marked_at_its_own_kernels_with_a_whole_label(browser, recurrent):
    found = recurrent.to_dict()
    browser.open(recurrent.to_html(), width=390)
    labels = each(browser, ".loop button", "[node.textContent, node.getBoundingClientRect().right]")
    lanes = colors(browser, ".loop canvas", down=0.5)
    for loop, (label, right), lane in zip(found["loops"], labels, lanes, strict=True):
        kernels = [at for at, op in enumerate(found["ops"]) if op["layer"] == loop["layer"] and "RNN" in op["type"]]
        assert loop["first"] == loop["last"] == kernels[0]
        assert label == f"{loop['layer']}: 50 timesteps, each keeps {format_bytes(loop['bytes_per_step'])}"
        assert right <= 390
        starts = [at for at in range(1, len(lane)) if lane[at] and not lane[at - 1]]
        assert starts == pytest.approx([at * len(lane) / len(found["ops"]) for at in kernels], abs=1)
    assert len(labels) == 2


def test_a_lifetime_is_a_bar_as_long_as_it_lives_and_as_thick_as_it_is_large(browser):
    browser.open(report_of(*two_layers()).to_html())
    kept, gradients = color_of(browser, "retained"), color_of(browser, "gradients")
    during = [colors(browser, "#lifetimes canvas", (op + 0.01) / 5)[0] for op in range(5)]  # clear of the labels
    pixels_per_mib = during[2].count(color_of(browser, "scratch")) / 17
    assert [x.count(kept) / pixels_per_mib for x in during] == pytest.approx([4, 12, 12, 4, 0], abs=0.3)
    assert [x.count(gradients) / pixels_per_mib for x in during] == pytest.approx([0, 0, 8, 10, 2], abs=0.3)
    assert "kept for the backward pass 12.0 MiB" in each(browser, "#lifetimes .legend > span")
    assert "Left out: 3.0 MiB alive throughout." in each(browser, "#lifetimes .heading p")[0]
    browser.click("#lifetimes .area", 0.1, down=0.97)
    tip = ["MatMul in encoder", "uint8[4, 1048576]4.0 MiB", "Kept for the gradient of encoder"]
    assert shown(browser, "#lifetimes .tip p") == [*tip, "Alive during ops 1 to 4"]
    assert chosen(browser) == 1


def test_a_chain_of_tensors_is_no_staircase_and_none_is_kept_for_a_backward_pass(browser):
    tensors = [Tensor(f"t{i}", (MIB,), "uint8") for i in range(300)]
    ops = [Op(f"op{i}", "Neg", tensors[i - 1 : i], [y], "a", plan=Plan(GPU)) for i, y in enumerate(tensors)]
    browser.open(report_of(Graph(ops, [], []), [Layer("a", "Dense")]).to_html())
    [pixels] = colors(browser, "#lifetimes canvas", 150.5 / 300)
    assert set(pixels) == {None, color_of(browser, "activations")}
    assert sum(map(bool, pixels)) > len(pixels) / 4


@pytest.mark.parametrize("unit", [2**60 + 1, 10**320 + 1], ids=["beyond exact floats", "beyond any float"])
def test_huge_sizes_stay_exact(browser, unit):
    browser.open(report_of(*two_layers(unit)).to_html())
    assert column(browser, "ops", "Alive", "node.title") == [f"{n * unit:,} bytes" for n in (7, 15, 40, 17, 5)]
    assert column(browser, "ops", "Alive")[2] == format_bytes(40 * unit)
    assert column(browser, "tensors", "Shape")[0] == f"uint8[{17 * unit}]"
    [at_peak] = colors(browser, CANVAS, 0.5)
    assert sum(map(bool, at_peak)) == pytest.approx(height_of(browser, ".needed"), abs=1.1)
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
