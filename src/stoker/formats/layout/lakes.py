"""Refuses Delta Lake, Iceberg and Hudi tables, whose live rows are known only from their logs."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from stoker.errors import OptionError
from stoker.storage.files import Files
from stoker.storage.locate import is_url, list_folders

# Maps the folder of a table's log to the kind of table, and a way to read its live rows.
_LOGS = {
    "_delta_log": ("a Delta Lake", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    "metadata": ("an Iceberg", "PyIceberg's table.scan().to_arrow()"),
    ".hoodie": ("a Hudi", "a snapshot read"),
}
_IN_LOG = re.compile(
    r"(?:^|/)(_delta_log/|\.hoodie/|metadata/(?:v\d+|\d+-[^/]+)[^/]*\.metadata\.json(?:\.gz)?$)"
)
_INSIDE_TABLE = re.compile(r"(?<=/)(data/)?([^/=]+=[^/]*/)*$")
# Each remote folder that was not listed costs a request for each kind of table.
_MAX_REMOTE_FOLDERS = 3


def check_lake(listed: Files, chosen: Files, format: str) -> None:
    """Refuses a folder or a pattern that matched the Parquet files, or the log, of such a table."""
    if not listed.searched or format not in ("parquet", "json"):
        return
    _check_no_log(listed.root, (listed if format == "parquet" else chosen).each_name())
    for folder in _unlisted_roots(chosen) if format == "parquet" else ():
        for log, names in list_folders(chosen, [f"{folder}{log}/" for log in _LOGS]):
            _check_no_log(folder, (log.removeprefix(folder) + name for name in names))


def _check_no_log(root: str, names: Iterable[str]) -> None:
    if match := next(filter(None, map(_IN_LOG.search, names)), None):
        log = match[1].partition("/")[0]
        kind, how_to_read = _LOGS[log]
        raise OptionError(
            f"{root}{match.string[: match.start(1)]} is {kind} table (see {log}/ there). Its "
            "files keep deleted and superseded rows, and Stoker does not read its log. Open the "
            f"pyarrow table that the format's own library gives, for example with "
            f"{how_to_read}, or a list of its live files if no rows are deleted inside them."
        )


def _unlisted_roots(files: Files) -> Iterator[str]:
    """Yields the folders that could be the table's root, and that have not been listed."""
    roots = {_INSIDE_TABLE.sub("", files.root, 1), files.root}
    # A pattern can also match tables below its root, above sub-folders such as 2024/01/.
    folders = {name.rpartition("/")[0] for name in files.each_name()} - {""}
    while folders and not files.is_folder:
        roots |= {f"{files.root}{folder}/" for folder in folders if "=" not in folder}
        folders = {folder.rpartition("/")[0] for folder in folders} - {""}
    ordered = sorted(
        roots - {files.root if files.is_folder else ""}, key=lambda path: (len(path), path)
    )
    yield from (root for root in ordered if not is_url(root))
    yield from islice(filter(is_url, ordered), _MAX_REMOTE_FOLDERS)
