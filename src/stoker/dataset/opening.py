"""`stoker.open`: turns paths, URLs or a table into a dataset."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.dataset.config import to_json_data
from stoker.dataset.dataset import Dataset
from stoker.dataset.ops.blend.build import blend
from stoker.dataset.ops.exclude import exclude_listed_rows
from stoker.dataset.ops.leaf import Leaf
from stoker.errors import OptionError
from stoker.formats.base import Source
from stoker.formats.layout.token_files import locate_with_prefixes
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
    """Opens files or a table as a dataset, without converting them.

    The first time that files are opened, Stoker indexes them so that any row can be read
    directly. The index is stored in the folder that the `STOKER_CACHE` environment variable names,
    or else in the user's cache folder, and never beside the data.

    Args:
        source: What to read. This is a file, a folder, a glob such as `"train-*.tar"`, a brace
            pattern such as `"train-{000..146}.tar"`, a URL of any of those, or a list of them. It
            can also be a table in memory (a dict of columns, a list of dicts, a data frame, an
            Arrow table or a Hugging Face dataset), or an instance of `stoker.extend.Source`.
        format: The format's name: "webdataset", "images", "audio", "videos", "csv", "text",
            "jsonl", "json", "parquet", "arrow", "huggingface", "tfrecord", "tfds",
            "array_record", "recordio", "energon", "megatron", "tokens", "npy", "mds", or a name
            given to `register_format`. By default it is detected from marker files, suffixes and
            the files' first bytes.
        split: The split to read, such as "train", or "all" for every split. It is required if the
            source has several splits.
        storage_options: The credentials and settings for URLs in object storage.
        index_dir: A folder or URL where indexes are also looked up and stored, so that a cluster
            builds each one once. The default is the `STOKER_INDEX_DIR` environment variable.
        exclude: The path of a list of bad rows that `stoker check` wrote for this source. Those
            rows are left out.
        **options: The options of the format, such as `delimiter` for CSV.

    Returns:
        The dataset. Rows are read and decoded only when they are accessed.

    Raises:
        StorageError: If no file matches, or a file cannot be read.
        DataError: If a file is damaged, or `exclude` lists the rows of other data.
        ValueError: If an option is unknown or invalid, the format cannot be detected, or the
            source has several splits and `split` is not given.
        ImportError: If the format or URL needs an optional library that is not installed. The
            message names the extra to install.

    Example:
        >>> len(stoker.open("imagenet/train-{000..003}.tar"))
        64
        >>> photos = stoker.open("photos")
        >>> photos.features["label"].names
        ('cat', 'dog')
        >>> photos[0]["image"].shape
        (240, 320, 3)
    """
    if exclude is not None:
        storage = {"storage_options": storage_options, "index_dir": index_dir}
        unfiltered = open(source, format=format, split=split, **{**storage, **options})
        return Dataset(exclude_listed_rows(unfiltered._node, exclude))
    if _is_table(source):
        from stoker.formats.arrow.memory import open_table

        if format is not None or options:
            raise OptionError("A table in memory takes no format and no option but split.")
        return Dataset(Leaf.of(open_table(source, split), {"format": "memory", "split": split}))
    if isinstance(source, Source):
        if format is not None or split is not None or options:
            raise OptionError("A Source is already open, so it takes no format, split or option.")
        return Dataset(Leaf.of(source, {"format": to_json_data(type(source))}))

    paths = _paths(source)
    resolved_paths, resolved_options = resolve_profiles(paths, storage_options)

    def find(*paths: str) -> Files:
        files = locate(*resolve_profiles(paths, resolved_options))
        return replace(files, index_store=IndexStore.of(index_dir, storage_options))

    files = locate_with_prefixes(resolved_paths, find)
    opened, format, options = open_files(files, format, split, options, find)
    public_paths = [*map(without_secrets, paths)]
    origin = to_json_data(
        {"format": format, "paths": public_paths, "split": split, "options": options}
    )
    if isinstance(opened, Source):
        return Dataset(Leaf.of(opened, origin))
    members = [Dataset(Leaf.of(member, origin)) for member in opened.sources]
    return blend(members, opened.weights, repetitions=opened.repetitions)


def _is_table(source: Any) -> bool:
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], Mapping)
    # Data frames and tables have one of these attributes. A series or an array is a list of paths.
    return isinstance(source, Mapping) or any(
        hasattr(type(source), name) for name in ("column_names", "columns")
    )


def _paths(source: Any) -> list[str]:
    is_single_path = isinstance(source, str | bytes) or not isinstance(source, Iterable)
    try:
        return [os.fsdecode(path) for path in ([source] if is_single_path else source)]
    except TypeError:
        raise OptionError(
            f"A {type(source).__name__} cannot be opened. Pass a path, a pattern, a URL, a list "
            "of those, or a table."
        ) from None
