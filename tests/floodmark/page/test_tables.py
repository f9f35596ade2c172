"""The tree and the tables. The sizes come from the table in small_reports.two_layers."""

from random import Random

import pytest

from benchmarks.page_speed import chain_report
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.report.page.modules import Modules
from tests.floodmark.page.reading import CHART, box, chosen, column, each, rows, shown, sort
from tests.floodmark.small_reports import report_of, two_layers

OF_A_TENSOR = ("Size", "Layer", "Shape", "Kept for", "Category", "Made by")


def with_weights(sizes):
    """One op, during which each layer holds that many MiB of weights."""
    weights = [Tensor(name, (size, MIB), "uint8", "weights", name, GPU) for name, size in sizes.items()]
    graph = Graph([Op("run", "NoOp", weights, [], plan=Plan(GPU))], weights, [])
    return report_of(graph, [Layer(name, "Linear") for name in sizes])


def test_a_click_lists_the_tensors_alive_during_that_op(browser):
    browser.open(report_of(*two_layers()).to_html(), width=1920)
    assert each(browser, "#alive h2") == ["40.0 MiB alive on the GPU at the peak"]
    assert column(browser, "tensors", "Size") == [f"{size}.0 MiB" for size in (17, 8, 8, 4, 2, 1)]
    browser.click(CHART, 0.7)
    assert each(browser, "#moment") == ["Op 4 of 5, backward: MatMul in encoder (encoder/encode_grad)"]
    assert rows(browser, "tensors", *OF_A_TENSOR) == [
        ["8.0 MiB", "head", "uint8[8, 1048576]", "the gradient of encoder", "gradients", "Mul"],
        ["4.0 MiB", "encoder", "uint8[4, 1048576]", "the gradient of encoder", "activations", "MatMul"],
        ["2.0 MiB", "encoder", "uint8[2, 1048576]", "the layer's weights", "weights", "Variable"],
        ["2.0 MiB", "encoder", "uint8[2, 1048576]", "the update of encoder", "gradients", "MatMul"],
        ["1.0 MiB", "encoder", "uint8[1, 1048576]", "the batch", "inputs", "Input"],
    ]
    assert rows(browser, "tree", "Size", "Layer") == [["9.0 MiB", "encoder"], ["8.0 MiB", "head"]]
    assert "gradients 10.0 MiB" in each(browser, "#timeline .legend button")


def test_a_tensor_that_outlives_its_last_reader_says_so(browser):
    graph, layers = two_layers()
    graph.ops[4].plan.holds = (graph.ops[1].outputs[0],)
    browser.open(report_of(graph, layers).to_html(), width=1920)
    reasons = []
    for across in (0.5, 0.7):
        browser.click(CHART, across)
        reasons += [why for why, op in rows(browser, "tensors", "Kept for", "Made by") if op == "Softmax"]
    assert reasons == ["the gradient of head", "a later reader or reuse of its buffer"]


@pytest.mark.parametrize("seed", range(3))
def test_the_tensors_and_the_tree_at_the_peak_are_the_reports_on_any_graph(browser, seed):
    random, ops = Random(seed), []
    tensors = [Tensor("x", (8,), "float32", "inputs", "steps", GPU)]
    for index in range(30):
        inputs = random.choices(tensors, k=2)
        tensors.append(Tensor(f"t{index}", (random.choice([300, 70_000]),), "float32", count=random.choice([1, 3])))
        phase = "forward" if index < 15 else "backward"
        ops.append(Op(f"op{index}", "Add", inputs, tensors[-1:], random.choice(["steps", "b"]), phase, plan=Plan(GPU)))
    layers = [Layer("steps", "TimeDistributed", unrolled=True), Layer("b", "Dense")]
    report = report_of(Graph(ops, tensors[:1], tensors[-1:]), layers)
    browser.open(report.to_html(), width=1920)
    found, expected = report.to_dict(), []
    for t in found["at_peak"]:
        shape = (f"{t['count']} x " if t["count"] > 1 else "") + f"float32{t['shape']}"
        expected.append([format_bytes(t["bytes"]), t["layer"], shape, t["kept_for"], t["category"], t["op"]])
    assert sorted(rows(browser, "tensors", *OF_A_TENSOR)) == sorted(expected)
    held = dict(zip(column(browser, "tree", "Layer"), column(browser, "tree", "Size", "node.title"), strict=True))
    assert held == {layer["name"]: f"{layer['bytes_at_peak']:,} bytes" for layer in found["layers"]}


def test_the_tree_adds_up_modules_and_narrows_the_tensors_to_one(browser):
    sizes = {"net.blocks.0": 1, "net.blocks.0.attention": 8, "net.blocks.0.mlp": 3, "net.blocks.1.mlp": 2, "head": 6}
    browser.open(with_weights(sizes).to_html(), width=1920)
    assert rows(browser, "tree", "Size", "Share", "Layer") == [
        ["14.0 MiB", "70%", "net \u203a blocks"],
        ["12.0 MiB", "60%", "blocks.0"],
        ["8.0 MiB", "40%", "attention"],
        ["3.0 MiB", "15%", "mlp"],
        ["1.0 MiB", "5%", "(its own tensors)"],
        ["2.0 MiB", "10%", "blocks.1 \u203a mlp"],
        ["6.0 MiB", "30%", "head"],
    ]
    widths = each(browser, "#icicle button", "node.getBoundingClientRect().width")
    assert [20 * width / widths[0] for width in widths] == pytest.approx([20, 14, 6, 12, 2, 8, 3, 1], abs=0.05)
    browser.click("#icicle button:nth-child(4)")
    assert column(browser, "tensors", "Size") == ["8.0 MiB", "3.0 MiB", "1.0 MiB"]
    assert each(browser, "#icicle .label span") == ["net \u203a blocks.0", "attention", "mlp", "(its own tensors)"]
    assert each(browser, "#timeline .curve-key") == ["net \u203a blocks.0 12.0 MiB"]
    browser.click("#tree tbody tr:nth-child(1) .caret")
    assert column(browser, "tree", "Size") == ["14.0 MiB", "6.0 MiB"]
    browser.click("#tree tbody tr:nth-child(2)")
    assert column(browser, "tensors", "Layer") == ["head"]
    browser.click("#all-layers")
    assert len(column(browser, "tensors", "Layer")) == 5


def test_the_layers_of_keras_nest_by_their_depth():
    depths = {"model": 0, "base": 1, "conv": 2, "model/base/dense": 2, "tf.math.add": 1}
    tree = Modules([Layer(name, "Layer", depth=depth) for name, depth in depths.items()])
    found = [tree.modules[tree.number_of(name)] for name in depths]
    assert [x.name for x in found] == ["model", "base", "conv", "dense", "tf.math.add"]
    assert [tree.modules[x.parent].name for x in found] == ["", "", "base", "base", ""]


def test_every_table_has_the_rows_of_the_chosen_device(browser):
    graph, layers = two_layers()
    graph.ops[1].plan.device = graph.ops[2].plan.device = HOST  # the head, with its 8 + 8 + 17
    browser.open(report_of(graph, layers).to_html())
    assert each(browser, "#ops h2") == ["Ops on the GPU"]
    assert column(browser, "ops", "Op") == ["1", "4", "5"]
    assert column(browser, "layers", "Layer") == ["encoder"]
    browser.click("#devices [value=cpu]")
    assert each(browser, "#ops h2") == ["Ops on the host"]
    assert rows(browser, "ops", "Op", "Alive") == [["2", "9.0 MiB"], ["3", "34.0 MiB"]]
    assert rows(browser, "layers", "Layer", "At peak") == [["head", "33.0 MiB"], ["encoder", "1.0 MiB"]]
    assert each(browser, "#alive h2") == ["34.0 MiB alive in the host's RAM at the peak"]


@pytest.mark.parametrize("width", [390, 1920])
def test_no_figure_is_cut_or_off_the_screen(browser, width):
    browser.open(report_of(*two_layers(60 * MIB, second="long/" * 60)).to_html(), width)  # up to 1,020.0 MiB
    is_whole = "node.scrollWidth <= node.clientWidth && node.getBoundingClientRect().right <= innerWidth"
    assert set(each(browser, "td.number, th", is_whole)) == {True}
    assert set(each(browser, ".scroller", "node.scrollWidth <= node.clientWidth")) == {True}
    for table, titles in {"ops": {"Alive", "Type"}, "layers": {"At peak", "Layer"}, "tensors": {"Size"}}.items():
        assert titles <= set(each(browser, f"#{table} th"))
    browser.click("#ops tbody tr:nth-child(3)")
    assert {"Scratch 1,069,547,520 bytes", f"Layer {'long/' * 60}"} <= set(shown(browser, "#ops .detail span"))


def test_p_goes_to_the_peak_after_a_click_in_any_table(browser):
    browser.open(report_of(*two_layers()).to_html())
    for table in ("tree", "tensors", "layers", "ops"):
        browser.press("ArrowRight")
        browser.click(f"#{table} tbody tr")
        assert chosen(browser) != 3
        browser.press("P")
        assert chosen(browser) == 3
    browser.click("#ops input")
    browser.press("ArrowRight")
    browser.type("p")
    assert each(browser, "#ops input", "node.value") == ["p"]


def test_the_table_of_ops_chooses_by_key_and_leads_to_the_timeline(browser):
    browser.open(report_of(*two_layers()).to_html(), height=700)
    assert each(browser, "#ops td button", "node.tabIndex") == [-1] * 5  # the table is one stop for Tab
    browser.click("#ops tbody tr")
    browser.press("ArrowDown")
    assert each(browser, "#alive h2") == ["15.0 MiB alive on the GPU at this op"]
    browser.click("#ops tbody tr:nth-child(4) button")
    assert chosen(browser) == 4
    assert box(browser, "nav")["bottom"] <= box(browser, "#peak")["top"] < box(browser, CHART)["bottom"] <= 700


def test_tables_sort_by_value_and_filter_by_each_word(browser):
    browser.open(report_of(*two_layers(first="layer_10", second="layer_9")).to_html())
    sort(browser, "ops", "Alive")
    assert column(browser, "ops", "Alive") == [f"{size}.0 MiB" for size in (40, 17, 15, 7, 5)]
    sort(browser, "ops", "Alive")
    assert column(browser, "ops", "Op") == ["5", "1", "2", "4", "3"]
    assert each(browser, "#ops th[aria-sort=ascending]") == ["Alive"]
    sort(browser, "layers", "Layer")
    sort(browser, "layers", "Layer")
    assert column(browser, "layers", "Layer") == ["layer_10", "layer_9"]
    browser.click("#ops input")
    browser.type("matmul")
    assert column(browser, "ops", "Op") == ["1", "4"]
    browser.type("  back")
    assert column(browser, "ops", "Op") == ["4"]


def test_a_long_table_keeps_few_rows_and_scrolls_to_its_last(browser):
    browser.open(chain_report(1500).to_html())
    browser.evaluate("document.querySelector('#ops .scroller').scrollTop = 1e7")
    browser.settle()
    assert len(numbers := column(browser, "ops", "Op")) < 50 and numbers[-1] == "3,000"
    last_row, scroller = box(browser, "#ops tbody tr:last-child"), box(browser, "#ops .scroller")
    assert last_row["bottom"] == pytest.approx(scroller["bottom"], abs=2)
