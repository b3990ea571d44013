"""Writes and removes cache entries whose readers detect damage themselves, such as decoded blocks.

Unlike a `CachedCopy`, such an entry has no record, and is not flushed to the disk.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from stoker.runtime import check_stopped
from stoker.storage.cache import convert_write_errors, in_folder
from stoker.storage.copies import Write
from stoker.storage.ledger import (
    PARTIAL,
    BudgetedFile,
    cache_config,
    locked_ledger,
    mark_used,
    try_lock,
)

_POLL_SECONDS = 0.005


def write_entry(path: str, write: Write, size: int) -> None:
    """Creates an entry within the budget, unless it exists. `size` is an estimate.

    One writer on a machine does the work, and the others wait for it. The entry may be missing
    again at any time, because it was evicted or the cache was cleared.
    """
    temporary, folder = path + PARTIAL, Path(path).parent
    with convert_write_errors(Path(path)):
        while True:
            if os.path.exists(path):
                return
            descriptor = in_folder(folder, lambda: try_lock(temporary, os.O_WRONLY | os.O_CREAT))
            if descriptor is not None:
                break
            check_stopped()
            time.sleep(_POLL_SECONDS)
        with open(descriptor, "wb") as file:
            is_written = False
            try:
                if not os.path.exists(path):
                    write(cast("BinaryIO", out := BudgetedFile(file, size)))
                    out.finish()
                    mark_used(descriptor)
                    is_written = True
            finally:
                with suppress(FileNotFoundError):
                    # Another writer may have taken the name if the cache was cleared.
                    if os.path.samestat(os.fstat(descriptor), os.stat(temporary)):
                        if is_written:
                            os.replace(temporary, path)
                        else:
                            os.unlink(temporary)


def remove_entry(path: str) -> None:
    """Removes an entry if it exists, and returns its space to the budget."""
    with suppress(OSError), locked_ledger(cache_config().folder) as ledger:
        size = os.stat(path).st_size
        os.unlink(path)
        ledger.add(-min(size, ledger.used))
