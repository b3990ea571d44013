"""The arguments that specify a dataset, which all commands share."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import re
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import click

import stoker
from stoker.cli.annotations import ANNOTATION_ARGUMENTS, AnnotationArgs
from stoker.cli.guess import Guess, open_with_guess
from stoker.errors import OptionError, SourceNotFoundError, printable, unknown_message
from stoker.features.base import Feature

_SCRIPT_PATTERN = re.compile(r"(.+\.py):(\w+)")
_NAMED_VALUES = {"true": True, "false": False, "null": None, "none": None, "\\t": "\t"}

_ARGUMENTS = [
    click.argument("paths", metavar="SOURCE...", nargs=-1, required=True),
    click.option("--format", help="The format, if the file names do not show it."),
    click.option("--split", help="The split, such as train."),
    click.option(
        "-O",
        "--option",
        "options",
        metavar="NAME=VALUE",
        multiple=True,
        help="Any option of stoker.open.",
    ),
    click.option("--columns", metavar="A,B", help="Read only these fields."),
    click.option("--size", type=click.IntRange(1), help="The output size of images and videos."),
    click.option("--resize", type=click.IntRange(1), help="The shorter edge before cropping."),
    click.option("--crop", type=click.Choice(["random", "center"]), help="How to crop each image."),
    click.option(
        "--flip", type=click.FloatRange(0, 1), help="The probability of a horizontal flip."
    ),
    click.option("--fit", type=click.Choice(["stretch", "pad"]), help="How an image fills --size."),
    click.option("--frames", type=click.IntRange(1), help="Frames to take from each video."),
    click.option("--views", type=click.IntRange(1, 64), help="Crops to make of each image."),
    click.option("--guess/--no-guess", default=True, help="Find the files that a table names."),
    *ANNOTATION_ARGUMENTS,
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
]


class Opened(NamedTuple):
    """A dataset, with the arguments of `stoker.open` and of `decode` that gave it."""

    data: stoker.Dataset
    options: dict[str, Any]
    overrides: dict[str, Any]
    notes: list[str]
    outside: list[str]  # The folders that the user would have to allow with `media_root`.
    is_guessed: bool


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overrides of one call of `decode` that does what two calls would."""
    both = (n for n in old if isinstance(old[n], dict) and isinstance(new.get(n), dict))
    return {**old, **new, **{name: merged(old[name], new[name]) for name in both}}


@dataclass(frozen=True)
class SourceArgs:
    """The command-line arguments that say which dataset to open, and how to decode it."""

    paths: tuple[str, ...]
    format: str | None
    split: str | None
    options: tuple[str, ...]
    columns: str | None
    size: int | None
    resize: int | None
    crop: str | None
    flip: float | None
    fit: str | None
    frames: int | None
    views: int | None
    guess: bool
    annotated: AnnotationArgs

    @property
    def script(self) -> re.Match[str] | None:
        """The path and the variable's name, if the source has the form `script.py:name`."""
        return _SCRIPT_PATTERN.fullmatch(self.paths[0]) if len(self.paths) == 1 else None

    @property
    def open_options(self) -> dict[str, Any]:
        """The keyword arguments for `stoker.open`."""
        given = {"format": self.format, "split": self.split}
        return {k: v for k, v in given.items() if v is not None} | dict(
            map(_parse_option, self.options)
        )

    def open(self) -> stoker.Dataset:
        """Opens the data, and says on standard error what was assumed about it."""
        opened = self.load()
        for note in opened.notes:
            click.echo(printable(f"stoker: {note}"), err=True)
        if opened.is_guessed:
            note = "Reading the files that the rows name. `stoker inspect` shows how."
            click.echo(f"stoker: {note}", err=True)
        return opened.data

    def load(self) -> Opened:
        if self.script and self.open_options:
            raise OptionError("A script opens its own data. Leave out --format, --split and -O.")
        if self.paths[0].endswith(".py") and self.format is None:
            raise OptionError(f"Name a dataset that the script makes, as in {self.paths[0]}:train.")
        options, found = self.open_options, Guess()
        if script := self.script:
            data = _from_script(*script.groups())
        elif self.guess:
            data, found = open_with_guess(self.paths, options)
        else:
            data = stoker.open(self.paths, **options)
        if self.columns:
            data = data.select_columns(self.columns.split(","))
        overrides = self.overrides(data._node.features)
        if not overrides and (flags := self._geometry_flags()):
            raise OptionError(f"--{next(iter(flags))} applies to no field of this dataset.")
        data = data.decode(overrides) if overrides else data
        is_guessed = bool(found.options or found.overrides)
        overrides = merged(found.overrides, overrides)
        return Opened(
            data, options | found.options, overrides, found.notes, found.outside, is_guessed
        )

    def _geometry_flags(self) -> dict[str, Any]:
        names = "size", "resize", "crop", "flip", "fit", "frames", "views"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def overrides(self, features: Mapping[str, Feature]) -> dict[str, Any]:
        """Returns the overrides that the flags for geometry and annotations ask for."""
        return self.annotated.add_to(self._geometry_overrides, features)

    def _geometry_overrides(self, features: Mapping[str, Feature]) -> dict[str, Any]:
        """Returns the image and video features at any depth, with the geometry flags applied."""
        by_name = {name: self._override(feature) for name, feature in features.items()}
        return {name: override for name, override in by_name.items() if override}

    def _override(self, feature: Feature) -> Any:
        changes = self._geometry_flags()
        views = changes.pop("views", None)
        if isinstance(feature, stoker.Struct):
            return self._geometry_overrides(feature.fields)
        if isinstance(feature, stoker.Image):
            changes.pop("frames", None)
            # A format may use a private subclass, which `inspect` could not print as Python.
            settings = {field.name: getattr(feature, field.name) for field in fields(stoker.Image)}
            image = stoker.Image(**settings | changes)
            return stoker.Views([image] * views) if views else image if changes else None
        if isinstance(feature, stoker.Video):
            return replace(feature, **changes) if changes else None
        inner = (part for part in vars(feature).values() if isinstance(part, Feature))
        return next(map(self._override, inner), None)


def with_source_args(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared arguments to a command, which receives a `SourceArgs` and `as_json`."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        def take(cls: type[Any]) -> Any:
            return cls(*(values.pop(field.name) for field in fields(cls)))

        values["annotated"] = take(AnnotationArgs)
        command(take(SourceArgs), **values)

    return functools.reduce(lambda inner, decorate: decorate(inner), reversed(_ARGUMENTS), wrapper)


def report(as_json: bool, json_data: Any, text: str) -> None:
    click.echo(json.dumps(json_data, indent=2) if as_json else printable(text))


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise OptionError(f"-O takes NAME=VALUE, not {text!r}.")
    if name == "source":
        raise OptionError("The source is an argument of its own, not an option.")
    for parse in (lambda text: _NAMED_VALUES[text.lower()], json.loads, ast.literal_eval):
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            return name, parse(value)
    return name, value


def _from_script(path: str, name: str) -> stoker.Dataset:
    if not os.path.isfile(path):
        raise SourceNotFoundError(f"There is no script {path}.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    with contextlib.redirect_stdout(sys.stderr):
        script_globals = runpy.run_path(path)
    datasets = {
        key: value for key, value in script_globals.items() if isinstance(value, stoker.Dataset)
    }
    if name not in datasets:
        raise OptionError(f"In {path}: {unknown_message('dataset', name, datasets)}")
    return datasets[name]
