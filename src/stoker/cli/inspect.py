"""The `stoker inspect` command, which describes a dataset and prints Python that loads it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import click

import stoker
from stoker.cli.mixing import measure_mixing, mixing_lines
from stoker.cli.source import SourceArgs, report, with_source_args
from stoker.dataset.node import describe_error
from stoker.dataset.scan import scan
from stoker.errors import SplitError, printable
from stoker.features.base import Feature
from stoker.preview.cells import summary

_MAX_TABLE_ROWS = 60


@click.command(short_help="Show the fields, and the Python that loads them.")
@with_source_args
def inspect(source: SourceArgs, as_json: bool) -> None:
    """Show the format, splits, rows, shuffle and fields, and the Python that loads them."""
    splits = {}
    try:
        data = source.open()
    except SplitError as error:
        opened = {name: replace(source, split=name).open() for name in error.splits}
        splits = {name: len(data) for name, data in opened.items()}
        source = replace(source, split="train" if "train" in splits else error.splits[0])
        data = opened[source.split or ""]
    info = {
        "format": data.config()["source"].get("format"),
        "splits": splits,
        "split": source.split,
        "rows": len(data),
        "shuffle": measure_mixing(data._node),
        "fields": _describe_fields(data),
        "python": _example_code(source, data),
    }
    report(as_json, info, _format_report(info))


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


def _example_code(source: SourceArgs, data: stoker.Dataset) -> str:
    if source.script:
        return ""
    paths = source.paths[0] if len(source.paths) == 1 else list(source.paths)
    # Storage options can hold secrets, and this text gets pasted into reports.
    option_code = {
        key: "..." if key == "storage_options" else repr(setting)
        for key, setting in source.open_options.items()
    }
    arguments = ", ".join(
        [repr(paths), *(f"{name}={value}" for name, value in option_code.items())]
    )
    lines = ["import stoker", "", f"data = stoker.open({arguments})"]
    if source.columns:
        lines.append(f"data = data.select_columns({source.columns.split(',')!r})")
    features = data._node.features
    if requested := source.overrides(features):
        lines.append(f"data = data.decode({_override_code(requested)})")
    elif suggested := replace(source, size=224, crop="random", flip=0.5).overrides(features):
        videos = {
            field: replace(video, frames=16)
            for field, video in suggested.items()
            if isinstance(video, stoker.Video) and not video.frames
        }
        lines.append(f"data = data.decode({_override_code(suggested | videos)})")
    is_token_file = data.config()["source"].get("format") in ("megatron", "tokens", "npy")
    if is_token_file and "input_ids" in features:
        lines.append('data = data.pack("input_ids", 2048 + 1, overlap=1)')
    lines.append('loader = stoker.Loader(data.with_format("torch"), batch_size=32, shuffle=True)')
    return "\n".join(lines)


def _override_code(override: Any) -> str:
    if isinstance(override, dict):
        entries = (f"{name!r}: {_override_code(item)}" for name, item in override.items())
        return "{" + ", ".join(entries) + "}"
    return re.sub(r"(^|[=[ ])(?=[A-Z]\w+\()", r"\1stoker.", repr(override))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _format_report(info: dict[str, Any]) -> str:
    lines = [f"Format  {info['format']}"] if info["format"] else []
    if info["splits"]:
        lines.append(
            "Splits  " + ", ".join(f"{split} ({rows:,})" for split, rows in info["splits"].items())
        )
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
