"""Writes the Python that loads a dataset for training."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import stoker
from stoker.cli.guess import MASK_NAME, is_mask, put
from stoker.cli.source import Opened, SourceArgs, merged
from stoker.features.base import Feature, walk_features
from stoker.features.follow.base import Follower, has_followers

# Text in quotes, which stays as it is, or else the name of a class that is called.
_TEXT_OR_CLASS = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])([A-Z]\w+\()""")
_TABLE = re.compile(r"(?i)(?!metadata\.).+\.(csv|tsv|jsonl|parquet)")
_ANNOTATION = re.compile(r"(?i)b?box(es)?|keypoints|landmarks")


def example_code(source: SourceArgs, opened: Opened) -> str:
    if source.script:
        return ""
    paths = source.paths[0] if len(source.paths) == 1 else list(source.paths)
    arguments = [repr(paths)] + [
        # Storage options can hold secrets, and this text gets pasted into reports.
        f"{name}={'...' if name == 'storage_options' else repr(value)}"
        for name, value in opened.options.items()
    ]
    features, overrides = opened.data._node.features, opened.overrides
    notes = [*opened.notes, *_tables_beside(opened.data)]
    if unmoved := [*_unmoved(features)]:
        notes.append(f"To crop the picture with {unmoved[0]!r}, pass --boxes or --keypoints.")
    elif not source.overrides(features):
        overrides = merged(overrides, _suggested(source, opened.data))
    lines = ["import stoker", "", *(f"# {note}" for note in notes)]
    lines.append(f"data = stoker.open({', '.join(arguments)})")
    if overrides:
        lines.append(f"data = data.decode({_override_code(overrides)})")
    if source.columns:
        lines.append(f"data = data.select_columns({source.columns.split(',')!r})")
    is_token_file = opened.data.config()["source"].get("format") in ("megatron", "tokens", "npy")
    if is_token_file and "input_ids" in features:
        lines.append('data = data.pack("input_ids", 2048 + 1, overlap=1)')
    lines.append('loader = stoker.Loader(data.with_format("torch"), batch_size=32, shuffle=True)')
    return "\n".join(lines)


def _tables_beside(data: stoker.Dataset) -> Iterator[str]:
    """Yields a note if a folder of media has a table that is not read, as on Kaggle."""
    origin = data.config()["source"]
    if origin.get("format") in ("images", "audio", "videos") and os.path.isdir(origin["paths"][0]):
        names = [name for name in os.listdir(origin["paths"][0]) if _TABLE.fullmatch(name)]
        if names:
            name = min(names, key=lambda name: ("train" not in name.lower(), name))
            yield f"If {name!r} lists these files with their labels, inspect that table instead."


def _unmoved(features: Mapping[str, Feature]) -> Iterator[str]:
    """Yields the fields beside a picture that seem to be annotations, and do not follow it."""
    parts = [*walk_features(features)]
    if any(isinstance(part, stoker.Image) for part in parts):
        entries = [features, *(part.fields for part in parts if isinstance(part, stoker.Struct))]
        for fields in entries:
            yield from (n for n in fields if _ANNOTATION.fullmatch(n) and not has_followers(fields))


def _suggested(source: SourceArgs, data: stoker.Dataset) -> dict[str, Any]:
    """Returns overrides that give each medium one shape, and that keep annotations in place."""
    features = data._node.features
    pictures = [name for name, feature in features.items() if isinstance(feature, stoker.Image)]
    masks = [name for name in pictures if MASK_NAME.search(name)]
    overrides: dict[str, Any] = {}
    if masks and len(pictures) == len(masks) + 1:
        (picture,) = (name for name in pictures if name not in masks)
        overrides = {name: stoker.Mask(picture) for name in masks if is_mask(data, name, picture)}
    features = {**features, **overrides}
    if followers := [part for part in walk_features(features) if isinstance(part, Follower)]:
        may_flip = not any(getattr(follower, "lacks_pairs", False) for follower in followers)
        source = replace(source, size=640, fit="pad", flip=0.5 if may_flip else None)
    elif len(pictures) > 1:  # Each would get a random crop of its own.
        source = replace(source, size=224, crop="center")
    else:
        source = replace(source, size=224, crop="random", flip=0.5)
    overrides = source.overrides(features) | overrides
    for name, video in overrides.items():
        if isinstance(video, stoker.Video) and not video.frames:
            overrides[name] = replace(video, frames=16)
    for path, audio in _plain_audio(stoker.Struct(features), ()):
        put(overrides, path, replace(audio, sample_rate=16000, mono=True, pad=True))
    return overrides


def _plain_audio(feature: Feature, path: tuple[str, ...]) -> Iterator[tuple[Any, stoker.Audio]]:
    if isinstance(feature, stoker.Struct):
        for name, part in feature.fields.items():
            yield from _plain_audio(part, (*path, name))
    elif type(feature) is stoker.Audio and not (feature.sample_rate or feature.return_info):
        yield from [] if feature.clips else [(path, feature)]


def _override_code(override: Any) -> str:
    if isinstance(override, dict):
        entries = (f"{name!r}: {_override_code(item)}" for name, item in override.items())
        return "{" + ", ".join(entries) + "}"
    return _TEXT_OR_CLASS.sub(lambda match: "stoker." * bool(match[1]) + match[0], repr(override))
