"""Reads what a page shows."""

import json

CHART = "#timeline .area"


def each(browser, selector, expression="node.textContent"):
    return browser.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => {expression})")


def shown(browser, selector):
    return [text for text in each(browser, selector, "node.checkVisibility() && node.textContent") if text]


def box(browser, selector):
    return each(browser, selector, "node.getBoundingClientRect().toJSON()")[0]


def column(browser, table, title, expression="node.textContent"):
    return each(browser, f"#{table} td:nth-child({_position(browser, table, title)})", expression)


def rows(browser, table, *titles):
    return [list(row) for row in zip(*(column(browser, table, title) for title in titles), strict=True)]


def sort(browser, table, title):
    browser.click(f"#{table} th:nth-child({_position(browser, table, title)}) button")


def chosen(browser):
    return int(each(browser, CHART, "node.ariaValueNow")[0])


def colors(browser, canvas, across=None, down=None):
    """For each canvas, one column or row of its pixels as CSS colours; None where nothing is drawn."""
    line = f"node.width * {across}, 0, 1, node.height" if down is None else f"0, node.height * {down}, node.width, 1"
    return [
        [f"#{bytes(data[i : i + 3]).hex()}" if data[i + 3] else None for i in range(0, len(data), 4)]
        for data in each(browser, canvas, f"[...node.getContext('2d').getImageData({line}).data]")
    ]


def color_of(browser, name):
    return browser.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")


def height_of(browser, line):
    """Above the floor of the timeline, in pixels."""
    return box(browser, CHART)["bottom"] - box(browser, f"{CHART} {line}")["bottom"]


def _position(browser, table, title):
    return each(browser, f"#{table} th").index(title) + 1
