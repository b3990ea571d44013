"""Opens a set of files: finds their layout, and calls the format's opener."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.errors import DataError, OptionError, unknown_message
from stoker.formats import registry
from stoker.formats.base import Locate, Mixture, Source
from stoker.formats.layout.plan import find_layout
from stoker.formats.layout.pointers import check_pointers
from stoker.formats.partitions import with_partitions
from stoker.storage.files import Files
from stoker.storage.references import PathResolver

# These are options of `stoker.open` itself, and so are valid for every format.
_COMMON_OPTIONS = (
    "format",
    "split",
    "storage_options",
    "index_dir",
    "exclude",
    "files",
    "media_root",
)
# `Dataset.config()` lists `media_root` among the options of these formats even if it is not given.
_ARROW_FORMATS = "parquet", "arrow", "huggingface"
# If one of these options lists all the fields, `key=value/` folders add none.
_FIELD_LIST_OPTIONS = "columns", "schema"


class Opened(NamedTuple):
    """The result of a format's opener, with the format and options that were used."""

    content: Source | Mixture
    format: str
    options: dict[str, Any]  # These include the defaults of options that were not passed.
    resolver: PathResolver  # Where the paths in the rows lead.


def open_files(
    files: Files,
    name: str | None,
    split: str | None,
    options: dict[str, Any],
    locate: Locate,
    media: PathResolver | None = None,
) -> Opened:
    """Opens `split` of the files, in the format called `name` or else in the detected one.

    `options` may hold `files` and `media_root`. `media` is the resolver for the latter.
    """
    layout = find_layout(files, name, split, options)
    files, format = layout.files, registry.FORMATS[layout.format]
    resolver = PathResolver.of(files, media).beside(layout.listed, layout.listed.is_folder)
    # An opener receives these if it has parameters of the same names. `explicit` holds the names of
    # the options that the caller passed.
    context = {
        "split": split,
        "locate": locate,
        "layout": layout,
        "explicit": frozenset(options),
        "resolver": resolver,
    }
    parameters = format.parameters()
    format_options = {key: value for key, value in [*parameters.items()][1:] if key not in context}
    for option in options:
        if option not in format_options and option not in _COMMON_OPTIONS:
            raise OptionError(
                unknown_message(
                    f"{layout.format} option", option, [*format_options, *_COMMON_OPTIONS]
                )
            )
    context_arguments = {key: value for key, value in context.items() if key in parameters}
    own_options = {key: value for key, value in options.items() if key in format_options}
    try:
        content = format.load()(files, **context_arguments, **own_options)
    except DataError:
        # Only the opener knows which files it needs, so pointers are checked after it fails.
        if format.markers:
            check_pointers(files)
        raise
    allows_partitions = not format.media and all(
        options.get(key) is None for key in _FIELD_LIST_OPTIONS
    )
    if (
        allows_partitions
        and isinstance(content, Source)
        and any(b"=" in path for path in files.names)
    ):
        content = with_partitions(content, files.root)
    defaults = {
        key: value.default
        for key, value in format_options.items()
        if value.default is not value.empty and key not in format.config_if_set
    }
    if layout.format in _ARROW_FORMATS:
        defaults["media_root"] = None
    return Opened(content, layout.format, defaults | options, resolver)
