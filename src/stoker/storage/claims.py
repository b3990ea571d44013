"""Lets processes divide work through a folder that they share, with no other communication.

A process claims an entry by writing a short record under the entry's name, and later replaces the
record with the entry itself. Meanwhile it rewrites the record every few seconds. A claim has lapsed
once an observer has seen no change in it for `_LEASE_SECONDS`, so clocks need not agree. It lapses
at once for an observer on the same machine if its process has ended.

Claims only save work. If two processes take the same one, both write the same entry.
"""

from __future__ import annotations

import enum
import os
import socket
import struct
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from stoker.runtime import Stopped, check_stopped, set_stop_check
from stoker.storage.files import digest
from stoker.storage.part_folders import Entry, PartFolder

_RENEW_SECONDS, _LEASE_SECONDS = 3.0, 20.0
# A wait takes a tenth of the time that has passed, within these limits.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 1.0
# The machine, the process's ID, and random bytes that make each renewal differ. No finished entry
# has this size.
_RECORD = struct.Struct("<16sI8s")


class State(enum.Enum):
    MINE = enum.auto()
    BUSY = enum.auto()
    DONE = enum.auto()


def is_claim(entry: Entry) -> bool:
    return entry.size == _RECORD.size


class Claims:
    """One process's claims in a folder. Leaving its `with` block gives up the unfinished ones.

    If the folder cannot be written, `fallback` takes its place.
    """

    def __init__(self, folder: PartFolder, fallback: PartFolder | None = None) -> None:
        self.folder, self._fallback, self._closed = folder, fallback or folder, threading.Event()
        # Each claim has a lock, so that a renewal cannot replace the finished entry.
        self._held: dict[str, threading.Lock] = {}
        # The stamp of each claim of another process, and when it was first seen.
        self._seen: dict[str, tuple[int, float]] = {}
        self._holders: dict[str, tuple[int, int]] = {}  # The stamp, and the local process or 0.
        self._renewer = threading.Thread(target=self._renew, name="stoker-claims", daemon=True)

    def __enter__(self) -> Self:
        self._renewer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._renewer.join()
        for name in [*self._held]:
            self.release(name)

    def claim(self, name: str) -> State:
        """Tries to claim an entry. If no folder can be written, everyone may do the work."""
        folder = self.folder
        try:
            if (entry := folder.find(name)) and not self._has_lapsed(entry):
                return State.BUSY if is_claim(entry) else State.DONE
            if not folder.write(name, _new_record(), replace=entry is not None):
                return State.BUSY
        except OSError:
            self.folder = self._fallback
            return State.MINE if folder is self._fallback else self.claim(name)
        self._held[name] = threading.Lock()
        return State.MINE

    def wait(self, name: str) -> None:
        """Waits until no living process holds a claim."""
        start = time.monotonic()
        with suppress(OSError):
            while True:
                waited = time.monotonic() - start
                time.sleep(min(_MIN_POLL_SECONDS + waited / 10, _MAX_POLL_SECONDS))
                check_stopped()
                entry = self.folder.find(name)
                if entry is None or not is_claim(entry) or self._has_lapsed(entry):
                    return

    def finish(self, name: str, data: bytes) -> None:
        """Writes the entry, in place of its claim."""
        with self._held.get(name) or threading.Lock():
            self.folder.write(name, data)
            self._held.pop(name, None)

    def release(self, name: str) -> None:
        """Gives up a claim."""
        with self._held.get(name) or threading.Lock(), suppress(OSError, Stopped):
            if self._held.pop(name, None) and (entry := self.folder.find(name)) and is_claim(entry):
                self.folder.remove(name)

    def observe(self, entries: Iterable[Entry]) -> None:
        """Starts to time the claims in a listing, so that those of one process lapse together."""
        for entry in filter(is_claim, entries):
            self._unchanged_seconds(entry)

    def _unchanged_seconds(self, entry: Entry) -> float:
        now, seen = time.monotonic(), self._seen.get(entry.name)
        if seen is None or seen[0] != entry.stamp:
            seen = self._seen[entry.name] = entry.stamp, now
        return now - seen[1]

    def _has_lapsed(self, entry: Entry) -> bool:
        return is_claim(entry) and (
            self._unchanged_seconds(entry) > _LEASE_SECONDS or self._has_ended(entry)
        )

    def _has_ended(self, entry: Entry) -> bool:
        """Whether a claim is that of a process on this machine that no longer runs."""
        stamp, pid = self._holders.get(entry.name, (None, 0))
        if stamp != entry.stamp:
            try:
                machine, pid, _ = _RECORD.unpack(self.folder.read(entry, entry.size))
            except (OSError, struct.error):
                return False  # It was replaced at this moment.
            pid *= machine == _machine()
            self._holders[entry.name] = entry.stamp, pid
        return 0 < pid < 1 << 31 and not _is_running(pid)

    def _renew(self) -> None:
        set_stop_check(self._closed.is_set)
        while not self._closed.wait(_RENEW_SECONDS):
            for name, lock in self._held.copy().items():
                with lock, suppress(OSError, Stopped):
                    if name not in self._held:
                        continue
                    if (entry := self.folder.find(name)) is None or is_claim(entry):
                        self.folder.write(name, _new_record())


def _new_record() -> bytes:
    return _RECORD.pack(_machine(), os.getpid(), uuid.uuid4().bytes[:8])


@cache
def _machine() -> bytes:
    """Returns a value that processes share if the same IDs name the same processes for them."""
    parts = [socket.gethostname().encode()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_bytes())
        parts.append(os.readlink(b"/proc/self/ns/pid"))
    return bytes.fromhex(digest(*parts))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # This sends no signal.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
