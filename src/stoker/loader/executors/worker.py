"""The program of a worker process: tasks in, parcels out, until its loader is gone."""

import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from stoker.loader.executors import shared_memory
from stoker.loader.executors.serialization import TaskRunner

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, parent: int) -> None:
    _end_with(parent)
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    with channel, channel.makefile("rb") as orders, suppress(EOFError, ConnectionError):
        sys.argv, payload = pickle.load(orders)
        workshop = TaskRunner(payload)
        del payload
        while True:
            shared_memory.send(channel, workshop.make(pickle.load(orders)))


def _end_with(parent: int) -> None:
    """A closed socket is not enough: a task may never return, and forks keep the socket open."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()
