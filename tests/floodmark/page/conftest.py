"""The page is used in real browsers: in Chromium, and with the slow tests in Firefox too."""

import pytest

from benchmarks.browser import Chromium, find, launch


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def started(request):
    if find(request.param) is None:
        pytest.skip(f"{request.param} is not on PATH")
    with launch(request.param) as browser:
        yield browser


@pytest.fixture
def browser(started):
    yield started
    assert started.problems == []


@pytest.fixture
def chromium(started):
    if not isinstance(started, Chromium):
        pytest.skip("It needs the DevTools protocol")
    return started
