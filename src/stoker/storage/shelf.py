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
from stoker.storage.cache import replacing
from stoker.storage.files import Files
from stoker.storage.locate import absolute, collect, is_url


@dataclass(frozen=True)
class Shelf:
    """An index's name here includes the version of its data, so no entry ever changes."""

    place: str
    storage_options: Mapping[str, Any] | None = field(repr=False)

    @classmethod
    def of(cls, place: Any, storage_options: Mapping[str, Any] | None) -> "Shelf | None":
        place = place or os.environ.get("STOKER_INDEX_DIR")
        return cls(absolute(os.fsdecode(place)).rstrip("/"), storage_options) if place else None

    def _find(self, url: str) -> Files | None:
        from stoker.storage.remote.listing import Lister

        lister = Lister(self.storage_options)
        found = lister.store.find(url)
        return collect(lister.store, [found], None) if found else None

    def fetch(self, name: str, copy: Path) -> Path | None:
        """A path to map. A shared folder's file is used where it is; an object goes to `copy`."""
        if not is_url(entry := f"{self.place}/{name}"):
            return Path(entry)
        if (files := self._find(entry)) is None:
            return None
        with files.open(0) as source, replacing(copy) as file:
            shutil.copyfileobj(source, file, 4 << 20)
        return copy

    def publish(self, name: str, path: Path, overwrite: bool) -> None:
        if is_url(entry := f"{self.place}/{name}"):
            from stoker.storage.remote.listing import Lister

            if overwrite or self._find(entry) is None:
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
