"""The `stoker inspect` command, which describes a dataset and prints Python that loads it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import click

import stoker
from stoker.cli.code import example_code
from stoker.cli.mixing import measure_mixing, mixing_lines
from stoker.cli.source import Opened, SourceArgs, report, with_source_args
from stoker.dataset.node import describe_error
from stoker.dataset.scan import scan
from stoker.errors import DataError, OptionError, SplitError, printable
from stoker.features.base import Feature
from stoker.preview.cells import summary

_MAX_TABLE_ROWS = 60


@click.command(short_help="Show the fields, and the Python that loads them.")
@with_source_args
def inspect(source: SourceArgs, as_json: bool) -> None:
    """Show the format, splits, rows, shuffle and fields, and the Python that loads them."""
    splits = {}
    try:
        opened = source.load()
    except SplitError as error:
        splits = {name: _count_rows(replace(source, split=name)) for name in error.splits}
        best = max(
            splits, key=lambda n: (splits[n] is not None, n == "train", "train" in n.lower())
        )
        source = replace(source, split=best)
        opened = source.load()
    data = opened.data
    if opened.outside:
        opened = _with_outside_files(source, opened)
    info = {
        "format": data.config()["source"].get("format"),
        "splits": splits,
        "split": source.split,
        "rows": len(data),
        "shuffle": measure_mixing(data._node),
        "fields": _describe_fields(data),
        "python": example_code(source, opened),
    }
    report(as_json, info, _format_report(info))


def _count_rows(source: SourceArgs) -> int | None:
    """Returns None for a split that cannot be opened, as when its files were never downloaded."""
    try:
        return len(stoker.open(source.paths, **source.open_options))
    except (OptionError, DataError) as error:
        click.echo(printable(f"stoker: The split {source.split} cannot be read: {error}"), err=True)
        return None


def _with_outside_files(source: SourceArgs, opened: Opened) -> Opened:
    """Opens the data with the folders that hold its files allowed, to print the code for that."""
    given = opened.options.get("media_root", [])
    roots = [*(given if isinstance(given, list) else [given]), *dict.fromkeys(opened.outside)]
    option = f"media_root={roots[0] if len(roots) == 1 else roots!r}"
    allowed = replace(source, options=(*source.options, option)).load()
    note = "The table names files outside its folder. Keep media_root only if you trust it."
    return allowed._replace(notes=[*allowed.notes, note])


def _describe_fields(data: stoker.Dataset) -> list[dict[str, str]]:
    """Describes each leaf field by the type and shape of its first value that is not None."""
    # These top-level fields are shown only if no row can be decoded.
    fields = {
        name: {"feature": repr(top_feature), "value": "None"}
        for name, top_feature in data._node.features.items()
    }
    any_row_decoded = False
    for table in islice(scan(data._node), 2):
        for error in islice(table.errors.values(), 1):
            click.echo(printable(f"stoker: A bad sample: {describe_error(error)}"), err=True)
        for row in table.rows():
            fields = fields if any_row_decoded else {}
            any_row_decoded = True
            for name, feature, value in _leaves("", row, stoker.Struct(table.features)):
                if fields.get(name, {}).get("value", "None") == "None":
                    fields[name] = {"feature": repr(feature), "value": summary(value)}
    return [{"name": name, **info} for name, info in fields.items()]


def _leaves(path: str, value: Any, feature: Feature) -> Iterator[tuple[str, Feature, Any]]:
    may_descend = feature.kind != "objects"
    if isinstance(value, dict) and value and may_descend:
        for name, item in value.items():
            yield from _leaves(f"{path}.{name}" if path else name, item, feature.child(name))
    elif isinstance(value, list) and value and isinstance(value[0], dict) and may_descend:
        yield from _leaves(f"{path}[]", value[0], feature)
    else:
        yield path, feature, value


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _format_report(info: dict[str, Any]) -> str:
    lines = [f"Format  {info['format']}"] if info["format"] else []
    if info["splits"]:
        counts = {
            name: "unreadable" if n is None else f"{n:,}" for name, n in info["splits"].items()
        }
        lines.append("Splits  " + ", ".join(f"{name} ({count})" for name, count in counts.items()))
    lines += [
        f"Rows    {info['rows']:,}" + (f" in {info['split']}" if info["split"] else ""),
        *mixing_lines(info["shuffle"]),
        "",
    ]
    table = [{"name": "Field", "value": "First value", "feature": "Feature"}, *info["fields"]]
    escaped_rows = (
        {key: _one_line(text) for key, text in row.items()} for row in table[:_MAX_TABLE_ROWS]
    )
    table[:_MAX_TABLE_ROWS] = escaped_rows
    name_width, value_width = (
        max(len(row[key]) for row in table[:_MAX_TABLE_ROWS]) for key in ("name", "value")
    )
    for row in table[:_MAX_TABLE_ROWS]:
        lines.append(
            f"{row['name']:{name_width}}  {row['value']:{value_width}}  {row['feature'][:100]}"
        )
    if len(table) > _MAX_TABLE_ROWS:
        lines.append(f"and {len(table) - _MAX_TABLE_ROWS:,} more, which --json lists")
    return "\n".join([*lines, "", info["python"]]).rstrip()
