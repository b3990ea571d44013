"""The cache folder, where Stoker keeps what it derives from data, and safe writes to it."""

import errno
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from stoker.errors import OptionError, StorageError, printable
from stoker.order.lanes import DISK_BYTES_PER_RANK
from stoker.runtime import WAKE_SECONDS, check_stopped

T = TypeVar("T")

_MAX_ATTEMPTS = 8
_MAX_DISK_SHARE = 200 * 10**9
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_LOCK_POLL_SECONDS = 0.005
_WRITE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENOLCK}


def cache_root() -> Path:
    from platformdirs import user_cache_dir

    return Path(os.environ.get("STOKER_CACHE") or user_cache_dir("stoker")).expanduser().absolute()


def parse_size(text: str, name: str) -> int:
    """Returns the bytes of a size such as "500MB" or "2TiB". Errors call the setting `name`."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise OptionError(f"{name} must be a size such as 500MB or 2TiB, not {text!r}.")
    # The groups are the number, the prefix of the unit, and the "i" of a binary unit.
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def configured_cache_limit() -> int | None:
    """Returns STOKER_CACHE_SIZE in bytes, or None if it is not set."""
    text = os.environ.get("STOKER_CACHE_SIZE")
    return parse_size(text, "STOKER_CACHE_SIZE") if text else None


def cache_limit() -> int:
    """Returns the bytes that downloads, expanded shards and decoded blocks may take together."""
    if (limit := configured_cache_limit()) is not None:
        return limit
    return max(disk_share(cache_root()), DISK_BYTES_PER_RANK * _launched_ranks())


@cache
def disk_share(root: Path) -> int:
    """Returns a quarter of the disk that holds `root`, up to a limit."""
    existing = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    return min(shutil.disk_usage(existing).total // 4, _MAX_DISK_SHARE)


def _launched_ranks() -> int:
    """Returns the number of ranks on this machine, as the launcher's variables state it.

    Only the environment is used, so that a rank and its child processes get the same result.
    """
    names = [*_LOCAL_SIZE_VARIABLES]
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        names.append("WORLD_SIZE")
    matches = (re.match(r"[1-9]\d*", os.environ[name]) for name in names if name in os.environ)
    return next((int(match[0]) for match in matches if match), 1)


def in_folder(folder: Path, create: Callable[[], T]) -> T:
    """Makes a cache folder and calls `create`. Retries if the cache is cleared in between."""
    for _ in range(_MAX_ATTEMPTS):
        with suppress(FileNotFoundError, FileExistsError):
            folder.mkdir(parents=True, exist_ok=True)
            return create()
    folder.mkdir(parents=True, exist_ok=True)
    return create()


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Makes the folder of a cache entry, and turns a failed write into a `StorageError`."""
    try:
        in_folder(path.parent, bool)  # `bool` serves as a callback that does nothing.
        yield
    except OSError as error:
        if not _is_cache_error(error, path):
            raise
        raise StorageError(
            f"{path} cannot be written: {error.strerror}. Free some space, or set STOKER_CACHE "
            "to a folder that can be written."
        ) from error


def _is_cache_error(error: OSError, entry: Path) -> bool:
    """Whether an error comes from writing the entry, and not from the data or user code."""
    if error.errno in _WRITE_ERRORS:
        return True
    if not isinstance(error.filename, str | Path):
        return False
    return entry.is_relative_to(error.filename) or Path(error.filename).is_relative_to(entry.parent)


@contextmanager
def lock_entry(path: Path, if_busy: Callable[[], object] = bool) -> Iterator[None]:
    """Locks a cache entry against other processes.

    Once the lock is held, check whether another process has created the entry meanwhile. If another
    process holds it, `if_busy` is called once before waiting.
    """
    from filelock import FileLock, Timeout

    def acquire() -> Any:
        lock = FileLock(f"{path}.lock")
        with suppress(Timeout):
            return lock.acquire(0)
        if_busy()
        while True:
            with suppress(Timeout):
                return lock.acquire(WAKE_SECONDS, _LOCK_POLL_SECONDS)
            check_stopped()

    with convert_write_errors(path), in_folder(path.parent, acquire):
        yield


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that appears at `path` complete or not at all.

    The caller holds `lock_entry(path)`. The temporary name is fixed, so the next writer removes
    what a killed writer left. If the cache is cleared during the write, that name and the lock are
    lost, and the content is copied from the open file under a unique name. Without `sync`, a crash
    of the machine can leave a damaged file.
    """
    temporary = Path(f"{path}.partial")
    with _create(temporary) as file:
        try:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if not _rename_if_unchanged(file, temporary, path):
                file.seek(0)
                with _create(unique_path := Path(f"{path}.{uuid.uuid4().hex}.partial")) as copy:
                    shutil.copyfileobj(file, copy, 4 << 20)
                    copy.flush()
                    os.fsync(copy.fileno())
                    _rename_if_unchanged(copy, unique_path, path)
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), temporary.stat()):
                    temporary.unlink()


def _create(path: Path) -> BinaryIO:
    """Opens a new file at `path`, and unlinks any old one instead of truncating it."""
    # A writer whose lock was removed with the cache may still be writing to the old file.
    path.unlink(missing_ok=True)
    return in_folder(path.parent, lambda: path.open("w+b"))


def _rename_if_unchanged(file: BinaryIO, name: Path, target: Path) -> bool:
    """Renames an open file if `name` still refers to it, and returns whether it did."""
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(file.fileno()), name.stat()):
            name.replace(target)
            return True
    return False


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress(description: str, total: int | None, unit: str = "B") -> Any:
    """Returns a progress bar that shows only for slow work, on a terminal or in a notebook."""
    return _progress_bar_class()(
        desc=printable(description),
        total=total,
        unit=unit,
        unit_scale=True,
        delay=1,
        leave=False,
        disable=None,
    )


@cache
def _progress_bar_class() -> Any:
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # The monitor is a thread that would outlive the bar.

    Bar.set_lock(threading.RLock())  # The default lock is a named semaphore.
    return Bar
