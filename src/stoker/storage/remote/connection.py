"""Starts this process's fetcher on first use, calls it, and stops it. No thread is used."""

import atexit
import contextlib
import importlib.util
import os
import pickle
import select
import socket
import subprocess
import threading
import weakref
from typing import Any

from stoker.errors import StorageError, require
from stoker.runtime import check_stopped
from stoker.storage.remote.protocol import HEADER, frame
from stoker.subprocesses import start_python

_POLL_MILLISECONDS = 50
_MAX_STARTS = 3


class _FetcherProcess:
    """The child process, and the socket over which new connections are passed to it."""

    def __init__(self) -> None:
        if importlib.util.find_spec("obstore") is None:
            require("obstore", "remote")
        self.process, self.control = start_python(
            "stoker.storage.remote.fetcher",
            default_env={"TOKIO_WORKER_THREADS": "4"},
            stdout=subprocess.DEVNULL,
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


# The lock is reentrant because the garbage collector can close a loader at any point.
_lock = threading.RLock()
_fetcher: _FetcherProcess | None = None
_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()


class Connection:
    """A connection to the fetcher. Closing it cancels the calls that were made over it."""

    def __init__(self) -> None:
        global _fetcher
        self.socket, fetcher_end = socket.socketpair()
        self.socket.setblocking(False)
        with _lock, fetcher_end:
            _connections.add(self)
            if _fetcher is not None and _fetcher.process.poll() is not None:
                _stop(_fetcher)
            self._fetcher = _fetcher = _fetcher or _FetcherProcess()
            with contextlib.suppress(ConnectionError):  # The first use will report the failure.
                socket.send_fds(_fetcher.control, [b"."], [fetcher_end.fileno()])

    def send(self, *message: Any) -> None:
        self._transfer_all(self.socket.send, select.POLLOUT, memoryview(frame(message)))

    def receive(self) -> Any:
        header = memoryview(bytearray(HEADER.size))
        self._transfer_all(self.socket.recv_into, select.POLLIN, header)
        body = memoryview(bytearray(*HEADER.unpack(header)))
        self._transfer_all(self.socket.recv_into, select.POLLIN, body)
        return pickle.loads(body)

    def _transfer_all(self, transfer: Any, event: int, remaining: memoryview) -> None:
        """Sends or receives all of `remaining`, and checks regularly for cancellation.

        Socket timeouts are not used, because their `TimeoutError` cannot be distinguished from one
        that the user's signal handler raises.
        """
        if (descriptor := self.socket.fileno()) < 0:  # A fork has closed it.
            raise ConnectionAbortedError
        (poller := select.poll()).register(descriptor, event)
        while remaining:
            check_stopped()
            try:
                if not (count := transfer(remaining)):
                    raise ConnectionResetError
            except BlockingIOError:
                poller.poll(_POLL_MILLISECONDS)
                continue
            except ConnectionError:
                # A dying process closes its sockets before `Popen.poll` reports its exit, so the
                # next connection would otherwise go to it again.
                _stop(self._fetcher)
                raise
            remaining = remaining[count:]

    def close(self) -> None:
        with _lock:
            _connections.discard(self)
            self.socket.close()


def call(name: str, options: bytes, *arguments: Any) -> Any:
    """Calls a function in the fetcher and returns its result. A dead fetcher is restarted."""
    for _ in range(_MAX_STARTS):
        with contextlib.closing(Connection()) as connection, contextlib.suppress(ConnectionError):
            connection.send(name, options, *arguments)
            if isinstance(result := connection.receive(), Exception):
                raise result
            return result
    raise StorageError(
        "The process that downloads data has exited several times. Look for its message on the "
        "standard error stream, and check that there is enough memory."
    )


def end_fetcher() -> None:
    """Ends the fetcher unless it is in use. The next call starts another."""
    with _lock:
        if _fetcher is not None and not _connections:
            _stop(_fetcher)


def _stop(fetcher: _FetcherProcess) -> None:
    global _fetcher
    with _lock:
        if fetcher is _fetcher:
            _fetcher = None
            fetcher.kill()


def _after_fork_in_child() -> None:
    """Drops the parent's fetcher without stopping it. The child starts its own."""
    global _fetcher, _lock
    _lock = threading.RLock()
    for connection in list(_connections):
        connection.close()
    if _fetcher is not None:
        _fetcher.control.close()
        _fetcher.process.returncode = 0
        _fetcher = None


atexit.register(end_fetcher)
os.register_at_fork(after_in_child=_after_fork_in_child)
