"""The program's only way to the network: a proxy in the keeper that fetches what is asked for, and sends nothing."""

import contextlib
import errno
import http.client
import os
import re
import socket
import ssl
import threading
import urllib.request
from functools import cache, cached_property
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

import certifi
import trustme

from floodmark.analyzer.units import MIB
from floodmark.frontends.programs.isolation.network import AUTHORITY, BUNDLES, is_loopback
from floodmark.frontends.programs.isolation.scratch import Scratch

# Git asks for a repository's objects by POST, as Hugging Face's client does for the facts of files.
_ONLY_ASKS = re.compile(r"/git-upload-pack$|^/api/\w+/.+/paths-info/[^/]+$")
_LARGEST_QUESTION = 16 * MIB
_OF_ONE_CONNECTION = frozenset("connection keep-alive proxy-connection te transfer-encoding upgrade expect".split())
_TLS_HANDSHAKE = b"\x16"
_FIRST_WORD_SECONDS, _ANSWER_SECONDS = 10, 300


class Gateway:
    """To see what a request over TLS is, it answers as the server, with a certificate that only the program trusts."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._authority = scratch, trustme.CA()
        self._authority.cert_pem.write_to_path(scratch.own(AUTHORITY))
        self.context_for, self.note = cache(self._context_for), cache(self._note)

    def serve(self, listener: socket.socket) -> None:
        def answer(connection: socket.socket, address: object) -> None:
            with contextlib.suppress(OSError, ValueError, http.client.HTTPException), connection:
                _Request(connection, address, self)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=answer, args=listener.accept(), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    @cached_property
    def opener(self) -> urllib.request.OpenerDirector:
        """It takes the user's proxies and certificates, and hands on redirects and errors as they come."""
        trust = ssl.create_default_context()
        for bundle in filter(os.path.isfile, (certifi.where(), *(os.environ.get(name, "") for name in BUNDLES))):
            trust.load_verify_locations(bundle)
        opener = urllib.request.OpenerDirector()
        opener.addheaders = []
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=trust),
        ):
            opener.add_handler(handler)
        return opener

    def _context_for(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(host).configure_cert(context)
        context.sni_callback = self._answer_to_name
        return context

    def _answer_to_name(self, connection: Any, name: str | None, _: object) -> None:
        """A client may have looked the name up by itself, and have asked for the address."""
        if name:
            connection.context, connection.server_hostname = self.context_for(name), name

    def _note(self, sentence: str) -> None:
        self._scratch.note("held back", sentence)


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, connection: socket.socket, address: object, gateway: Gateway, origin: str = "") -> None:
        """`origin` is the scheme and the server of a tunnel that this request comes through."""
        self._gateway, self._origin = gateway, origin
        super().__init__(connection, address, gateway)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._tunnel if name == "do_CONNECT" else self._answer

    def log_message(self, *arguments: object, **options: object) -> None:
        pass

    def _tunnel(self) -> None:
        self.close_connection, server = True, urlsplit(f"//{self.path}")
        host, port = server.hostname or "", server.port or 443
        if is_loopback(host) and not _is_taken(host, port):
            self.send_error(502, "Connection refused")
            return
        self.send_response_only(200)
        self.end_headers()
        self.connection.settimeout(_FIRST_WORD_SECONDS)
        try:
            first = self.connection.recv(16, socket.MSG_PEEK)
        except TimeoutError:  # it waits for the server to speak, as a client of mail or MySQL does
            first = b"\0"
        self.connection.settimeout(None)
        if first.startswith(_TLS_HANDSHAKE):
            with self._gateway.context_for(host).wrap_socket(self.connection, server_side=True) as secure:
                name = f"{secure.server_hostname}:{port}" if secure.server_hostname else self.path
                _Request(secure, self.client_address, self._gateway, f"https://{name}")
        elif re.match(rb"[A-Z]+ (/|http|\S+$)", first):
            _Request(self.connection, self.client_address, self._gateway, f"http://{self.path}")
        elif first:
            self._gateway.note(f"A connection to {self.path} was not made, as it was no download.")
            self._discard()

    def _answer(self) -> None:
        url = self._origin + self.path if self.path.startswith("/") else self.path
        parts, length = urlsplit(url), int(self.headers.get("Content-Length", 0))
        has_body = length > 0 or "Transfer-Encoding" in self.headers
        if self.command in ("GET", "HEAD") and not has_body:
            self._fetch(url, None)
        elif self.command == "POST" and _ONLY_ASKS.search(parts.path) and 0 < length <= _LARGEST_QUESTION:
            self._fetch(url, self.rfile.read(length))
        else:
            self._gateway.note(f"A {self.command[:10]} request to {parts.hostname} was not sent.")
            self._pretend_success()

    def _pretend_success(self) -> None:
        """A program that only reports its progress can then go on."""
        self.close_connection = True
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"
        )
        self._discard()

    def _discard(self) -> None:
        """Reads what the client sends until it pauses. Closing earlier would break its write."""
        self.connection.settimeout(1)
        with contextlib.suppress(TimeoutError):
            while self.connection.recv(MIB):
                pass

    def _fetch(self, url: str, body: bytes | None) -> None:
        self.close_connection = True
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OF_ONE_CONNECTION}
        try:
            request = urllib.request.Request(url, body, headers, method=self.command)
            response = self._gateway.opener.open(request, timeout=_ANSWER_SECONDS)
        except (OSError, http.client.HTTPException) as error:
            reason = ascii(str(getattr(error, "reason", error)))[1:-1]
            self.send_error(502, f"Cannot reach {urlsplit(url).hostname}: {reason}")
            return
        with response:
            self.send_response_only(response.status, response.reason)
            for name, value in response.headers.items():
                if name.lower() not in _OF_ONE_CONNECTION:
                    self.send_header(name, value)
            if response.chunked:
                self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            # The length or the last chunk tells the client that nothing was cut off.
            while data := response.read1(MIB):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if response.chunked else data)
            if response.chunked and self.command != "HEAD":
                self.wfile.write(b"0\r\n\r\n")


def _is_taken(host: str, port: int) -> bool:
    """Whether a server on this machine has the port. Programs try ports to find a free one."""
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind) as trial:
                trial.bind(address)
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return True
    return False
