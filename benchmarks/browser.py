"""Headless Chromium and Firefox, for the page's tests, timings and screenshot."""

import json
import os
import re
import select
import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

_PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
_CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --disable-dev-shm-usage --hide-scrollbars --disable-lcd-text --remote-debugging-pipe "
    "--disable-features=IsolateSandboxedIframes"  # keeps a frame within reach of its tab's session
)
_PATIENCE_SECONDS = 120
_NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
_WEBDRIVER_KEYS = {
    **{"Tab": "\ue004", "Enter": "\ue006", "Escape": "\ue00c", "End": "\ue010", "Home": "\ue011"},
    **{"ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"},
}
Point = tuple[float, float]


def find(browser: str) -> str | None:
    return next(filter(None, map(shutil.which, _PROGRAMS[browser] if os.name == "posix" else ())), None)


@contextmanager
def launch(browser: str = "chromium") -> Iterator["Browser"]:
    program = find(browser)
    if program is None:
        raise SystemExit(f"This needs {browser} on PATH, such as Debian's package {_PROGRAMS[browser][0]}.")
    start = _chromium if browser == "chromium" else _firefox
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, start(program, Path(folder)) as started:
        yield started


@contextmanager
def _chromium(program: str, folder: Path) -> Iterator["Browser"]:
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium refuses to start otherwise
    command = [program, *_CHROMIUM_FLAGS.split(), *as_root, f"--user-data-dir={folder}/profile", "about:blank"]
    # The protocol runs over descriptors 3 and 4.
    wired = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    with subprocess.Popen(wired, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Chromium(process, folder)
        finally:
            process.terminate()


@contextmanager
def _firefox(program: str, folder: Path) -> Iterator["Browser"]:
    (profile := folder / "profile").mkdir()
    command = [program, "--headless", "--no-remote", "--profile", str(profile), "--remote-debugging-port", "0"]
    log, environment = folder / "log", {**os.environ, "HOME": str(folder)}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not (address := re.search(r"listening on (ws://\S+)\n", log.read_text())):  # it picks a free port
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Firefox did not start: {log.read_text()}")
                time.sleep(0.1)
            with connect(f"{address[1]}/session", max_size=None, proxy=None, ping_interval=None) as socket:
                yield Firefox(socket, folder)
        finally:
            process.terminate()


class Browser(ABC):
    """One tab. `problems` lists the exceptions since the page was opened; in Chromium, policy violations too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent = 0
        self.problems: list[str] = []

    @abstractmethod
    def call(self, method: str, **params: Any) -> dict[str, Any]: ...

    @abstractmethod
    def evaluate(self, expression: str) -> Any: ...

    @abstractmethod
    def screenshot(self) -> bytes: ...

    @abstractmethod
    def _load(self, url: str, width: int, height: int, dark: bool) -> None: ...

    @abstractmethod
    def _mouse(self, path: list[Point], is_pressed: bool) -> None: ...

    @abstractmethod
    def _key(self, key: str) -> None: ...

    def open(self, html: str, width: int = 1160, height: int = 900, dark: bool = False) -> None:
        """Returns once nothing on the page is busy. Only Chromium can be made dark."""
        path = self._folder / f"{self._sent}.html"
        path.write_text(html, encoding="utf-8")
        self.problems = []
        self._load(path.as_uri(), width, height, dark)
        self.settle()

    def settle(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.evaluate(f"{_NEXT_FRAME}.then(() => !!document.querySelector('[aria-busy]'))") and not self.problems:
            if time.monotonic() > deadline:
                raise RuntimeError("The page stays busy.")

    def _point(self, selector: str, across: float, down: float) -> Point:
        """At those shares of the element's width and height, once that is in view and under nothing."""
        found = f"document.querySelector({json.dumps(selector)})"
        place = f"{found}.getBoundingClientRect().toJSON()"
        box = self.evaluate(place)
        if box["top"] < 100 or box["bottom"] > self.evaluate("innerHeight"):
            self.evaluate(f"{found}.scrollIntoView({{block: 'center'}})")
            self.settle()
            box = self.evaluate(place)
        return box["x"] + across * box["width"], box["y"] + down * box["height"]

    def hover(self, selector: str, across: float = 0.5, down: float = 0.5) -> None:
        self._mouse([self._point(selector, across, down)], is_pressed=False)
        self.settle()

    def click(self, selector: str, across: float = 0.5, down: float = 0.5) -> None:
        self._mouse([self._point(selector, across, down)], is_pressed=True)
        self.settle()

    def drag(self, selector: str, start: float, end: float) -> None:
        self._mouse([self._point(selector, across, 0.5) for across in (start, end)], is_pressed=True)
        self.settle()

    def press(self, key: str) -> None:
        self._key(key)
        self.settle()

    def type(self, text: str) -> None:
        for key in text:
            self._key(key)
        self.settle()


class Chromium(Browser):
    """Driven over the DevTools protocol's pipe."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        super().__init__(folder)
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout
        self._unread = b""
        self._session: dict[str, str] = {}
        self._context: dict[str, int] = {}
        self._loaded = False
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        self._sent += 1
        request = {"id": self._sent, "method": method, "params": params, **self._session}
        self._requests.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._sent:
            pass
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return dict(message["result"])

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._replies], [], [], _PATIENCE_SECONDS)
            if not ready or not (chunk := self._replies.read(2**20)):
                raise RuntimeError(f"Chromium stopped answering. The page's problems: {self.problems}")
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message: dict[str, Any] = json.loads(text)
        event, details = message.get("method"), message.get("params", {})
        if event == "Runtime.exceptionThrown" or (event == "Log.entryAdded" and details["entry"]["level"] == "error"):
            self.problems.append(json.dumps(details))
        self._loaded |= event == "Page.loadEventFired"
        return message

    def _load(self, url: str, width: int, height: int, dark: bool) -> None:
        self.call("Emulation.setDeviceMetricsOverride", mobile=False, width=width, height=height, deviceScaleFactor=1)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self._context, self._loaded = {}, False
        self.call("Page.navigate", url=url)
        while not self._loaded:
            self._receive()

    def enter_frame(self) -> None:
        """From here on, evaluate in the page's first frame."""
        frame = self.call("Page.getFrameTree")["frameTree"]["childFrames"][0]["frame"]
        self._context = {"contextId": self.call("Page.createIsolatedWorld", frameId=frame["id"])["executionContextId"]}
        self.settle()

    def evaluate(self, expression: str) -> Any:
        reply = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True, **self._context
        )
        if "exceptionDetails" in reply:
            raise RuntimeError(f"{expression}: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def _mouse(self, path: list[Point], is_pressed: bool) -> None:
        def send(kind: str, point: Point, **more: object) -> None:
            self.call("Input.dispatchMouseEvent", type=kind, x=point[0], y=point[1], **more)

        send("mouseMoved", path[0])
        if is_pressed:
            send("mousePressed", path[0], button="left", clickCount=1)
            for point in path[1:]:
                send("mouseMoved", point, button="left")
            send("mouseReleased", path[-1], button="left", clickCount=1)

    def _key(self, key: str) -> None:
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=key if len(key) == 1 else "")
        self.call("Input.dispatchKeyEvent", type="keyUp", key=key)

    def screenshot(self) -> bytes:
        return b64decode(self.call("Page.captureScreenshot")["data"])


class Firefox(Browser):
    """Driven over WebDriver BiDi."""

    def __init__(self, socket: ClientConnection, folder: Path) -> None:
        super().__init__(folder)
        self._socket = socket
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self._tab = self.call("browsingContext.create", type="tab")["context"]

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        self._sent += 1
        self._socket.send(json.dumps({"id": self._sent, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(_PATIENCE_SECONDS))).get("id") != self._sent:
            if message.get("method") == "log.entryAdded" and message["params"]["level"] == "error":
                self.problems.append(json.dumps(message["params"]))
        if message["type"] == "error":
            raise RuntimeError(f"{method}: {message['message']}")
        return dict(message["result"])

    def _load(self, url: str, width: int, height: int, dark: bool) -> None:
        self.call("browsingContext.setViewport", context=self._tab, viewport={"width": width, "height": height})
        self.call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression: str) -> Any:
        as_json = f"(async () => JSON.stringify((await ({expression})) ?? null))()"
        reply = self.call("script.evaluate", expression=as_json, target={"context": self._tab}, awaitPromise=True)
        if reply["type"] == "exception":
            raise RuntimeError(f"{expression}: {reply['exceptionDetails']['text']}")
        return json.loads(reply["result"]["value"])

    def _perform(self, kind: str, actions: list[dict[str, Any]]) -> None:
        self.call("input.performActions", context=self._tab, actions=[{"type": kind, "id": kind, "actions": actions}])

    def _mouse(self, path: list[Point], is_pressed: bool) -> None:
        first, *rest = ({"type": "pointerMove", "x": x, "y": y} for x, y in path)
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._perform("pointer", [first, down, *rest, up] if is_pressed else [first])
        self.call("input.releaseActions", context=self._tab)  # or the next click would make this a double one

    def _key(self, key: str) -> None:
        self._perform("key", [{"type": kind, "value": _WEBDRIVER_KEYS.get(key, key)} for kind in ("keyDown", "keyUp")])

    def screenshot(self) -> bytes:
        return b64decode(self.call("browsingContext.captureScreenshot", context=self._tab)["data"])
