"""The `stoker check` command, which decodes every row and lists the bad ones."""

import json
import re
from pathlib import Path

import click

from stoker.cli.source import SourceArgs, report, with_source_args
from stoker.dataset.node import Node, describe_error
from stoker.dataset.ops.exclude import bad_row_list
from stoker.dataset.ops.views import Select
from stoker.dataset.scan import scan
from stoker.errors import OptionError, printable
from stoker.loader.cores import default_threads
from stoker.runtime import check_stopped, stopping_pool, wait_interruptibly
from stoker.storage.cache import progress

_PIECES_PER_THREAD = 8


@click.command()
@with_source_args
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .json file that lists the bad rows, for stoker.open(..., exclude=FILE).",
)
def check(source: SourceArgs, as_json: bool, output: Path | None) -> None:
    """Decode everything, and list each bad record with its cause. Exits with 1 if there is one."""
    if output and (source.script or "exclude" in source.open_options):
        raise OptionError(
            "-o lists the row numbers of the files, so it cannot be used with a script or exclude."
        )
    if output and not output.parent.is_dir():
        raise OptionError(f"There is no folder {output.parent} for the list.")
    if output and output.is_file() and output.stat().st_size and not _is_bad_row_list(output):
        raise OptionError(f"{output} exists and is not a list of bad rows. Name another file.")
    node = source.open()._node
    errors = _find_bad_rows(node)
    bad_rows = bad_row_list(node, errors)
    if output:
        output.write_text(json.dumps(bad_rows, indent=1))
    if not as_json:
        for entry in bad_rows["bad"]:
            click.echo(printable(entry["error"]))
    text = f"{len(errors):,} of {len(node):,} rows are bad."
    if errors:
        text += (
            f" Open with exclude={str(output)!r}."
            if output
            else " -o FILE writes a list to exclude."
        )
    report(as_json, bad_rows, text)
    click.get_current_context().exit(1 if errors else 0)


def _is_bad_row_list(path: Path) -> bool:
    """Recognizes this command's output, so that a mistyped -o cannot overwrite JSON data."""
    with path.open("rb") as file:
        return bool(re.match(rb'\s*{\s*"format": \d+,\s*"rows": \d+,\s*"identity"', file.read(200)))


def _find_bad_rows(node: Node) -> dict[int, str]:
    errors: dict[int, str] = {}
    threads = default_threads()
    piece_size = len(node) // (threads * _PIECES_PER_THREAD) + 1

    def check_piece(start: int) -> None:
        for table in scan(Select(node, range(len(node))[start : start + piece_size])):
            errors.update(
                {start + slot: describe_error(error) for slot, error in table.errors.items()}
            )
            count = len(table.slots) + len(table.errors)
            start += count
            bar.update(count)
            check_stopped()

    with (
        progress("Checking", len(node), " rows") as bar,
        stopping_pool(threads, "stoker-check") as pool,
    ):
        for piece in [pool.submit(check_piece, start) for start in range(0, len(node), piece_size)]:
            wait_interruptibly(piece).result()
    return errors
