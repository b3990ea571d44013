"""A folder or a bucket where indexes are kept for all the machines of a cluster."""

import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.errors import StorageError
from stoker.storage.files import Files
from stoker.storage.locate import absolute, collect, is_url
from stoker.storage.remote.listing import Lister


@dataclass(frozen=True)
class Shelf:
    """An index's name here includes the version of its data, so no entry ever changes."""

    place: str
    storage_options: Mapping[str, Any] | None = field(repr=False)

    @classmethod
    def of(cls, place: Any, storage_options: Mapping[str, Any] | None) -> "Shelf | None":
        place = place or os.environ.get("STOKER_INDEX_DIR")
        return cls(absolute(os.fsdecode(place)).rstrip("/"), storage_options) if place else None

    def find(self, name: str) -> Path | Files | None:
        """The entry's path, which need not exist, or its object if there is one."""
        if not is_url(entry := f"{self.place}/{name}"):
            return Path(entry)
        store = Lister(self.storage_options).store
        found = store.find(entry)
        return collect(store, [found], None) if found else None

    def publish(self, name: str, path: Path, overwrite: bool) -> None:
        if is_url(entry := f"{self.place}/{name}"):
            if overwrite or self.find(name) is None:
                Lister(self.storage_options).put(entry, path)
        elif overwrite or not os.path.exists(entry):
            partial = Path(f"{entry}.{uuid.uuid4().hex}.partial")  # Locks may not span machines.
            try:
                os.makedirs(self.place, exist_ok=True)
                shutil.copyfile(path, partial)
                partial.replace(entry)
            except OSError as error:
                with suppress(OSError):
                    partial.unlink()
                raise StorageError(f"{entry} cannot be written: {error.strerror}.") from None
