"""An HTTP proxy that counts requests, and adds latency and faults to them."""

import contextlib
import http.client
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("drop", "cut", "500", "503", "stall", "stall in body")


class Loopback(ThreadingHTTPServer):
    """Serves on a free port until the end of a `with` block."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may close at any time.
            super().handle()

    def log_message(self, *arguments):
        pass

    def start(self, status, headers, length):
        """Sends the status line and the headers."""
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()


@dataclass
class LoggedRequest:
    method: str
    path: str
    range: str | None
    fault: str | None = None
    sent: int = 0


class Proxy(Loopback):
    """Forwards requests to a server on loopback, and logs them.

    Set `latency` in seconds. Set `fault` to a function that takes a `LoggedRequest` and returns one
    of `FAULTS` or None.
    """

    def __init__(self, port, latency=0.0):
        super().__init__(_Relay)
        self.upstream, self.latency = port, latency
        self.fault = lambda request: None
        self.log = []

    @property
    def downloaded(self):
        return sum(request.sent for request in self.downloads)

    @property
    def downloads(self):
        """The requests for objects' bytes."""
        return [
            request for request in self.log if request.method == "GET" and "?" not in request.path
        ]


class _Relay(Handler):
    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(self.upstream):
            super().handle()

    def relay(self):
        proxy = self.server
        request = LoggedRequest(self.command, self.path, self.headers["Range"])
        proxy.log.append(request)
        fault = request.fault = proxy.fault(request)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        time.sleep(proxy.latency)
        if fault in ("500", "503"):
            return self.start(int(fault), {}, 0)
        if fault in ("drop", "stall"):
            return self.fail(fault)
        reply = self.forward(body)
        headers = {
            name: value
            for name, value in reply.getheaders()
            if name.lower() not in ("content-length", "transfer-encoding", "connection")
        }
        if (length := reply.getheader("Content-Length")) and not fault:
            pieces = iter(lambda: reply.read(1 << 20), b"")
        else:
            data = reply.read()
            length, pieces = length or len(data), [data[: len(data) // 2] if fault else data]
        self.start(reply.status, headers, length)
        for piece in pieces:
            request.sent += len(piece)
            self.wfile.write(piece)
        if fault:
            self.fail(fault)

    def forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        try:
            self.upstream.request(self.command, self.path, body or None, headers)
            return self.upstream.getresponse()
        except ConnectionError:  # The server has closed an idle connection.
            self.upstream.close()
            self.upstream.request(self.command, self.path, body or None, headers)
            return self.upstream.getresponse()

    def fail(self, fault):
        if fault.startswith("stall"):
            self.server.closing.wait()
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
