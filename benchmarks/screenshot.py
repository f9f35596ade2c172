"""Remakes docs/report.png. Usage: python -m benchmarks.screenshot"""

from pathlib import Path

import floodmark
from benchmarks.browser import launch
from benchmarks.models.reference import vocabulary_one_hot

_WIDTH = 1400


def main() -> None:
    html = floodmark.analyze(vocabulary_one_hot, batch=768, device="T4").to_html()
    with launch() as browser:
        browser.open(html, _WIDTH)
        for _ in range(3):  # the chart's height follows the window's
            last_row = "document.querySelector('#tensors tbody tr:nth-child(4)').getBoundingClientRect()"
            browser.open(html, _WIDTH, height=round(browser.evaluate(f"{last_row}.bottom")))
        if browser.problems:
            raise SystemExit(f"The page failed: {browser.problems}")
        (Path(__file__).parents[1] / "docs/report.png").write_bytes(browser.screenshot())


if __name__ == "__main__":
    main()
