"""A pool of worker processes that replaces a crashed worker and retries its tasks."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from stoker import runtime
from stoker.errors import StokerError
from stoker.loader.builder import Task
from stoker.loader.executors import shared_memory
from stoker.loader.executors.base import TaskResult, transfer_result
from stoker.loader.executors.serialization import MAX_ATTEMPTS, SerializedBuilder
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer
from stoker.subprocesses import start_python

log = logging.getLogger("stoker")

# A second task keeps a worker busy while its supervisor thread waits for the GIL.
_MAX_TASKS_PER_WORKER = 2


@dataclass
class _Job:
    """A submitted task that has no result yet."""

    task: Task
    future: Future[TaskResult] = field(default_factory=Future)
    crashes: int = 0


@dataclass
class _Worker:
    """One place in the pool. After a crash, it keeps its jobs and gets a new process."""

    jobs: deque[_Job] = field(default_factory=deque)  # Results arrive in this order.
    process: subprocess.Popen[bytes] | None = None
    channel: socket.socket | None = None  # None unless the process can be sent tasks.
    supervisor: threading.Thread | None = None


class WorkerPool:
    """Worker processes. Each has a supervisor thread, which starts it and receives its results."""

    def __init__(
        self, builder: SerializedBuilder, transfer: DeviceTransfer, size: int, profiler: Profiler
    ) -> None:
        self._builder, self._transfer, self._profiler = builder, transfer, profiler
        self._workers = [_Worker() for _ in range(size)]
        self._unassigned: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._pid, self._closed = os.getpid(), False
        self.in_use = False

    @property
    def alive(self) -> bool:
        return not self._closed and self._pid == os.getpid()

    @property
    def idle(self) -> bool:
        return not (self._unassigned or any(worker.jobs for worker in self._workers))

    def submit(self, task: Task) -> Future[TaskResult]:
        job = _Job(task)
        with self._changed:
            self._unassigned.append(job)
            self._assign_jobs()
        return job.future

    def shutdown(self) -> None:
        """Cancels all jobs and kills the workers."""
        if self._pid != os.getpid():
            return  # This is a forked child, and the workers belong to its parent.
        with self._changed:
            self._closed = True
            for jobs in (self._unassigned, *(worker.jobs for worker in self._workers)):
                while jobs:
                    jobs.pop().future.cancel()
            for worker in self._workers:
                if worker.process:
                    worker.process.kill()
            self._changed.notify_all()
        runtime.join_threads(worker.supervisor for worker in self._workers if worker.supervisor)

    def _assign_jobs(self) -> None:
        """Gives jobs to the least busy workers. The caller must hold the lock."""
        while self._unassigned:
            worker = min(self._workers, key=lambda worker: len(worker.jobs))
            if len(worker.jobs) >= _MAX_TASKS_PER_WORKER:
                return
            worker.jobs.append(self._unassigned.popleft())
            if worker.channel:
                _send(worker.channel, worker.jobs[-1].task)
            elif worker.supervisor:
                self._changed.notify_all()
            else:
                thread = threading.Thread(None, self._supervise, "stoker", [worker], daemon=True)
                thread.start()
                worker.supervisor = thread

    def _supervise(self, worker: _Worker) -> None:
        """Starts a process whenever the worker has jobs and no process, until shutdown.

        On Linux, a worker is killed when the thread that started it ends. It is therefore started
        from this thread, and not from the user's.
        """
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or worker.jobs)
                if self._closed:
                    return
            try:
                self._record_crash(worker, self._run_worker(worker))
            except Exception as error:
                if job := self._pop_job(worker):
                    job.future.set_exception(error)

    def _run_worker(self, worker: _Worker) -> int:
        """Starts a process, receives its results until it ends, and returns its exit status."""
        process, channel = start_python(
            "stoker.loader.executors.worker", [os.getpid()], default_env={"OMP_NUM_THREADS": "1"}
        )
        with channel:
            try:
                worker.process = process
                if not self._closed:
                    _send(channel, (sys.argv, self._builder.payload))
                    with self._changed:
                        worker.channel = channel
                        for job in worker.jobs:
                            _send(channel, job.task)
                    while self._receive_result(worker, channel):
                        pass
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(runtime.SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                with self._changed:
                    worker.channel = None
                process.kill()
                process.wait()
        return process.returncode

    def _receive_result(self, worker: _Worker, channel: socket.socket) -> bool:
        """Completes the worker's oldest job. Returns False if the process or the pool has ended.

        This is a separate method so that no local variable keeps a batch alive during the wait
        for the next one.
        """
        serialized = shared_memory.receive(channel)
        if serialized is None or (job := self._pop_job(worker)) is None:
            return False
        try:
            result = self._builder.load_result(serialized)
            job.future.set_result(transfer_result(result, self._transfer, self._profiler))
        except Exception as error:
            job.future.set_exception(error)
        return True

    def _pop_job(self, worker: _Worker) -> _Job | None:
        with self._changed:
            job = worker.jobs.popleft() if worker.jobs else None
            self._assign_jobs()
        return job

    def _record_crash(self, worker: _Worker, status: int) -> None:
        """Counts a crash against the running task. The replacement process retries every task."""
        with self._changed:
            if not worker.jobs:
                return
            job = worker.jobs[0]
        job.crashes += 1
        cause = f"exit status {status}"
        if status < 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})"
        if job.crashes >= MAX_ATTEMPTS:
            raise StokerError(
                f"{job.crashes} worker processes died on the step at position {job.task.start:,} "
                f"of epoch {job.task.epoch}, the last with {cause}. If memory ran out, lower "
                'threads or batch_size. Otherwise find the crash with executor="threads".'
            )
        log.warning("A worker process died with %s. A new one will rebuild its batches.", cause)


def _send(channel: socket.socket, message: object) -> None:
    with suppress(ConnectionError):  # The supervisor thread notices a worker that has died.
        channel.sendall(pickle.dumps(message), getattr(socket, "MSG_NOSIGNAL", 0))
