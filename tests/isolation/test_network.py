"""Downloads work, and nothing is sent. The servers are the test's own, on this machine."""

import shutil
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from tests.isolation.isolated import KERNELS, LEVELS, run


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.requests.append(self.command)
        head, body = {
            "/file": ("200 OK\r\nContent-Length: 4", "data"),
            "/moved": ("302 Found\r\nLocation: /file\r\nContent-Length: 0", ""),
            "/chunks": ("200 OK\r\nTransfer-Encoding: chunked", "2\r\nda\r\n2\r\nta\r\n0\r\n\r\n"),
            "/cut": ("200 OK\r\nContent-Length: 9", "data"),
            "/cut-chunks": ("200 OK\r\nTransfer-Encoding: chunked", "2\r\nda\r\n"),
        }[self.path]
        self.wfile.write(f"HTTP/1.1 {head}\r\n\r\n{body}".encode())
        self.close_connection = True

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host = "localhost" if request.param == "https" else "127.0.0.1"
        server.requests, server.url = [], f"{request.param}://{server.host}:{server.server_port}"
        if request.param == "https":
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
            authority.cert_pem.write_to_path(tmp_path / "authority.pem")
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("level", LEVELS)
def test_python_downloads_and_sends_nothing(folder, level, server):
    code = f"""
        import asyncio, http.client, requests
        from urllib.request import urlopen
        url = "{server.url}"
        print(urlopen(url + "/moved").read(), requests.get(url + "/chunks").content)
        for cut in ("/cut", "/cut-chunks"):
            try:
                urlopen(url + cut).read()
            except http.client.IncompleteRead:
                print("cut")
        async def fetch():
            reader, writer = await asyncio.open_connection("localhost", {server.server_port}, ssl="s:" in url or None)
            writer.write(b"GET /file HTTP/1.0\\r\\n\\r\\n")
            return (await reader.readuntil(b"data"))[-4:]
        print(asyncio.run(fetch()))
        print(urlopen(url + "/file", b"loss").status, requests.put(url + "/file", bytes(2**24)).json())
        requests.delete(url + "/file"), requests.get(url + "/file", data="loss")
        print(*scratch.notes("held back"))
    """
    notes = " ".join(f"A {verb} request to {server.host} was not sent." for verb in ("POST", "PUT", "DELETE", "GET"))
    assert run(folder, code, level) == ["b'data' b'data'", "cut", "cut", "b'data'", "200 {}", notes]
    assert server.requests == ["GET"] * 6


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("level", KERNELS)
def test_another_program_downloads_and_sends_nothing(folder, level, server):
    code = f"""
        import os
        os.system("curl -s -o fetched {server.url}/file; curl -s -o /dev/null -d loss {server.url}/file")
        print(open("fetched").read(), os.system("curl -s --noproxy '*' -d loss {server.url}/file") != 0)
    """
    assert run(folder, code, level) == ["data True"]
    assert server.requests == ["GET"]


@pytest.mark.parametrize("server", ["https"], indirect=True)
def test_a_server_that_the_user_does_not_trust_is_refused(folder, server, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    (line,) = run(folder, f"import requests; print(requests.get('{server.url}/file').reason)", "python")
    assert "CERTIFICATE_VERIFY_FAILED" in line


@pytest.mark.parametrize("level", LEVELS)
def test_other_protocols_reach_nobody(folder, level):
    with (
        socket.create_server(("127.0.0.1", 0)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.socket(socket.AF_UNIX) as local,
        socket.socket() as closed,
    ):
        datagrams.bind(("127.0.0.1", 0))
        local.bind(path := str(folder.parent.parent / f"s{stream.getsockname()[1]}"))
        local.listen()
        closed.bind(("127.0.0.1", 0))
        free = closed.getsockname()
        closed.close()
        code = f"""
            import contextlib, socket
            client = socket.create_connection({stream.getsockname()})
            client.sendall(b"*1\\r\\nFLUSHALL\\r\\n")
            print(client.recv(1), len(scratch.notes("held back")), socket.socket().connect_ex({free}) != 0)
            with contextlib.suppress(OSError):
                socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", {datagrams.getsockname()})
            print(socket.socket(socket.AF_UNIX).connect_ex({path!r}) != 0)
        """
        assert run(folder, code, level) == ["b'' 1 True", "True"]
        for listener, take in ((stream, stream.accept), (local, local.accept), (datagrams, lambda: datagrams.recv(9))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()


@pytest.mark.parametrize("level", [*KERNELS[:2], "python"])
def test_a_program_reaches_its_own_server(folder, level):
    code = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname()).send(b"own")
        print(server.accept()[0].recv(3))
    """
    assert run(folder, code, level) == ["b'own'"]


@pytest.mark.parametrize("server", ["http"], indirect=True)
@pytest.mark.parametrize("level", LEVELS)
def test_the_user_may_open_the_network(folder, level, server):
    code = f"import requests; print(requests.post('{server.url}/file').text); open('new', 'w')"
    assert run(folder, code, level, network="open") == ["data"]
    assert server.requests == ["POST"]
