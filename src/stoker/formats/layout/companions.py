"""Finds files that belong to the listed ones, such as the `.idx` file of a `.bin` file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files
from stoker.storage.locate import collect, find_sibling
from stoker.storage.mixed import remote_store_of, store_for
from stoker.storage.parallel import map_in_order

Entry: TypeAlias = tuple[str, int, int]  # A file's path, size and stamp.


class Companions:
    """Looks up files by their full paths, first in a listing and then in the storage."""

    def __init__(self, listed: Files) -> None:
        self._listed = listed
        paths = [listed.root + name for name in listed.each_name()]
        entries = zip(paths, listed.sizes.tolist(), listed.stamps.tolist(), strict=True)
        self._entries = dict(zip(paths, entries, strict=True))

    def find(self, choices: Sequence[Sequence[str]]) -> list[Entry | None]:
        """Returns, for each list of paths, the first file that exists."""
        listed = self._listed
        found = [next(filter(None, map(self._entries.get, paths)), None) for paths in choices]
        # The listing of a folder is complete.
        missing = [] if listed.is_folder else [n for n, entry in enumerate(found) if not entry]

        def look_up(position: int) -> Entry | None:
            for path in choices[missing[position]]:
                if file := find_sibling(listed, path.removeprefix(listed.root)):
                    return path, int(file.sizes[0]), int(file.stamps[0])
            return None

        if missing:
            # `map_in_order` takes only the number of tasks and their kind of storage from these.
            tasks = listed.take(np.zeros(len(missing), np.int64))
            for number, entry in zip(missing, map_in_order(tasks, look_up), strict=True):
                found[number] = entry
        return found

    def files(self, entries: Sequence[Entry]) -> Files:
        """Returns these entries as files that are stored like the listed ones."""
        listed = self._listed
        files = collect(listed.store, entries, listed.root)
        store = listed.store
        if not isinstance(store, ZipStore):
            store = store_for(files, remote_store_of(store))
        return replace(files, store=store, is_folder=False, index_store=listed.index_store)
