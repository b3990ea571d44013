"""Detects when a copy of a loader in a child process would repeat an epoch.

A child process, such as a worker of a torch `DataLoader`, advances its own copy of the loader,
while the original stays where it was. The next child would therefore read the same epoch again.
To detect this, the original and its copies share a small block of memory. The original writes its
last seek there, and each copy writes the cursor at which it started. A seek is a call of
`set_epoch`, `skip` or `load_state_dict`.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from typing import Any

from stoker.dataset.node import Node, features_used
from stoker.dataset.ops.mapping import has_random_map
from stoker.errors import StateError
from stoker.loader.memory_file import memory_file
from stoker.loader.ranks import dataloader_worker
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

    @property
    def is_in_worker(self) -> bool:
        """Whether the loader is inherited, and this is a `DataLoader` worker."""
        return self.inherited and dataloader_worker() is not None

    def begin_loop(self, cursor: Cursor, rank: int, node: Node) -> Cursor | None:
        """Raises if a loop in this process would repeat an earlier child's epoch.

        In a persistent worker, it returns the cursor of a new seek of the original.
        """
        worker = dataloader_worker()
        if not self.inherited:
            if worker and not self.seek_count and _epochs_differ(cursor, node):
                raise StateError(
                    "A loader that is made in a DataLoader worker starts at epoch 0 in every new "
                    "worker, and would repeat its order and random values. Call set_epoch(epoch) "
                    "on it in the worker, or loop over the loader without a DataLoader."
                )
        elif self._last_loop_pid != os.getpid():
            self._last_loop_pid = os.getpid()
            is_repeat = self._has_started(cursor, rank, worker.rank if worker else None)
            if is_repeat and _epochs_differ(cursor, node):
                raise StateError(
                    f"Another process has read epoch {cursor.epoch} from its copy of this loader, "
                    "which did not move the original, so this copy would repeat the same order "
                    "and random values. Call set_epoch(epoch) on the original before each loop "
                    "over the DataLoader or each new process, or loop over the loader directly. "
                    "To repeat an epoch on purpose, call set_epoch on the copy."
                )
            self.record_start(cursor, rank)
        elif worker and (seek := self._poll_seek()):
            self.record_start(seek, rank)
            return seek
        return None

    def check_unread(self, cursor: Cursor, rank: int) -> None:
        """Raises if the workers of a `DataLoader` have read on from the original's cursor."""
        if not dataloader_worker() and self._has_started(cursor, rank, 0):
            raise StateError(
                "The workers of a DataLoader read copies of this loader, so it does not know what "
                "was delivered. Loop over the loader without a DataLoader, or call set_epoch with "
                "the next epoch before taking the state."
            )

    def record_seek(self, cursor: Cursor) -> CopyTracker:
        """Records a seek, and returns the tracker to use after it. A copy gets a new one."""
        tracker = CopyTracker(self.seek_count) if self.inherited else self
        tracker.seek_count += 1
        seek = pickle.dumps((tracker.seek_count, cursor))
        tracker._memory[_SEEK_OFFSET : _SEEK_OFFSET + len(seek)] = seek
        return tracker

    def _poll_seek(self) -> Cursor | None:
        """Returns the cursor of the original's last seek, unless this copy has already seen it."""
        if not self._memory[_SEEK_OFFSET]:
            return None
        seek_count, cursor = pickle.loads(self._memory[_SEEK_OFFSET:])
        changed, self.seek_count = seek_count != self.seek_count, seek_count
        return cursor if changed else None

    def _has_started(self, cursor: Cursor, rank: int, worker: int | None) -> bool:
        """Returns whether a copy with this rank and worker number has started at the cursor."""
        slot, digest = self._slot_and_hash(cursor, rank, worker)
        return self._memory[slot] == digest

    def record_start(self, cursor: Cursor, rank: int) -> None:
        worker = dataloader_worker()
        slot, digest = self._slot_and_hash(cursor, rank, worker.rank if worker else None)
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


def _epochs_differ(cursor: Cursor, node: Node) -> bool:
    """Returns whether the order or any random value changes from one epoch to the next."""
    is_random = has_random_map(node) or any(feature.is_random for feature in features_used(node))
    return cursor.order.shuffle or is_random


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
