"""The entry point of a worker process, which runs tasks until the loader's process is gone."""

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


def main(descriptor: int, parent_pid: int) -> None:
    _exit_with_parent(parent_pid)
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    with channel, channel.makefile("rb") as messages, suppress(EOFError, ConnectionError):
        sys.argv, payload = pickle.load(messages)
        runner = TaskRunner(payload)
        del payload
        while True:
            shared_memory.send(channel, runner.run(pickle.load(messages)))


def _exit_with_parent(parent_pid: int) -> None:
    """Makes this process exit when its parent does.

    Waiting for the socket to close is not enough, because a task may never return, and the
    parent's forks keep the socket open.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent_pid:
            os._exit(1)
    else:
        threading.Thread(target=poll_parent, daemon=True).start()
