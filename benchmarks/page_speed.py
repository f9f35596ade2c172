"""Times the HTML page of a training step with 100,000 ops. Usage: python -m benchmarks.page_speed"""

import time
from collections.abc import Callable
from random import Random

from benchmarks.browser import Browser, launch
from floodmark import Report
from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.step import Layer, Origin, Step
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.settings import Settings


def chain_report(length: int) -> Report:
    """An op forward and one backward for each layer. Every activation is alive at the peak: the longest table."""
    random = Random(0)
    flowing = batch = Tensor("x", (32, 64), "float32", "inputs")
    layers, forward, backward = [], [], []
    for index in range(length):
        name, shape = f"block_{index}", (32, random.randrange(64, 4096))
        output = Tensor(f"{name}/Relu:0", shape, "float32")
        forward.append(Op(f"{name}/Relu", "Relu", [flowing], [output], name))
        layers.append(Layer(name, "Dense", output.nbytes, shape))
        flowing = output
    for op in reversed(forward):
        name = f"gradient_tape/{op.layer}/ReluGrad"
        gradient = Tensor(f"{name}:0", op.inputs[0].shape, "float32")
        backward.append(Op(name, "ReluGrad", [flowing, *op.outputs], [gradient], op.layer, "backward"))
        flowing = gradient
    graph = Graph(forward + backward, [batch], [])
    timeline = simulate(graph)
    peak = timeline.peak(HOST)
    step = Step(graph, "training", 32, "tensorflow", 0, layers, origin=Origin("keras", None, "none"))
    return Report(Analysis(Settings(), step, Execution(timeline, {HOST: Demand(peak, peak, peak, 0)})))


def cpu_seconds(browser: Browser) -> float:
    """Of this process and the page's."""
    metrics = {metric["name"]: metric["value"] for metric in browser.call("Performance.getMetrics")["metrics"]}
    return time.process_time() + metrics["ProcessTime"]


def main() -> None:
    report, pages = chain_report(50_000), []
    scroll = "document.querySelector('#ops .scroller').scrollTop = 2e6"
    with launch() as browser:
        actions: dict[str, Callable[[], object]] = {
            "write the page": lambda: pages.append(report.to_html()),
            "open it": lambda: browser.open(pages[0]),
            "choose an op near the peak": lambda: browser.click("#timeline .area", 0.48),
            "hover over another": lambda: browser.hover("#timeline .area", 0.3),
            "zoom in": lambda: browser.drag("#timeline .area", 0.2, 0.7),
            "choose a layer in the tree": lambda: browser.click("#tree tbody tr"),
            "move to the next op": lambda: browser.press("ArrowRight"),
            "sort the ops by name": lambda: browser.click("#ops th:nth-child(8) button"),
            "sort the ops by size": lambda: browser.click("#ops th:nth-child(2) button"),
            "scroll the ops": lambda: (browser.evaluate(scroll), browser.settle()),
            "filter the ops": lambda: (browser.click("#ops input"), browser.type("block_4")),
        }
        browser.open("")  # starts the process that shows files
        browser.call("Performance.enable")
        for label, action in actions.items():
            wall, cpu = time.perf_counter(), cpu_seconds(browser)
            action()
            print(f"{label:<28}{time.perf_counter() - wall:6.2f} s, CPU {cpu_seconds(browser) - cpu:5.2f} s")
        if browser.problems:
            raise SystemExit(f"The page failed: {browser.problems}")
    print(f"The page takes {len(pages[0]) / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
