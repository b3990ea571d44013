"""Starts this process's fetcher on first use, calls it, and ends it. There is no thread here."""

import atexit
import contextlib
import importlib.util
import json
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import weakref
from typing import Any

from stoker.errors import StorageError, require
from stoker.runtime import check_stopped
from stoker.storage.remote.protocol import HEADER, frame

_POLL_MILLISECONDS = 50
_STARTS = 3
_BOOT = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from stoker.storage.remote.fetcher import main
main(int(sys.argv[2]))
"""


class _Fetcher:
    def __init__(self) -> None:
        if importlib.util.find_spec("obstore") is None:
            require("obstore", "remote")
        self.control, theirs = socket.socketpair()
        self.control.setblocking(True)
        paths = json.dumps([os.fspath(path) for path in sys.path])
        with theirs:
            theirs.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-Pc", _BOOT, paths, f"{theirs.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={"TOKIO_WORKER_THREADS": "4", **os.environ},
                start_new_session=True,  # Ctrl-C is for the parent to act on.
            )

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


_lock = threading.RLock()  # A collected generator can close its loader on any thread, at any time.
_fetcher: _Fetcher | None = None
_lines: weakref.WeakSet["Line"] = weakref.WeakSet()


class Line:
    """A connection to the fetcher. Closing it gives up on whatever it has asked for."""

    def __init__(self) -> None:
        global _fetcher
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        with _lock, theirs:
            _lines.add(self)
            if _fetcher is not None and _fetcher.process.poll() is not None:
                _retire(_fetcher)
            self._fetcher = _fetcher = _fetcher or _Fetcher()
            with contextlib.suppress(ConnectionError):  # The first use of the line will tell.
                socket.send_fds(_fetcher.control, [b"."], [theirs.fileno()])

    def send(self, *message: Any) -> None:
        self._move(self.socket.send, select.POLLOUT, memoryview(frame(message)))

    def receive(self) -> Any:
        self._move(
            self.socket.recv_into, select.POLLIN, header := memoryview(bytearray(HEADER.size))
        )
        body = memoryview(bytearray(*HEADER.unpack(header)))
        self._move(self.socket.recv_into, select.POLLIN, body)
        return pickle.loads(body)

    def _move(self, transfer: Any, event: int, rest: memoryview) -> None:
        """A socket's own timeout is not used: its TimeoutError looks like a signal handler's."""
        if (descriptor := self.socket.fileno()) < 0:  # A fork has closed it.
            raise ConnectionAbortedError
        (waiter := select.poll()).register(descriptor, event)
        while rest:
            check_stopped()
            try:
                if not (count := transfer(rest)):
                    raise ConnectionResetError
            except BlockingIOError:
                waiter.poll(_POLL_MILLISECONDS)
                continue
            except ConnectionError:
                # A dying process hangs up before `poll` reports its end, so the next line would
                # go to it again.
                _retire(self._fetcher)
                raise
            rest = rest[count:]

    def close(self) -> None:
        with _lock:
            _lines.discard(self)
            self.socket.close()


def call(name: str, options: bytes, *arguments: Any) -> Any:
    """The result of one of the fetcher's functions. A fetcher that has died is replaced."""
    for _ in range(_STARTS):
        with contextlib.closing(Line()) as line, contextlib.suppress(ConnectionError):
            line.send(name, options, *arguments)
            if isinstance(result := line.receive(), Exception):
                raise result
            return result
    raise StorageError(
        "The process that downloads data keeps ending. Look for its message on the standard "
        "error stream, and for a lack of memory."
    )


def end_fetcher() -> None:
    """Ends the fetcher unless it is in use. The next call starts another."""
    with _lock:
        if _fetcher is not None and not _lines:
            _retire(_fetcher)


def _retire(fetcher: _Fetcher) -> None:
    global _fetcher
    with _lock:
        if fetcher is _fetcher:
            _fetcher = None
            fetcher.end()


def _forget() -> None:
    """A forked child leaves its parent's fetcher alone, and starts its own."""
    global _fetcher, _lock
    _lock = threading.RLock()
    for line in list(_lines):
        line.close()
    if _fetcher is not None:
        _fetcher.control.close()
        _fetcher.process.returncode = 0
        _fetcher = None


atexit.register(end_fetcher)
os.register_at_fork(after_in_child=_forget)
