"""Leads a program's connections to the gateway: Python's by their sockets, and other programs' as to a proxy."""

import errno
import ipaddress
import os
import socket
from typing import Any

from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.tracing.patching import Original, when_imported, wrap

AUTHORITY = "authority.pem"  # the gateway's certificate, in scratch
BUNDLES = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "PIP_CERT"
_INTERNET = socket.AF_INET, socket.AF_INET6


def variables(scratch: Scratch) -> dict[str, str]:
    proxy = f"http://127.0.0.1:{scratch.gateway}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": ""}
    proxies |= {name.upper(): value for name, value in proxies.items()}
    # Xet is Hugging Face's native client, which trusts no further certificate.
    return proxies | dict.fromkeys(BUNDLES, scratch.own(AUTHORITY)) | {"HF_HUB_DISABLE_XET": "1"}


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


class Network:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._is_private = scratch.level == "namespaces"  # its loopback and its sockets' files are its own

    def install(self) -> None:
        wrap((socket, "getaddrinfo"), _leave_unresolved)
        wrap((socket.socket, "connect"), self._connect)
        wrap((socket.socket, "connect_ex"), _connect_ex)
        # With no proxy in view, a library calls `connect`, which tells the program's own servers from the machine's.
        when_imported("urllib.request", "getproxies", lambda _: {})
        for name in ("wrap_socket", "wrap_bio"):
            when_imported("ssl", f"SSLContext.{name}", self._trust_gateway)
        if not self._is_private:
            wrap((socket.socket, "listen"), self._listen)
            wrap((socket.socket, "sendto"), lambda _, __, data, *to: len(data))

    def _listen(self, original: Original, server: socket.socket, *arguments: object) -> None:
        original(server, *arguments)
        if server.family in _INTERNET:
            os.makedirs(self._scratch.own("ports", str(server.getsockname()[1])), exist_ok=True)

    def _connect(self, original: Original, client: socket.socket, address: object) -> None:
        if client.family in _INTERNET and client.type == socket.SOCK_STREAM:
            timeout = client.gettimeout()
            client.settimeout(None)
            try:
                self._connect_stream(original, client, address)
            finally:
                client.settimeout(timeout)
        elif self._is_private or (isinstance(address, str) and self._scratch.is_own(address)):
            original(client, address)
        else:
            raise PermissionError(errno.EACCES, f"floodmark lets a program download, but not connect to {address}")

    def _connect_stream(self, original: Original, client: socket.socket, address: Any) -> None:
        host, port = address[:2]
        if is_loopback(host):
            is_own = port == self._scratch.gateway or os.path.isdir(self._scratch.own("ports", str(port)))
            try:
                if is_own or self._is_private:
                    original(client, address)
                    return
            except ConnectionRefusedError:
                if is_own:
                    raise
        original(
            client, ("127.0.0.1" if client.family == socket.AF_INET else "::ffff:127.0.0.1", self._scratch.gateway)
        )
        name = f"[{host}]" if ":" in host else host.encode("idna").decode() or "localhost"
        # These are the plain socket's methods, as `client` may be about to speak TLS.
        socket.socket.sendall(client, f"CONNECT {name}:{port} HTTP/1.1\r\n\r\n".encode())
        if b" 200 " not in socket.socket.recv(client, 4096)[:16]:
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))

    def _trust_gateway(self, original: Original, context: Any, /, *arguments: object, **options: object) -> object:
        """A client may bring its own list of authorities. The gateway checks the real server in its place."""
        if not vars(context).get("trusts_gateway"):
            context.load_verify_locations(self._scratch.own(AUTHORITY))
            context.trusts_gateway = True
        return original(context, *arguments, **options)


def _connect_ex(_: Any, client: socket.socket, address: Any) -> int | None:
    try:
        socket.socket.connect(client, address)
    except OSError as error:
        return error.errno
    return 0


def _leave_unresolved(
    original: Original, host: Any, port: Any, family: int = 0, type: int = 0, *more: object, **options: object
) -> object:
    """The gateway looks the name up."""
    name = os.fsdecode(host or "")
    if is_loopback(name):
        return original(host, port, family, type, *more, **options)
    number = original("127.0.0.1", port)[0][4][1]
    return [(socket.AF_INET, type or socket.SOCK_STREAM, 0, "", (name, number))]
