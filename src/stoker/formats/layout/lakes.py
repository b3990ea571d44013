"""Tables whose folders keep deleted and superseded rows, which only their logs tell apart."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from stoker.errors import OptionError
from stoker.storage.files import Files
from stoker.storage.locate import is_url, names_in

# For the folder that holds a table's log: the kind of table, and how its live rows are had.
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
_MOST_REMOTE_FOLDERS = 3


def check_lake(listed: Files, chosen: Files, format: str) -> None:
    """Refuses Parquet files that a folder or a pattern found in such a table, or its log."""
    if not listed.searched or format not in ("parquet", "json"):
        return
    _refuse_any(listed.root, (listed if format == "parquet" else chosen).each_name())
    for folder in _unlisted_roots(chosen) if format == "parquet" else ():
        for log, names in names_in(chosen, [f"{folder}{log}/" for log in _LOGS]):
            _refuse_any(folder, (log.removeprefix(folder) + name for name in names))


def _refuse_any(root: str, names: Iterable[str]) -> None:
    if found := next(filter(None, map(_IN_LOG.search, names)), None):
        log = found[1].partition("/")[0]
        kind, reading = _LOGS[log]
        raise OptionError(
            f"{root}{found.string[: found.start(1)]} is {kind} table (see {log}/ there). Its "
            "files keep deleted and superseded rows, and Stoker does not read its log. Open the "
            f"pyarrow table that the format's own library gives, as by {reading}, or the list "
            "of its live files if no rows are deleted inside them."
        )


def _unlisted_roots(files: Files) -> Iterator[str]:
    """Folders that may be the root of these files' table, and whose contents are not known."""
    roots = {_INSIDE_TABLE.sub("", files.root, 1), files.root}
    # Below the root, a table is also above folders with other names, such as 2024/01/.
    folders = {name.rpartition("/")[0] for name in files.each_name()} - {""}
    while folders and not files.is_folder:
        roots |= {f"{files.root}{folder}/" for folder in folders if "=" not in folder}
        folders = {folder.rpartition("/")[0] for folder in folders} - {""}
    ordered = sorted(roots - {files.root if files.is_folder else ""}, key=lambda r: (len(r), r))
    yield from (root for root in ordered if not is_url(root))
    yield from islice(filter(is_url, ordered), _MOST_REMOTE_FOLDERS)
