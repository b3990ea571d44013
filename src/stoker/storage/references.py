"""Finds the files that the paths in a table name.

Paths are confined to known folders, so that an untrusted table cannot read private files or call
other servers. rust/core/src/paths.rs has the rules for the text of a path, and links.py has those
for symbolic links.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, offsets_of, runs, take
from stoker.runtime import INLINE, Runtime
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files, Store
from stoker.storage.found import Found, Part
from stoker.storage.links import describe_link, link_targets, real_folder, real_paths
from stoker.storage.local import LOCAL, stat_files
from stoker.storage.mixed import remote_store_of
from stoker.storage.remote.store import RemoteStore
from stoker.storage.remote.unlisted import Need, look_up

# The login and the query of a URL, which may be credentials.
_SECRETS = re.compile(r"(?<=://)[^/]*@|(?<=\w)\?\S*=\S*")
_PATH_AND_LABEL = re.compile(r"\.\w{2,4}\s+\S")
_MAX_SHOWN = 300


class _Refusal(IntEnum):
    EMPTY = 1
    NOT_A_PATH = 2
    OUTSIDE = 3
    BAD_URL = 4


@dataclass(frozen=True, eq=False)
class PathResolver:
    """Where a table's paths lead. Each folder is an absolute path or a URL, and ends in "/".

    A relative path is tried under `first`, then in the folder of its own table, then under `last`.
    Every path must lie under one of those folders or of `allowed`.
    """

    first: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    # Further allowed folders, each as its parent and its name. The user has named neither, so the
    # name may not be a link to somewhere else.
    guessed: tuple[tuple[str, str], ...] = ()
    # A path that starts with the first of a pair is looked for under the second.
    moved: tuple[tuple[str, str], ...] = ()
    archives: tuple[ZipStore, ...] = ()
    remote_store: RemoteStore | None = field(default=None, repr=False)
    # What an earlier program found out about a remote file is checked again after this time.
    opened_at: int = field(default_factory=time.time_ns, repr=False)

    @classmethod
    def of(cls, files: Files | None, media: PathResolver | None = None) -> PathResolver:
        """Returns the resolver for tables in `files`. `media` is what the user has allowed."""
        if files is None:
            return media or unrestricted()
        files = files.originals
        # The folder that several tables have in common could be a home folder.
        is_named = files.is_folder or not any(b"/" in name for name in files.names)
        return (media or cls()).beside(files, is_named)

    def beside(self, files: Files, with_root: bool) -> PathResolver:
        """Returns a resolver that can reach the store of `files`, and perhaps allows their root."""
        root = (files.root,) if with_root and files.root not in ("", "/", *self.last) else ()
        return replace(self.reaching(files.store), last=(*self.last, *root))

    def reaching(self, store: Store) -> PathResolver:
        """Returns a resolver that can read from this store too. It allows no further path."""
        if isinstance(store, ZipStore):
            return replace(self, archives=(*dict.fromkeys([*self.archives, store]),))
        if not isinstance(remote := remote_store_of(store), RemoteStore):
            return self
        if (known := self.remote_store) is None or known is remote:
            return replace(self, remote_store=remote)
        merged = RemoteStore(known.options, roots={**known.roots, **remote.roots})
        return replace(self, remote_store=merged)

    def within(self, *folders: str) -> PathResolver:
        """Returns a resolver that tries these folders too, before that of the table."""
        return replace(self, first=(*self.first, *(os.path.join(name, "") for name in folders)))

    @property
    def remote(self) -> bool:
        """Whether a path can name a file that has to be downloaded."""
        return self.remote_store is not None or any(part.remote for part in self.archives)

    @cached_property
    def _rules(self) -> Any:
        folders = (self.first, self.last, (*self.allowed, *map("".join, self.guessed)))
        moved = [(os.fsencode(old), os.fsencode(new)) for old, new in self.moved]
        return *([*map(os.fsencode, names)] for names in folders), moved

    def _link_targets(self, own: bytes) -> tuple[bytes, ...]:
        guessed = (real_folder(parent) + os.fsencode(name) for parent, name in self.guessed)
        return *link_targets([*self.first, own, *self.last, *self.allowed]), *guessed

    @cached_property
    def _known_link_targets(self) -> dict[bytes, tuple[bytes, ...]]:
        return {}

    def escapes(self, files: Files, numbers: Ints, own: Blobs | None = None) -> dict[int, bytes]:
        """Finds those of some files that a link puts outside the allowed folders.

        Returns their real paths by their places in `numbers`. `own` allows a folder for each.
        """
        if files.store != LOCAL or "/" in (*self.first, *self.allowed):
            return {}
        paths = take(files.names, numbers)
        paths = Blobs.of(map(files.prefix.__add__, paths)) if files.prefix else paths
        real = real_paths(paths)
        if np.array_equal(real.lengths, paths.lengths) and np.array_equal(
            real.data, paths.data[runs(paths.starts, paths.lengths)]
        ):
            return {}
        folders, known = [*(own or [b""] * len(paths))], self._known_link_targets
        known.update({name: self._link_targets(name) for name in {*folders} if name not in known})
        return {n: path for n, path in enumerate(real) if not path.startswith(known[folders[n]])}

    def find(
        self,
        paths: Blobs,
        folders: Blobs | None = None,
        runtime: Runtime = INLINE,
        need: Need = Need.CONTENT,
        may_be_content: bool = False,
    ) -> Found:
        """Looks up the paths. `folders` holds the folder of each one's own table.

        `need` says what is downloaded while a remote file is looked up. With `may_be_content`, a
        value that cannot be a path is taken for the content of a file.
        """
        folders = Blobs.of([]) if folders is None else folders
        data, offsets, counts = _native.path_candidates(paths, folders, self._rules)
        candidates, firsts = Blobs.packed(data, offsets), offsets_of(np.maximum(counts, 0))
        parts, is_pending, problems = [], np.ones(len(paths), bool), {}
        for rank in range(counts.max(initial=0)):
            if not len(pending := np.flatnonzero(is_pending & (counts > rank))):
                break
            for part in self._look_up(take(candidates, firsts[pending] + rank), runtime, need):
                files, numbers, positions = part._replace(positions=pending[part.positions])
                is_pending[positions] = False
                own_folders = take(folders, positions) if len(folders) else None
                if escapes := self.escapes(files, numbers, own_folders):
                    for place, real in escapes.items():
                        index = int(positions[place])
                        problems[index] = (
                            f"its path {_shown(paths[index])!r} {describe_link(real)}. If you "
                            "trust the link, pass media_root= with the folder that it leads to"
                        )
                    numbers, positions = np.delete([numbers, positions], [*escapes], axis=1)
                if len(positions):
                    parts.append(Part(files, numbers, positions))
        if not is_pending.any():
            return Found(paths, parts, problems)
        is_content = (counts == -_Refusal.NOT_A_PATH) & may_be_content
        for index in np.flatnonzero(is_pending & ~is_content).tolist():
            tried = take(candidates, slice(firsts[index], firsts[index + 1]))
            own = os.fsdecode(folders[index]) if len(folders) else ""
            problems[index] = self._explain(paths[index], -int(counts[index]), tried, own)
        return Found(paths, parts, problems, np.flatnonzero(is_content))

    def _look_up(self, paths: Blobs, runtime: Runtime, need: Need) -> Iterator[Part]:
        """Finds the full paths that exist, each in the store that it belongs to."""
        is_plain = np.ones(len(paths), bool)
        for archive in self.archives:
            numbers = archive.find(paths)
            is_plain[inside := np.flatnonzero(is_plain & (numbers >= 0))] = False
            yield Part(archive.members, numbers[inside], inside)
        is_local = paths.data[paths.starts] == ord("/")
        if len(chosen := np.flatnonzero(is_plain & is_local)):
            names = take(paths, chosen)
            yield _existing(Files(LOCAL, b"", names, *stat_files(names, runtime)), chosen)
        if (store := self.remote_store) and len(chosen := np.flatnonzero(is_plain & ~is_local)):
            names = take(paths, chosen)
            versions = look_up(store, names, self.opened_at, need)
            yield _existing(Files(store, b"", names, *versions), chosen)

    def _explain(self, path: bytes, refusal: int, tried: Blobs, own: str) -> str:
        """Returns the reason and the remedy for a path that names no file."""
        shown = f"its path {_shown(path)!r}"
        match refusal:
            case _Refusal.EMPTY:
                return 'its path is empty. Leave it out, or open a CSV file with missing=[""]'
            case _Refusal.NOT_A_PATH:
                return f"{shown} is too long, or holds a NUL or a line break. Correct it"
            case _Refusal.BAD_URL:
                return f"{shown} is too long for a URL, is not UTF-8 or holds a control character"
            case _Refusal.OUTSIDE:
                folders = filter(None, dict.fromkeys([*self.first, own, *self.last, *self.allowed]))
                return (
                    f"{shown} lies outside {' and '.join(folders) or 'every allowed folder'}. If "
                    "you trust the table, pass media_root= with the folder or URL that holds such "
                    'files, or media_root={"old/folder": "new/folder"} if they have moved'
                )
        missing = f"{shown} names no file: there is no {' and no '.join(map(_shown, tried))}"
        if _PATH_AND_LABEL.search(_shown(path)):
            return f'{missing}. If each line is a path and a label, pass format="list"'
        if not os.path.isabs(path) and os.path.isfile(path):
            return f'{missing}. It is relative to the working folder, so pass media_root="."'
        if b"." not in path.rpartition(b"/")[2]:
            template = 'files={"image": "images/{id}.jpg"}'
            return f"{missing}. If it is an ID, pass a template such as {template}"
        return f"{missing}. Restore it, or pass media_root= with the folder that holds such files"


def _existing(files: Files, positions: Ints) -> Part:
    numbers = np.flatnonzero(files.sizes >= 0)
    return Part(files, numbers, positions[numbers])


def _shown(path: bytes) -> str:
    text = path[:_MAX_SHOWN].decode(errors="backslashreplace")
    return _SECRETS.sub("", text) if "://" in text else text


def folders_of(files: Files) -> Blobs:
    """Returns the folder of each file. It is empty for "/", which would allow any path."""
    folders = (path[: path.rfind(b"/") + 1] for path in map(files.prefix.__add__, files.names))
    return Blobs.of(b"" if folder == b"/" else folder for folder in folders)


def unrestricted() -> PathResolver:
    """Returns the resolver for tables in memory, which are trusted as the caller built them."""
    try:
        return PathResolver(last=(os.path.join(os.getcwd(), ""),), allowed=("/",))
    except FileNotFoundError:  # The working folder has been deleted.
        return PathResolver(allowed=("/",))
