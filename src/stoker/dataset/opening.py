"""`stoker.open`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.dataset.config import plain
from stoker.dataset.dataset import Dataset
from stoker.dataset.ops.blend.build import blend
from stoker.dataset.ops.exclude import excluding
from stoker.dataset.ops.leaf import Leaf
from stoker.errors import OptionError
from stoker.formats.base import Source
from stoker.formats.opening import open_files
from stoker.storage.files import Files
from stoker.storage.index_store import IndexStore
from stoker.storage.locate import locate
from stoker.storage.msc import resolve_profiles
from stoker.storage.remote.listing import without_secrets


def open(
    source: Any,
    *,
    format: str | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    exclude: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Dataset:
    """Opens a file, folder, glob, brace pattern or URL, a list of those, or a table in memory.

    The format comes from suffixes and marker files unless it is named; `options` are its own.
    `storage_options` go to the client of a URL. `index_dir` is a folder or URL where indexes are
    looked for and stored, so that a cluster builds them once. `exclude` is a list of bad rows
    that `stoker check` wrote.
    """
    if exclude is not None:
        storage = {"storage_options": storage_options, "index_dir": index_dir}
        whole = open(source, format=format, split=split, **{**storage, **options})
        return Dataset(excluding(whole._node, exclude))
    if _is_table(source):
        from stoker.formats.arrow.memory import open_table

        if format is not None or options:
            raise OptionError("A table in memory takes no format and no option but split.")
        return Dataset(Leaf.of(open_table(source, split), {"format": "memory", "split": split}))
    if isinstance(source, Source):
        if format is not None or split is not None or options:
            raise OptionError("A Source is open already, so it takes no format, split or option.")
        return Dataset(Leaf.of(source, {"format": plain(type(source))}))

    paths = _paths(source)
    resolved, reach_options = resolve_profiles(paths, storage_options)

    def find(*paths: str) -> Files:
        files = locate(*resolve_profiles(paths, reach_options))
        return replace(files, index_store=IndexStore.of(index_dir, storage_options))

    content, format, options = open_files(find(*resolved), format, split, options, find)
    shown = [*map(without_secrets, paths)]
    origin = plain({"format": format, "paths": shown, "split": split, "options": options})
    if isinstance(content, Source):
        return Dataset(Leaf.of(content, origin))
    members = [Dataset(Leaf.of(member, origin)) for member in content.sources]
    return blend(members, content.weights, repetitions=content.repetitions)


def _is_table(source: Any) -> bool:
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], Mapping)
    # A series or an array of paths has no columns.
    return isinstance(source, Mapping) or any(
        hasattr(type(source), name) for name in ("column_names", "columns")
    )


def _paths(source: Any) -> list[str]:
    single = isinstance(source, str | bytes) or not isinstance(source, Iterable)
    try:
        return [os.fsdecode(path) for path in ([source] if single else source)]
    except TypeError:
        raise OptionError(
            f"A {type(source).__name__} cannot be opened. Pass a path, a pattern, a URL, a list "
            "of those, or a table."
        ) from None
