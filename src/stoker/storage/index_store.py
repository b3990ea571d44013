"""The `index_dir`: a folder or bucket where the machines of a cluster share indexes."""

import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.errors import OptionError, StorageError
from stoker.storage.files import Files
from stoker.storage.locate import absolute, collect, is_url
from stoker.storage.remote.listing import Lister, refuse_secrets, without_secrets


@dataclass(frozen=True)
class IndexStore:
    """One `index_dir`. Names here include the data's version, so no entry can become stale."""

    location: str
    storage_options: Mapping[str, Any] | None = field(repr=False)

    @classmethod
    def of(cls, location: Any, storage_options: Mapping[str, Any] | None) -> "IndexStore | None":
        """Returns the store at `location` or at STOKER_INDEX_DIR, or None if neither is set."""
        if not (location := location or os.environ.get("STOKER_INDEX_DIR")):
            return None
        location = absolute(os.fsdecode(location)).rstrip("/")
        if location != without_secrets(location):
            raise OptionError('index_dir takes no login or query. Use storage_options "headers".')
        if is_url(location) and not location.startswith("http"):
            refuse_secrets(location)
        return cls(location, storage_options)

    def find(self, name: str) -> Path | Files | None:
        """Returns the local path or the remote object of an index, if it exists."""
        if not is_url(entry := f"{self.location}/{name}"):
            return Path(entry) if os.path.exists(entry) else None
        store = Lister(self.storage_options).store
        listed = store.find(entry)
        return collect(store, [listed], None) if listed else None

    def publish(self, name: str, path: Path, overwrite: bool) -> None:
        """Stores the file at `path` as the index `name`.

        An existing entry is replaced only if `overwrite` is true, because a new upload can change
        its ETag while other machines are reading it.
        """
        if not overwrite and self.find(name) is not None:
            return
        if is_url(entry := f"{self.location}/{name}"):
            Lister(self.storage_options).put(entry, path)
        else:
            # The name is unique because file locks may not work across machines.
            temporary = Path(f"{entry}.{uuid.uuid4().hex}.partial")
            try:
                os.makedirs(self.location, exist_ok=True)
                shutil.copyfile(path, temporary)
                temporary.replace(entry)
            except OSError as error:
                with suppress(OSError):
                    temporary.unlink()
                raise StorageError(f"{entry} cannot be written: {error.strerror}.") from None
