"""From files to a source: the layout says which format's opener gets which of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.errors import DataError, OptionError, unknown_message
from stoker.formats import registry
from stoker.formats.base import Locate, Mixture, Source
from stoker.formats.layout.plan import find_layout
from stoker.formats.layout.pointers import check_pointers
from stoker.formats.partitions import with_partitions
from stoker.storage.files import Files

_COMMON = "format", "split", "storage_options", "index_dir", "exclude"  # Options of `open` itself.
# Options that name every field, so that folders add none.
_FIELD_LISTS = "columns", "schema"


class Opened(NamedTuple):
    content: Source | Mixture
    format: str
    options: dict[str, Any]  # With the defaults of those that were not given.


def open_files(
    files: Files, name: str | None, split: str | None, options: dict[str, Any], locate: Locate
) -> Opened:
    layout = find_layout(files, name, split)
    files, format = layout.files, registry.FORMATS[layout.format]
    # `explicit` holds the names of the options that the caller passed.
    services = {"split": split, "locate": locate, "layout": layout, "explicit": frozenset(options)}
    parameters = format.parameters()
    own = {key: value for key, value in [*parameters.items()][1:] if key not in services}
    for option in options:
        if option not in own:
            raise OptionError(unknown_message(f"{layout.format} option", option, [*own, *_COMMON]))
    given = {key: value for key, value in services.items() if key in parameters}
    try:
        content = format.load()(files, **given, **options)
    except DataError:
        if format.markers:  # Only the opener knows which of such a folder's files it needs.
            check_pointers(files)
        raise
    adds_fields = not format.media and all(options.get(key) is None for key in _FIELD_LISTS)
    if adds_fields and isinstance(content, Source) and any(b"=" in path for path in files.names):
        content = with_partitions(content, files.root)
    defaults = {
        key: value.default for key, value in own.items() if value.default is not value.empty
    }
    return Opened(content, layout.format, defaults | options)
