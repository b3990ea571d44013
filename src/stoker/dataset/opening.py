"""`stoker.open`: turns paths, URLs or a table into a dataset."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.dataset.config import to_json_data
from stoker.dataset.dataset import Dataset
from stoker.dataset.node import Node, View
from stoker.dataset.ops.blend.build import blend
from stoker.dataset.ops.exclude import exclude_listed_rows
from stoker.dataset.ops.follow import with_followers
from stoker.dataset.ops.leaf import Leaf
from stoker.errors import OptionError
from stoker.formats.base import Source
from stoker.formats.layout.token_files import locate_with_prefixes
from stoker.formats.opening import open_files
from stoker.formats.templates import with_templates
from stoker.storage.files import Files
from stoker.storage.index_store import IndexStore
from stoker.storage.locate import locate
from stoker.storage.media_root import allowing, media_resolver
from stoker.storage.msc import resolve_profiles
from stoker.storage.references import PathResolver, folders_of
from stoker.storage.remote.listing import without_secrets


def open(
    source: Any,
    *,
    format: str | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    exclude: str | os.PathLike[str] | None = None,
    files: Mapping[str, str | os.PathLike[str]] | None = None,
    media_root: Any = None,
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
            "jsonl", "json", "parquet", "arrow", "huggingface", "tfrecord", "tfds", "array_record",
            "recordio", "energon", "megatron", "tokens", "npy", "mds", "list", "coco", "yolo",
            "lhotse", or a name given to `register_format`. By default it is detected from marker
            files, suffixes and the files' first bytes.
        split: The split to read, such as "train", or "all" for every split. It is required if the
            source has several splits.
        storage_options: The credentials and settings for URLs in object storage.
        index_dir: A folder or URL where indexes are also looked up and stored, so that a cluster
            builds each one once. The default is the `STOKER_INDEX_DIR` environment variable.
        exclude: The path of a list of bad rows that `stoker check` wrote for this source. Those
            rows are left out.
        files: Fields to add for the files that rows name, each with a template for its path, as in
            `{"image": "train/{id:06d}.jpg"}`. The files' suffix chooses the field's feature.
        media_root: Where the files that rows name may lie, besides the table's own folder. This is
            a folder, a zip archive, a URL or a list of them, where relative paths are tried first.
            A dict such as `{"/old/data": "data"}` replaces the start of paths.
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
    media = media_resolver(media_root, storage_options)
    path_options = {"files": files, "media_root": media_root}
    path_options = {name: value for name, value in path_options.items() if value is not None}
    if _is_table(source) or isinstance(source, Source):
        opened, origin = _open_object(source, format, split, options)
        resolver = PathResolver.of(opened.files, media)
        origin |= {"options": to_json_data(path_options)} if path_options else {}
        leaf = _leaf(opened, origin, resolver, files, storage_options)
        return Dataset(_finished(leaf, exclude))

    paths = _paths(source)
    resolved_paths, resolved_options = resolve_profiles(paths, storage_options)

    def find(*paths: str) -> Files:
        listed = locate(*resolve_profiles(paths, resolved_options))
        return replace(listed, index_store=IndexStore.of(index_dir, storage_options))

    listed = locate_with_prefixes(resolved_paths, find)
    content, format, options, resolver = open_files(
        listed, format, split, options | path_options, find, media
    )
    public_paths = [*map(without_secrets, paths)]
    origin = to_json_data(
        {"format": format, "paths": public_paths, "split": split, "options": options}
    )
    if isinstance(content, Source):
        leaf = _leaf(content, origin, resolver, files, storage_options)
        return Dataset(_finished(leaf, exclude))
    leaves = [_leaf(member, origin, resolver, files, storage_options) for member in content.sources]
    members = [Dataset(with_followers(leaf)) for leaf in leaves]
    blended = blend(members, content.weights, repetitions=content.repetitions)
    return blended if exclude is None else Dataset(exclude_listed_rows(blended._node, exclude))


def _open_object(
    source: Any, format: str | None, split: str | None, options: Mapping[str, Any]
) -> tuple[Source, dict[str, Any]]:
    """Returns the source of a table in memory or of a `Source`, and how it was opened."""
    if isinstance(source, Source) and not _is_table(source):
        if format is not None or split is not None or options:
            raise OptionError("A Source is already open, so it takes no format, split or option.")
        return source, {"format": to_json_data(type(source))}
    from stoker.formats.arrow.memory import open_table

    if format is not None or options:
        raise OptionError(
            "A table in memory takes no format and no option but split, files and media_root."
        )
    return open_table(source, split), {"format": "memory", "split": split}


def _leaf(
    source: Source,
    origin: Mapping[str, Any],
    resolver: PathResolver,
    templates: Any,
    storage_options: Mapping[str, Any] | None,
) -> Leaf:
    """Returns the node for a source, with the fields that the user's `files=` adds."""
    resolver = source.resolver or resolver
    if templates is not None:
        source = with_templates(source, templates)
        own = [] if source.files is None else map(os.fsdecode, folders_of(source.files.originals))
        bases = dict.fromkeys(filter(None, [*resolver.first, *own, *resolver.last]))
        # The user wrote the start of each template, so that folder is allowed.
        for template in source.templates.values():
            if template.folder:
                resolver = allowing(resolver, template.folder, bases, storage_options)
    return Leaf.of(source, origin, resolver)


def _finished(leaf: Leaf, exclude: str | os.PathLike[str] | None) -> Node:
    """Adds the nodes that move the source's annotations, and that leave out its bad rows."""
    node = with_followers(leaf)
    if exclude is None or (excluded := exclude_listed_rows(leaf, exclude)) is leaf:
        return node
    assert isinstance(excluded, View)
    return replace(excluded, child=node)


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
