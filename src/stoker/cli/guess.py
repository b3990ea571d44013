"""Works out which media files a table's rows name, and the options that read them."""

from __future__ import annotations

import os
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

import stoker
from stoker.cli.nearby import Nearby, can_be_placeholder, kind_of
from stoker.columns import Blobs
from stoker.dataset.node import tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import Request
from stoker.dataset.scan import probe, scan_keys
from stoker.errors import DataError
from stoker.features.base import Feature, walk_features
from stoker.formats.layout.splits import SPLIT_WORD
from stoker.storage.locate import is_url
from stoker.storage.references import PathResolver

Path: TypeAlias = tuple[str, ...]

MASK_NAME = re.compile(r"(?i)mask|segm|(?<![a-z])(seg|gt|labels?|annotations?)(?![a-z])")
_TABLES = "csv", "json", "jsonl", "parquet", "arrow", "huggingface", "text", "list"
_FEATURES: dict[str, Any] = {"image": stoker.Image, "audio": stoker.Audio, "video": stoker.Video}
_ROWS = 16  # This many are read from each end of the table.
_MAX_KEYS = 4
_ID_NAME = re.compile(r"(?i)id(?![a-z])|name|file|key|image|img|audio|video|clip|utt|^text$|^path$")
_PATH_AND_LABEL = re.compile(r"(.+\.\w{2,4})\s+\S+\s*")
_TIME = r"(?i)(?:time_?)?(?:{})(?:_?(?:time|s|secs?|seconds))?"
_TIMES = {"start": "offset|start|begin", "duration": "duration", "end": "end|stop"}


@dataclass
class Guess:
    options: dict[str, Any] = field(default_factory=dict)  # For `stoker.open`.
    overrides: dict[str, Any] = field(default_factory=dict)  # For `Dataset.decode`.
    # The folders outside the table's own that hold its files. Only the user can allow them.
    outside: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def open_with_guess(paths: Sequence[str], options: dict[str, Any]) -> tuple[stoker.Dataset, Guess]:
    """Opens data with the files that its rows name. Also returns what was added to `options`."""
    try:
        found = _guess(data := stoker.open(paths, **options), options)
    except DataError as error:
        # A first line that names a file is not a header.
        if "header=None" not in str(error) or "header" in options:
            raise
        found = _guess(data := stoker.open(paths, **options, header=None), options)
        if not (found.options or found.overrides):
            raise
        found.options |= {} if "format" in found.options else {"header": None}
    if "format" in (as_list := found.options):
        found = _guess(data := stoker.open(paths, **options | as_list), options | as_list)
        found.options = as_list | found.options
    if found.options:
        data = stoker.open(paths, **options | found.options)
    for name, feature in found.overrides.items():
        if isinstance(feature, stoker.Mask) and not is_mask(data, name, feature.follow):
            found.overrides[name] = stoker.Image()
    return data.decode(found.overrides) if found.overrides else data, found


def is_mask(data: stoker.Dataset, name: str, picture: str) -> bool:
    """Whether a field decodes as the ids of a picture's pixels, which a colour photo does not."""
    masks = data.decode({picture: stoker.Image(), name: stoker.Mask(picture)})
    return len(data) > 0 and not probe(masks.select_columns([name])._node).errors


def _guess(data: stoker.Dataset, options: Mapping[str, Any]) -> Guess:
    """Returns what to add to the `options` with which the data was opened."""
    leaves = [node for node in tree(data._node) if isinstance(node, Leaf)]
    is_table = data.config()["source"].get("format") in _TABLES if len(leaves) == 1 else False
    if not (is_table and len(data) and leaves[0].source.files):
        return Guess()
    return _Guesser(leaves[0], options).run()


def put(overrides: dict[str, Any], path: Sequence[str], feature: Any) -> None:
    """Sets the override of a field, or of an entry of its dicts."""
    for name in path[:-1]:
        overrides = overrides.setdefault(name, {})
    overrides[path[-1]] = feature


def _texts(value: Any, feature: Feature, path: Path) -> Iterator[tuple[Path, str]]:
    """Yields the texts in a value, at any depth that the features describe."""
    if isinstance(value, str) and isinstance(feature, stoker.Text):
        yield from [(path, value)] if value.strip() else []
    elif isinstance(value, list) and isinstance(feature, stoker.Sequence):
        for item in value[:_ROWS]:
            yield from _texts(item, feature.feature, path)
    elif isinstance(value, dict) and isinstance(feature, stoker.Struct):
        for name, item in value.items():
            yield from _texts(item, feature.child(name), (*path, name))
    elif isinstance(value, dict) and isinstance(feature, stoker.Sequence):
        yield from _texts(value, feature.feature, path)


def _is_media(feature: Feature) -> bool:
    return any(isinstance(part, (*_FEATURES.values(),)) for part in walk_features(feature))


class _Guesser:
    def __init__(self, leaf: Leaf, options: Mapping[str, Any]) -> None:
        assert leaf.source.files is not None
        self._leaf, self._options, self._result = leaf, options, Guess()
        self._files = leaf.source.files.originals
        self._nearby, self._folder = Nearby(self._files), self._files.path(0).rpartition("/")[0]
        self._split = SPLIT_WORD.findall(self._files.name(0).lower())
        self._plain = [name for name, feature in leaf.features.items() if not _is_media(feature)]
        rows = np.unique(np.clip(np.r_[:_ROWS, len(leaf) - _ROWS : len(leaf)], 0, len(leaf) - 1))
        self._rows = leaf.fetch_decoded(Request(rows, scan_keys(rows), self._plain)).rows()

    def run(self) -> Guess:
        texts: dict[Path, list[str]] = {}
        for row in self._rows:
            for path, text in _texts(row, stoker.Struct(self._leaf.features), ()):
                texts.setdefault(path, []).append(text)
        if len(self._leaf.features) == len(texts) == 1 and "format" not in self._options:
            matches = map(_PATH_AND_LABEL.fullmatch, *texts.values())
            if kind := _usual_kind([match[1] if match else "" for match in matches]):
                return Guess({"format": "list", "names": [kind, "label"]})
        kinds = {path: kind for path in texts if (kind := _usual_kind(texts[path]))}
        found = {path: kind for path, kind in kinds.items() if self._locate(path, texts[path])}
        if not found and len(self._plain) == len(self._leaf.features):
            self._find_template()
        pictures = [path for path, kind in found.items() if kind == "image"]
        followed = [path for path in pictures if not MASK_NAME.search(path[-1])]
        for path, kind in found.items():
            feature = _FEATURES[kind](**self._times(kind))
            if path in pictures and path not in followed and len(followed) == 1:
                is_flat = isinstance(self._leaf.features[followed[0][0]], stoker.Text)
                feature = stoker.Mask(followed[0][0]) if is_flat else feature
            put(self._result.overrides, path, feature)
        return self._result

    def _count(self, paths: Sequence[str], resolver: PathResolver | None = None) -> int:
        """Counts the paths that name a file."""
        texts = Blobs.of(path.encode(errors="replace") for path in paths)
        folders = Blobs.of([os.fsencode(f"{self._folder}/")] * len(paths))
        return len(paths) - len((resolver or self._leaf.resolver).find(texts, folders).problems)

    def _shown(self, folder: str) -> str:
        """Returns a folder under the root of the tables, from the working folder if it is in it."""
        full = os.path.normpath(self._files.root + folder)
        return os.path.relpath(full) if f"{full}/".startswith(f"{os.getcwd()}/") else full

    def _rank(self, count: int, name: str, column: str = "") -> tuple[bool, int, bool]:
        """Prefers a folder of masks only for masks, then more files, then the table's own split."""
        suits = bool(MASK_NAME.search(name)) == bool(MASK_NAME.search(column))
        return suits, count, SPLIT_WORD.findall(name.lower()) == self._split

    def _is_other_split(self, name: str) -> bool:
        words = {word[:3] for word in SPLIT_WORD.findall(name.lower())}
        return bool(words and self._split) and words.isdisjoint(w[:3] for w in self._split)

    def _locate(self, path: Path, values: list[str]) -> bool:
        """Whether the files of a field are found, with options that are then added."""
        if self._count(values):
            return True
        if "media_root" not in self._options:
            resolver, trials = self._leaf.resolver, []
            for old, new in self._nearby.moves(values):
                folder = os.path.join(self._files.root + new, "")
                moved = replace(resolver, moved=((f"{old}/", folder),))
                count = self._count(values, moved if old else resolver.within(folder))
                if count and not self._is_other_split(new):
                    root = {old: self._shown(new)} if old else self._shown(new)
                    trials.append((self._rank(count, new, path[-1]), root))
            if trials:
                # With two such fields, one list of folders could give both the same files.
                if self._result.options.setdefault("media_root", root := _best(trials)) == root:
                    return True
                return self._add_template(path, root)
        name = ".".join(path)
        full_paths = [os.path.normpath(os.path.join(self._folder, value)) for value in values]
        if is_url(values[0]):
            note = f"{name!r} holds URLs. To read them, pass media_root= with their common start."
        elif not self._files.remote and (existing := [*filter(os.path.isfile, full_paths)]):
            # A file that seems to be inside is behind a link, whose target the user must see.
            inside = os.path.join(self._folder, "")
            existing = [os.path.realpath(p) if p.startswith(inside) else p for p in existing]
            self._result.outside.append(os.path.commonpath([*map(os.path.dirname, existing)]))
            note = f"The files of {name!r} lie outside the table's folder, and need media_root=."
        else:
            note = f"The files of {name!r} were not found. Pass media_root= with their folder."
        self._result.notes.append(note)
        return False

    def _add_template(self, path: Path, root: Any) -> bool:
        if not (isinstance(root, str) and len(path) == 1 and can_be_placeholder(path[0])):
            self._result.notes.append(f"The files of {'.'.join(path)!r} need media_root={root!r}.")
            return False
        folder = os.path.relpath(root, self._folder).replace("{", "{{").replace("}", "}}")
        self._result.options.setdefault("files", {})[path[0]] = f"{folder}/{{{path[0]}}}"
        return True

    def _find_template(self) -> None:
        """Looks for files whose names are made from the ids of the rows."""
        rows = [
            {
                name: str(value)
                for name, value in row.items()
                if isinstance(value, str | np.integer) and can_be_placeholder(name)
            }
            for row in self._rows
        ]
        keys = [name for name in (rows[0] if rows else ()) if _ID_NAME.search(name)][:_MAX_KEYS]
        trials, values = [], [{name: _Cell(text) for name, text in row.items()} for row in rows]
        for key in keys if "files" not in self._options else ():
            for template in self._nearby.templates(rows, key):
                paths = {_fill(template, row) for row in values}
                count = self._count([*paths])
                # Numbers match unrelated files by chance, so nearly every row must have its file.
                is_complete = count >= 0.8 * len(paths) and len(paths) >= min(len(rows), 2)
                if is_complete and not self._is_other_split(template):
                    trials.append((self._rank(count, template), template))
        if trials:
            kind = str(kind_of(template := _best(trials)))
            name = kind if kind not in self._leaf.features else f"{kind}_file"
            self._result.options["files"] = {name: template}
            # A file that is named after its times has been cut already.
            times = self._times(kind)
            if times and not any(f"{{{column}" in template for column in times.values()):
                self._result.overrides[name] = _FEATURES[kind](**times)

    def _times(self, kind: str) -> dict[str, str]:
        """Returns the columns that say which part of a recording each row is."""
        numbers = [n for n in self._plain if isinstance(self._leaf.features[n], stoker.Value)]
        found = {
            option: name
            for option, words in _TIMES.items()
            for name in reversed(numbers)
            if re.fullmatch(_TIME.format(words), name)
        }
        if "duration" in found:
            found.pop("end", None)
        return found if kind != "image" and "start" in found else {}


class _Cell(str):
    """Text that also takes the formats of whole numbers."""

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec and self.isdecimal() else str(self)


def _fill(template: str, row: Mapping[str, str]) -> str:
    parts = string.Formatter().parse(template)
    return "".join(
        text + ("" if name is None else format(row.get(name, _Cell()), spec or ""))
        for text, name, spec, _ in parts
    )


def _best(trials: Sequence[tuple[Any, Any]]) -> Any:
    return max(trials, key=lambda trial: trial[0])[1]


def _usual_kind(paths: Sequence[str]) -> str | None:
    """Returns the kind of media that most of the paths have the suffix of."""
    kinds = (kind_of(path.partition("?")[0] if is_url(path) else path) for path in paths)
    ((kind, count),) = Counter(kinds).most_common(1)
    return kind if 2 * count > len(paths) else None
