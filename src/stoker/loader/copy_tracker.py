"""Detects when a copy of a loader in a child process would repeat an epoch.

A child process, such as a worker of a torch `DataLoader`, advances its own copy of the loader,
while the original stays where it was. The next child would therefore read the same epoch again.
To detect this, the original and its copies share a small block of memory. The original writes its
last seek there, and each copy writes the cursor at which it started. A seek is a call of
`set_epoch` or `load_state_dict`.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from typing import Any

from stoker.loader.memory_file import memory_file
from stoker.loader.state import Cursor

# The memory begins with a table of slots, each with a hash of the cursor where one copy started.
# The pickle of the original's last seek follows it.
_SLOTS = 512
_HASH_BYTES = 8
_SEEK_OFFSET = _SLOTS * _HASH_BYTES
_MEMORY_BYTES = 2 * _SEEK_OFFSET
_SLOTS_PER_RANK = 61  # This is coprime with `_SLOTS`, so that ranks start at different slots.


class CopyTracker:
    """One loader's access to the memory that it shares with its copies."""

    def __init__(self, seek_count: int = 0) -> None:
        self.seek_count = seek_count
        self._owner_pid = self._last_loop_pid = os.getpid()
        self._memory = mmap.mmap(-1, _MEMORY_BYTES)  # A forked child inherits this.
        self._descriptor: int | None = None  # A spawned child needs a file to map instead.

    @property
    def inherited(self) -> bool:
        """Whether the loader came from a parent process, and has had no seek in this one."""
        return self._owner_pid != os.getpid()

    def record_seek(self, cursor: Cursor) -> CopyTracker:
        """Records a seek, and returns the tracker to use after it. A copy gets a new one."""
        tracker = CopyTracker(self.seek_count) if self.inherited else self
        tracker.seek_count += 1
        seek = pickle.dumps((tracker.seek_count, cursor))
        tracker._memory[_SEEK_OFFSET : _SEEK_OFFSET + len(seek)] = seek
        return tracker

    def poll_seek(self) -> Cursor | None:
        """Returns the cursor of the original's last seek, unless this copy has already seen it."""
        if not self._memory[_SEEK_OFFSET]:
            return None
        seek_count, cursor = pickle.loads(self._memory[_SEEK_OFFSET:])
        changed, self.seek_count = seek_count != self.seek_count, seek_count
        return cursor if changed else None

    def first_loop(self) -> bool:
        """Returns True on the first call in each process that inherits the loader."""
        first, self._last_loop_pid = self._last_loop_pid != os.getpid(), os.getpid()
        return first

    def has_started(self, cursor: Cursor, rank: int, worker: int | None) -> bool:
        """Returns whether a copy with this rank and worker number has started at the cursor."""
        slot, digest = self._slot_and_hash(cursor, rank, worker)
        return self._memory[slot] == digest

    def record_start(self, cursor: Cursor, rank: int, worker: int | None) -> None:
        slot, digest = self._slot_and_hash(cursor, rank, worker)
        self._memory[slot] = digest

    def _slot_and_hash(self, cursor: Cursor, rank: int, worker: int | None) -> tuple[slice, bytes]:
        worker_slot = 0 if worker is None else worker + 1
        offset = (rank * _SLOTS_PER_RANK + worker_slot) % _SLOTS * _HASH_BYTES
        value = hash((self.seek_count, cursor.epoch, cursor.position, rank, worker_slot))
        digest = value.to_bytes(_HASH_BYTES, "little", signed=True)
        return slice(offset, offset + _HASH_BYTES), digest

    def for_copy(self) -> CopyTracker:
        """Returns a copy's tracker. Only a copy for a child process shares this one's memory."""
        return self if _child_being_spawned() is not None else CopyTracker(self.seek_count)

    def __reduce__(self) -> tuple[Any, ...]:
        if (child := _child_being_spawned()) is None:
            return CopyTracker, (self.seek_count,)
        from multiprocessing.reduction import DupFd

        if self._descriptor is None:
            with memory_file() as file:
                file.write(self._memory)
                file.flush()
                self._map_file(os.dup(file.fileno()))
        # The child's arguments may hold the loader twice, but must not hold one descriptor twice.
        duplicate = os.dup(self._descriptor)  # type: ignore[arg-type]
        weakref.finalize(child, os.close, duplicate)
        return _attach, (self.seek_count, self._owner_pid, DupFd(duplicate))

    def _map_file(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, _MEMORY_BYTES)


def _child_being_spawned() -> Any:
    """Returns the process whose arguments `multiprocessing` is pickling, or None."""
    context = sys.modules.get("multiprocessing.context")
    return context and context.get_spawning_popen()


def _attach(seek_count: int, owner_pid: int, descriptor: Any) -> CopyTracker:
    """Rebuilds a tracker in a spawned child, on the memory of the original."""
    tracker = CopyTracker(seek_count)
    tracker._owner_pid = tracker._last_loop_pid = owner_pid
    tracker._map_file(descriptor.detach())
    return tracker
