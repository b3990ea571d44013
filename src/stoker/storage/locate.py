"""Turns the paths, URLs and patterns that the user passed into a list of files."""

import difflib
import glob
import os
import pickle
import re
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice, starmap, zip_longest
from operator import eq
from typing import Any

import numpy as np
from braceexpand import UnbalancedBracesError, braceexpand

from stoker.columns import Blobs, offsets_of
from stoker.errors import OptionError, SourceNotFoundError, StorageError
from stoker.storage.archives.members import (
    all_members,
    numbers_under,
    only_archives,
    select_members,
    split_at_archive,
)
from stoker.storage.archives.store import ZipStore
from stoker.storage.files import Files, Store, is_hidden
from stoker.storage.leftovers import is_ignored, outside_leftover_folders
from stoker.storage.local import LOCAL, walk
from stoker.storage.mixed import remote_store_of, store_for
from stoker.storage.pipes import spool
from stoker.storage.remote.listing import Lister, without_secrets
from stoker.storage.remote.store import RemoteStore

MAX_BRACE_NAMES = 2_000_000
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def locate(sources: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> Files:
    """Lists the files that paths, URLs, folders, globs and brace patterns name, in that order.

    If the source is a single folder, its hidden files are included, because they can identify a
    format. Otherwise, hidden files are included only if they are named explicitly. The leftover
    folders of other tools are included only if they are named.

    If all the files are zip archives, their members are listed in their place. A path may also run
    through an archive, as in `a.zip/images/*.jpg`.
    """
    if not sources or not all(sources):
        raise OptionError(
            "The source is empty. Pass a file, a folder, a pattern or a list of them."
        )
    try:
        files = _locate_files(sources, storage_options)
    except SourceNotFoundError:
        parts = [split_at_archive(absolute(source)) for source in sources]
        if not all(parts):
            raise
        return _locate_members([*filter(None, parts)], storage_options)
    return files if (archives := only_archives(files)) is None else all_members(archives)


def _locate_members(
    parts: Sequence[tuple[str, str]], storage_options: Mapping[str, Any] | None
) -> Files:
    """Lists what these pairs of a pattern for archives and a pattern inside them name."""
    outer = [*dict.fromkeys(pattern for pattern, _ in parts)]
    found = {pattern: _locate_files([pattern], storage_options) for pattern in outer}
    archives = found[outer[0]] if len(outer) == 1 else _locate_files(outer, storage_options)
    if any(files.is_folder for files in found.values()):
        raise SourceNotFoundError(f"No file matches {without_secrets('/'.join(parts[0]))}.")
    patterns = [
        (found[pattern].path(number), name)
        for pattern, inner in parts
        for number in range(len(found[pattern]))
        for name in expand_braces(inner)
    ]
    return select_members(all_members(archives), patterns)


def _locate_files(sources: Sequence[str], storage_options: Mapping[str, Any] | None) -> Files:
    paths = [*map(absolute, sources)]
    folder = os.path.join(paths[0], "") if len(paths) == 1 and os.path.isdir(paths[0]) else None
    try:
        if any(map(is_url, paths)):
            files = _locate_urls(paths, storage_options)
        else:
            entries = walk(paths[0]) if folder else chain.from_iterable(map(_list_local, paths))
            files = collect(LOCAL, outside_leftover_folders(entries, paths), folder)
    except OSError as error:
        if error.errno is None:  # Stoker or the user's signal handler raised it.
            raise
        raise StorageError(f"{error.filename} cannot be listed: {error.strerror}.") from error
    if not len(files):
        raise SourceNotFoundError(f"There are no files in {', '.join(sources)}.")
    return replace(files, searched=not _names_every_file(paths, files))


def _names_every_file(paths: Sequence[str], files: Files) -> bool:
    """Whether `paths` name each of the files explicitly, with no folder or wildcard."""

    def match_file_paths(names: Iterable[str]) -> bool:
        return all(starmap(eq, zip_longest(names, map(files.path, range(len(files))))))

    with suppress(UnbalancedBracesError):
        expanded = (braceexpand(path, escape=False) if "{" in path else [path] for path in paths)
        return match_file_paths(paths) or match_file_paths(chain.from_iterable(expanded))
    return False


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def absolute(source: str) -> str:
    """Returns an absolute path, or a URL with its scheme in lower case."""
    if url := _URL.match(source := source.removeprefix("file://")):
        return url[0].lower() + source[url.end() :]
    return os.path.abspath(os.path.expanduser(source))


def _locate_urls(paths: Sequence[str], storage_options: Mapping[str, Any] | None) -> Files:
    lister = Lister(storage_options)
    names = [name for path in paths for name in (expand_braces(path) if is_url(path) else [path])]
    parts = (
        lister.objects([*group], include_hidden=len(names) == 1)
        if remote
        else chain.from_iterable(map(_list_local, group))
        for remote, group in groupby(names, is_url)
    )
    entries = chain.from_iterable(parts)
    # Taking an entry starts the listing, which sets `lister.found_folder`.
    first = [*islice(entries, 1)]
    folder = names[0].rstrip("/") + "/" if len(names) == 1 and lister.found_folder else None
    files = collect(lister.store, outside_leftover_folders(chain(first, entries), names), folder)
    return replace(files, store=store_for(files, lister.store))


def find_sibling(files: Files, name: str) -> Files | None:
    """Looks up a file that was not listed, by its name relative to the root of `files`."""
    path, store = files.root + name, remote_store_of(files.store)
    if isinstance(store, ZipStore):
        members = store.members
        (number,) = store.find(Blobs.of([os.fsencode(path)])).tolist()
        listed = [(path, members.size(number), int(members.stamps[number]))] if number >= 0 else []
    elif not is_url(path):
        listed = [*_list_local(path)] if os.path.isfile(path) else []
        store = LOCAL
    else:
        listed = [*filter(None, [store.find(path)])] if isinstance(store, RemoteStore) else []
    return replace(collect(store, listed, None), index_store=files.index_store) if listed else None


def list_folders(files: Files, folders: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder with its contents, using the same storage options as `files`.

    A local folder gives its own entries. One that is remote or in an archive gives the paths of all
    files below it. A folder that is missing or cannot be listed gives an empty list.
    """
    store, lister = remote_store_of(files.store), None
    for folder in folders:
        names = []
        with suppress(StorageError if is_url(folder) else OSError):
            if isinstance(store, ZipStore):
                inside = store.members.take(numbers_under(store.members, folder))
                names = [(inside.root + name).removeprefix(folder) for name in inside.each_name()]
            elif not is_url(folder):
                names = os.listdir(folder)
            elif isinstance(store, RemoteStore) and not folder.startswith("http"):
                lister = lister or Lister(pickle.loads(store.options))
                names = [url.removeprefix(folder) for url in lister.starting_with(folder)]
        yield folder, names


def nonempty_subfolders(
    files: Files, folders: Iterable[str], wanted: Callable[[str], bool]
) -> dict[str, set[str]]:
    """Returns, for each folder, its sub-folders with a file whose name `wanted` accepts."""

    def has_wanted_file(path: str) -> bool:
        with suppress(OSError), os.scandir(path) as entries:
            visible = (entry for entry in entries if not is_ignored(entry.name))
            return any(
                has_wanted_file(item.path) if item.is_dir() else wanted(item.name)
                for item in visible
            )
        return False

    def is_nonempty_subfolder(folder: str, name: str) -> bool:
        if is_url(folder) or isinstance(files.store, ZipStore):
            return "/" in name and wanted(name)
        return not wanted(name) and has_wanted_file(folder + name)

    return {
        folder: {
            child.partition("/")[0]
            for child in names
            if not is_ignored(child) and is_nonempty_subfolder(folder, child)
        }
        for folder, names in list_folders(files, folders)
    }


def collect(store: Store, found: Iterable[tuple[str, int, int]], folder: str | None) -> Files:
    """Builds `Files` from (path, size, stamp) tuples.

    Their root is `folder`, or else the deepest folder that holds them all.
    """
    paths, attributes, prefix = bytearray(), array("q"), folder
    for path, size, stamp in found:
        prefix = path[: path.rfind("/") + 1] if prefix is None else prefix
        while not path.startswith(prefix):
            prefix = prefix[: prefix.rfind("/", 0, -1) + 1]
        encoded = os.fsencode(path)
        paths += encoded
        attributes.extend((len(encoded), size, stamp))
    lengths, sizes, stamps = np.frombuffer(attributes, np.int64).reshape(-1, 3).T.copy()
    root = os.fsencode(prefix or "")
    starts = offsets_of(lengths)[:-1] + len(root)
    names = Blobs(np.frombuffer(paths, np.uint8), starts, lengths - len(root))
    return Files(store, root, names, sizes, stamps, is_folder=folder is not None)


def expand_braces(pattern: str) -> list[str]:
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_BRACE_NAMES + 1))
    except UnbalancedBracesError:
        raise OptionError(f"The braces in {without_secrets(pattern)} do not pair up.") from None
    if len(names) > MAX_BRACE_NAMES:
        raise OptionError(
            f"{without_secrets(pattern)} names more than the limit of {MAX_BRACE_NAMES:,} files."
        )
    return names


def _list_local(pattern: str) -> Iterator[tuple[str, int, int]]:
    """Yields the path, size and modification time of each file that a local pattern names."""
    # The part of the path that exists is taken literally, even with braces or brackets in it.
    folder, rest = _split_at_existing_folder(pattern)
    for part in [rest] if os.path.exists(pattern) else expand_braces(rest):
        name = folder + part
        matches = [name]
        if not os.path.exists(name):
            matches = sorted({*glob.iglob(glob.escape(folder) + part, recursive=True)})
        if not matches:
            raise SourceNotFoundError(f"No file matches {name}.{_suggestion(name)}")
        for path in matches:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                if "**" not in part:  # A recursive pattern matches the folder's files too.
                    yield from (file for file in walk(path) if not is_hidden(file[0][len(path) :]))
                continue
            if stat.S_ISFIFO(status.st_mode):
                path = spool(path)
                status = os.stat(path)
            yield path, status.st_size, status.st_mtime_ns


def _split_at_existing_folder(path: str) -> tuple[str, str]:
    """Splits an absolute path after the deepest of its parent folders that exists."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    folder = os.path.join(folder, "")
    return folder, path[len(folder) :]


def _suggestion(path: str) -> str:
    """Returns a sentence that suggests a similar existing name, or an empty string."""
    folder, rest = _split_at_existing_folder(path)
    name = rest.partition("/")[0]
    similar = difflib.get_close_matches(
        name, list(islice(glob.iglob("*", root_dir=folder), 5000)), 1
    )
    return (
        f" Did you mean {os.path.join(folder, similar[0])}?"
        if similar and similar != [name]
        else ""
    )
