"""Keeps a loader's copies in child processes from repeating an epoch unnoticed.

A child process, such as a worker of a torch `DataLoader`, moves its own copy of the loader, and the
original stays where it was. So the original and its copies share a little memory. The original
writes there where it was last set to, and each copy writes where it started.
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

# The memory holds one hash for each slot, and then the pickle of the original's last setting.
_SLOTS = 512
_HASH_BYTES = 8
_SETTING_AT = _SLOTS * _HASH_BYTES
_SIZE = 2 * _SETTING_AT
_SLOTS_A_RANK = 61


class Copies:
    """`settings` counts the calls of `set_epoch` and `load_state_dict` on the loader."""

    def __init__(self, settings: int = 0) -> None:
        self.settings = settings
        self._owner = self._reader = os.getpid()
        self._memory = mmap.mmap(-1, _SIZE)  # A forked child inherits it.
        self._descriptor: int | None = None  # A spawned child needs a file.

    @property
    def inherited(self) -> bool:
        """Whether the loader is a copy that this process got from its parent, and has not set."""
        return self._owner != os.getpid()

    def set(self, cursor: Cursor) -> Copies:
        """Notes that the caller chose the cursor. A copy that is set becomes an original."""
        own = Copies(self.settings) if self.inherited else self
        own.settings += 1
        setting = pickle.dumps((own.settings, cursor))
        own._memory[_SETTING_AT : _SETTING_AT + len(setting)] = setting
        return own

    def later_setting(self) -> Cursor | None:
        """Where the original has been set to since this copy last looked, if anywhere."""
        if not self._memory[_SETTING_AT]:
            return None
        settings, cursor = pickle.loads(self._memory[_SETTING_AT:])
        changed, self.settings = settings != self.settings, settings
        return cursor if changed else None

    def first_loop(self) -> bool:
        """True once in each process that inherits the loader."""
        first, self._reader = self._reader != os.getpid(), os.getpid()
        return first

    def started(self, cursor: Cursor, rank: int, worker: int | None) -> bool:
        """Whether a copy with this rank and worker number has started at the cursor."""
        slot, mark = self._mark(cursor, rank, worker)
        return self._memory[slot] == mark

    def start(self, cursor: Cursor, rank: int, worker: int | None) -> None:
        slot, mark = self._mark(cursor, rank, worker)
        self._memory[slot] = mark

    def _mark(self, cursor: Cursor, rank: int, worker: int | None) -> tuple[slice, bytes]:
        number = 0 if worker is None else worker + 1
        at = (rank * _SLOTS_A_RANK + number) % _SLOTS * _HASH_BYTES
        mark = hash((self.settings, cursor.epoch, cursor.position, rank, number))
        return slice(at, at + _HASH_BYTES), mark.to_bytes(_HASH_BYTES, "little", signed=True)

    def for_copy(self) -> Copies:
        """What a copy of the loader gets. Only one that goes to a child process stays linked."""
        return self if _spawning() is not None else Copies(self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        if (child := _spawning()) is None:
            return Copies, (self.settings,)
        from multiprocessing.reduction import DupFd

        if self._descriptor is None:
            with memory_file() as file:
                file.write(self._memory)
                file.flush()
                self._map(os.dup(file.fileno()))
        # A child must not be passed one descriptor twice, however often it is sent the loader.
        passed = os.dup(self._descriptor)  # type: ignore[arg-type]
        weakref.finalize(child, os.close, passed)
        return _linked, (self.settings, self._owner, DupFd(passed))

    def _map(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, _SIZE)


def _spawning() -> Any:
    """The new process whose arguments `multiprocessing` is pickling, if there is one."""
    context = sys.modules.get("multiprocessing.context")
    return context and context.get_spawning_popen()


def _linked(settings: int, owner: int, descriptor: Any) -> Copies:
    copies = Copies(settings)
    copies._owner = copies._reader = owner
    copies._map(descriptor.detach())
    return copies
