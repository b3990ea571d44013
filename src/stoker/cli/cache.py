"""The `stoker cache` command, which shows and clears the cache."""

import os
from contextlib import suppress
from pathlib import Path

import click
from tqdm import tqdm

from stoker.cli.source import report
from stoker.storage.cache import cache_root
from stoker.storage.pipes import remove_unused

# The subfolders of each part of the cache. Nothing else is removed, because STOKER_CACHE may name a
# folder that also holds the user's own files.
_PARTS = {
    "indexes": ["indexes"],
    "expanded": ["expanded", "decoded", "pipes"],
    "downloads": ["chunks-v[0-9]"],
}


@click.command()
@click.option(
    "--clear",
    type=click.Choice(["all", *_PARTS]),
    is_flag=False,
    flag_value="all",
    help="Remove all, or one part.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(clear: str | None, as_json: bool) -> None:
    """Show what is stored under STOKER_CACHE, or clear it."""
    root = cache_root()
    parts = {
        name: [path for pattern in _PARTS[name] for path in root.glob(pattern)] for name in _PARTS
    }
    for name, folders in parts.items():
        for folder in folders if clear in ("all", name) else ():
            (remove_unused if folder.name == "pipes" else _remove)(folder)
    sizes = {name: sum(map(_bytes_under, folders)) for name, folders in parts.items()}
    lines = (f"  {name:10} {tqdm.format_sizeof(size, 'B'):>8}" for name, size in sizes.items())
    report(as_json, {"folder": str(root), "bytes": sizes}, "\n".join([str(root), *lines]))


def _remove(folder: Path) -> None:
    """Removes a folder, even while a running job adds and removes files in it."""
    for path, _, names in os.walk(folder, topdown=False):
        for name in names:
            Path(path, name).unlink(missing_ok=True)
        with suppress(OSError):
            os.rmdir(path)


def _bytes_under(folder: Path) -> int:
    total = 0
    for path, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A running job may evict it.
                total += os.lstat(os.path.join(path, name)).st_size
    return total
