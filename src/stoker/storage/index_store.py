"""A folder or a bucket where indexes are kept for all the machines of a cluster."""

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
    """An index's name here includes the version of its data, so no entry goes stale."""

    place: str
    storage_options: Mapping[str, Any] | None = field(repr=False)

    @classmethod
    def of(cls, place: Any, storage_options: Mapping[str, Any] | None) -> "IndexStore | None":
        if not (place := place or os.environ.get("STOKER_INDEX_DIR")):
            return None
        place = absolute(os.fsdecode(place)).rstrip("/")
        if place != without_secrets(place):
            raise OptionError('index_dir takes no login or query. Use storage_options "headers".')
        if is_url(place) and not place.startswith("http"):
            refuse_secrets(place)
        return cls(place, storage_options)

    def find(self, name: str) -> Path | Files | None:
        """The entry's path or its object, if there is one."""
        if not is_url(entry := f"{self.place}/{name}"):
            return Path(entry) if os.path.exists(entry) else None
        store = Lister(self.storage_options).store
        found = store.find(entry)
        return collect(store, [found], None) if found else None

    def publish(self, name: str, path: Path, overwrite: bool) -> None:
        """Writing a sound object again could change its ETag under those who are reading it."""
        if not overwrite and self.find(name) is not None:
            return
        if is_url(entry := f"{self.place}/{name}"):
            Lister(self.storage_options).put(entry, path)
        else:
            partial = Path(f"{entry}.{uuid.uuid4().hex}.partial")  # Locks may not span machines.
            try:
                os.makedirs(self.place, exist_ok=True)
                shutil.copyfile(path, partial)
                partial.replace(entry)
            except OSError as error:
                with suppress(OSError):
                    partial.unlink()
                raise StorageError(f"{entry} cannot be written: {error.strerror}.") from None
