"""The "processes" executor.

Workers are fresh interpreters, neither forks nor `multiprocessing` children. So they inherit no
CUDA context or lock, do not run the user's script again, and need no helper process or named
semaphore that could be left behind.
"""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from stoker.errors import StokerError
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.executors import shared_memory
from stoker.loader.executors.base import Result, Run, finished
from stoker.loader.executors.serialization import MOST_ATTEMPTS, SerializedBuilder
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer

log = logging.getLogger("stoker")

_PROGRAM = """\
import sys
sys.path[:] = sys.argv[3:]
from stoker.loader.executors.worker import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
# With a second task at hand, a worker does not idle while its thread here waits for the GIL.
_TASKS_A_WORKER = 2
_PATIENCE_SECONDS = 0.5


class Processes:
    """Workers stay from a finished epoch to the next. A loop that is left early ends them."""

    def __init__(
        self, builder: BatchBuilder, delivery: DeviceTransfer, workers: int, clock: Profiler
    ) -> None:
        self._builder, self._delivery, self._workers, self._clock = (
            builder,
            delivery,
            workers,
            clock,
        )
        self._crews: list[_Crew] = []
        weakref.finalize(self, _dismiss, self._crews)

    def start(self) -> Run:
        self._crews[:] = [crew for crew in self._crews if crew.alive]
        crew = next((crew for crew in self._crews if not crew.engaged), None)
        if crew is None:
            shipment = SerializedBuilder(self._builder, self._clock)
            crew = _Crew(shipment, self._delivery, self._workers, self._clock)
            self._crews.append(crew)
        crew.engaged = True
        return _ProcessRun(crew, self._builder)

    def close(self) -> None:
        _dismiss(self._crews)


def _dismiss(crews: list[_Crew]) -> None:
    while crews:
        crews.pop().dismiss()


@dataclass
class _ProcessRun:
    crew: _Crew
    builder: BatchBuilder
    reached_end: bool = False

    def submit(self, task: Task) -> Future[Result]:
        steps = self.builder.steps
        self.reached_end = not steps.count(task.start + task.count * steps.stride)
        return self.crew.submit(task)

    def close(self) -> None:
        if self.reached_end and self.crew.idle:
            self.crew.engaged = False
        else:
            self.crew.dismiss()


@dataclass
class _Job:
    task: Task
    future: Future[Result] = field(default_factory=Future)
    deaths: int = 0


@dataclass
class _Worker:
    jobs: deque[_Job] = field(default_factory=deque)  # It answers them in this order.
    process: subprocess.Popen[bytes] | None = None
    channel: socket.socket | None = None  # Set while it can be sent tasks.
    thread: threading.Thread | None = None


class _Crew:
    """Worker processes, each with a thread here that starts it and takes its results."""

    def __init__(
        self, shipment: SerializedBuilder, delivery: DeviceTransfer, size: int, clock: Profiler
    ) -> None:
        self._shipment, self._delivery, self._clock = shipment, delivery, clock
        self._workers = [_Worker() for _ in range(size)]
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._pid, self._dismissed = os.getpid(), False
        self.engaged = False

    @property
    def alive(self) -> bool:
        return not self._dismissed and self._pid == os.getpid()

    @property
    def idle(self) -> bool:
        return not (self._waiting or any(worker.jobs for worker in self._workers))

    def submit(self, task: Task) -> Future[Result]:
        job = _Job(task)
        with self._changed:
            self._waiting.append(job)
            self._hand_out()
        return job.future

    def dismiss(self) -> None:
        if self._pid != os.getpid():
            return  # The workers are the parent's.
        with self._changed:
            self._dismissed = True
            for jobs in (self._waiting, *(worker.jobs for worker in self._workers)):
                while jobs:
                    jobs.pop().future.cancel()
            for worker in self._workers:
                if worker.process:
                    worker.process.kill()
            self._changed.notify_all()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for worker in self._workers:
            if worker.thread and worker.thread is not threading.current_thread():
                worker.thread.join(max(deadline - time.monotonic(), 0))

    def _hand_out(self) -> None:
        """Called with the lock held."""
        while self._waiting:
            worker = min(self._workers, key=lambda worker: len(worker.jobs))
            if len(worker.jobs) >= _TASKS_A_WORKER:
                return
            worker.jobs.append(self._waiting.popleft())
            if worker.channel:
                _tell(worker.channel, worker.jobs[-1].task)
            elif worker.thread:
                self._changed.notify_all()
            else:
                thread = threading.Thread(None, self._attend, "stoker", [worker], daemon=True)
                thread.start()
                worker.thread = thread

    def _attend(self, worker: _Worker) -> None:
        """Linux ends a worker with the thread that started it, so this one has to outlive it."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._dismissed or worker.jobs)
                if self._dismissed:
                    return
            try:
                self._mourn(worker, self._employ(worker))
            except Exception as error:
                if job := self._take(worker):
                    job.future.set_exception(error)

    def _employ(self, worker: _Worker) -> int:
        """Runs one process to its end, and gives its exit status."""
        channel, theirs = socket.socketpair()
        with channel:
            channel.settimeout(None)  # Whatever the program's default is.
            with theirs:
                theirs.settimeout(None)
                process = _spawn(theirs.fileno())
            try:
                worker.process = process
                if not self._dismissed:
                    _tell(channel, (sys.argv, self._shipment.payload))
                    with self._changed:
                        worker.channel = channel
                        for job in worker.jobs:
                            _tell(channel, job.task)
                    while self._collect(worker, channel):
                        pass
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_PATIENCE_SECONDS)
            finally:
                with self._changed:
                    worker.channel = None
                process.kill()
                process.wait()
        return process.returncode

    def _collect(self, worker: _Worker, channel: socket.socket) -> bool:
        """A frame of its own, so that a waiting thread keeps no batch alive."""
        parcel = shared_memory.receive(channel)
        if parcel is None or (job := self._take(worker)) is None:
            return False
        try:
            result = self._shipment.receive(parcel)
            job.future.set_result(finished(result, self._delivery, self._clock))
        except Exception as error:
            job.future.set_exception(error)
        return True

    def _take(self, worker: _Worker) -> _Job | None:
        with self._changed:
            job = worker.jobs.popleft() if worker.jobs else None
            self._hand_out()
        return job

    def _mourn(self, worker: _Worker, status: int) -> None:
        """The jobs stay with the next process, but the one that was under way takes the blame."""
        with self._changed:
            if not worker.jobs:
                return
            job = worker.jobs[0]
        job.deaths += 1
        how = f"exit status {status}"
        if status < 0:
            how = f"signal {-status} ({signal.strsignal(-status)})"
        if job.deaths >= MOST_ATTEMPTS:
            raise StokerError(
                f"{job.deaths} worker processes died on the step at position {job.task.start:,} of "
                f"epoch {job.task.epoch}, the last with {how}. If memory ran out, lower threads or "
                'batch_size. Otherwise find the crash with executor="threads".'
            )
        log.warning("A worker process died with %s. Another makes its batches again.", how)


def _spawn(descriptor: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-uc", _PROGRAM, str(descriptor), str(os.getpid()), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env={"OMP_NUM_THREADS": "1", **os.environ},
        start_new_session=True,  # Ctrl-C is for the trainer, which may want to go on a little.
    )


def _tell(channel: socket.socket, message: object) -> None:
    with suppress(ConnectionError):  # The worker's thread finds out that it died.
        channel.sendall(pickle.dumps(message), getattr(socket, "MSG_NOSIGNAL", 0))
