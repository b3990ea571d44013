"""`stoker inspect`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import click

import stoker
from stoker.cli.source import Named, report, takes_source
from stoker.dataset.node import describe_error
from stoker.dataset.scan import scan
from stoker.errors import SplitError, printable
from stoker.features.base import Feature
from stoker.preview.cells import summary

_MOST_SHOWN = 60


@click.command(short_help="Show the fields, and the Python that loads them.")
@takes_source
def inspect(source: Named, as_json: bool) -> None:
    """Show the format, splits, rows and fields, and the Python that loads them."""
    splits = {}
    try:
        data = source.open()
    except SplitError as error:
        opened = {name: replace(source, split=name).open() for name in error.splits}
        splits = {name: len(data) for name, data in opened.items()}
        source = replace(source, split="train" if "train" in splits else error.splits[0])
        data = opened[source.split or ""]
    facts = {
        "format": data.config()["source"].get("format"),
        "splits": splits,
        "split": source.split,
        "rows": len(data),
        "fields": _fields(data),
        "python": _python(source, data),
    }
    report(as_json, facts, _text(facts))


def _fields(data: stoker.Dataset) -> list[dict[str, str]]:
    """Each leaf, with the type and shape of its first value that is not None."""
    found = {
        name: {"feature": repr(one), "value": "None"} for name, one in data._node.features.items()
    }
    seen = False
    for table in islice(scan(data._node), 2):
        for fault in islice(table.errors.values(), 1):
            click.echo(printable(f"stoker: A bad sample: {describe_error(fault)}"), err=True)
        for row in table.rows():
            found = found if seen else {}
            seen = True
            for name, feature, value in _leaves("", row, stoker.Struct(table.features)):
                if found.get(name, {}).get("value", "None") == "None":
                    found[name] = {"feature": repr(feature), "value": summary(value)}
    return [{"name": name, **facts} for name, facts in found.items()]


def _leaves(path: str, value: Any, feature: Feature) -> Iterator[tuple[str, Feature, Any]]:
    nested = feature.kind != "objects"
    if isinstance(value, dict) and value and nested:
        for name, item in value.items():
            yield from _leaves(f"{path}.{name}" if path else name, item, feature.child(name))
    elif isinstance(value, list) and value and isinstance(value[0], dict) and nested:
        yield from _leaves(f"{path}[]", value[0], feature)
    else:
        yield path, feature, value


def _python(source: Named, data: stoker.Dataset) -> str:
    if source.script:
        return ""
    paths = source.paths[0] if len(source.paths) == 1 else list(source.paths)
    # Storage options can hold secrets, and this text gets pasted into reports.
    shown = {k: "..." if k == "storage_options" else repr(v) for k, v in source.keywords.items()}
    arguments = ", ".join([repr(paths), *(f"{name}={value}" for name, value in shown.items())])
    lines = ["import stoker", "", f"data = stoker.open({arguments})"]
    if source.columns:
        lines.append(f"data = data.select_columns({source.columns.split(',')!r})")
    features = data._node.features
    if chosen := source.overrides(features):
        lines.append(f"data = data.decode({_code(chosen)})")
    elif usual := replace(source, size=224, crop="random", flip=0.5).overrides(features):
        videos = {
            n: replace(f, frames=16)
            for n, f in usual.items()
            if isinstance(f, stoker.Video) and not f.frames
        }
        lines.append(f"data = data.decode({_code(usual | videos)})")
    lines.append('loader = stoker.Loader(data.with_format("torch"), batch_size=32, shuffle=True)')
    return "\n".join(lines)


def _code(override: Any) -> str:
    if isinstance(override, dict):
        return "{" + ", ".join(f"{name!r}: {_code(one)}" for name, one in override.items()) + "}"
    return f"stoker.{override!r}".replace("=Audio(", "=stoker.Audio(")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _text(facts: dict[str, Any]) -> str:
    lines = [f"Format  {facts['format']}"] if facts["format"] else []
    if facts["splits"]:
        lines.append("Splits  " + ", ".join(f"{s} ({n:,})" for s, n in facts["splits"].items()))
    lines += [
        f"Rows    {facts['rows']:,}" + (f" in {facts['split']}" if facts["split"] else ""),
        "",
    ]
    table = [{"name": "Field", "value": "First value", "feature": "Feature"}, *facts["fields"]]
    shown = ({key: _one_line(text) for key, text in row.items()} for row in table[:_MOST_SHOWN])
    table[:_MOST_SHOWN] = shown
    names, values = (max(len(row[key]) for row in table[:_MOST_SHOWN]) for key in ("name", "value"))
    for row in table[:_MOST_SHOWN]:
        lines.append(f"{row['name']:{names}}  {row['value']:{values}}  {row['feature'][:100]}")
    if len(table) > _MOST_SHOWN:
        lines.append(f"and {len(table) - _MOST_SHOWN:,} more, which --json lists")
    return "\n".join([*lines, "", facts["python"]]).rstrip()
