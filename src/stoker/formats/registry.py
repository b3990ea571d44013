"""The table of formats, and how the right one is found for some files."""

from __future__ import annotations

import inspect
import logging
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.errors import OptionError, check_choice, unknown
from stoker.features import extensions
from stoker.formats.base import Locate, Mixture, Source
from stoker.formats.cards import check_card
from stoker.formats.lakes import check_lake
from stoker.formats.splits import select_split
from stoker.storage.compression import plain_name
from stoker.storage.files import Files, is_hidden

log = logging.getLogger("stoker")

_COMMON = "format", "split", "storage_options", "index_dir", "exclude"  # Options of `open` itself.

# "x.tfrecord-00000-of-00004" has the suffix "tfrecord".
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
_NOT_DATA = re.compile(
    r"(^|/)(\.[^/]*|(readme|licen[cs]e)(\.txt|\.md)?|thumbs\.db|desktop\.ini|_success)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Format:
    # `opener(files, **options)` returns a `Source`, and its keyword parameters are the format's
    # options; it handles `split` itself if it has that parameter, and gets `locate` if it has
    # that one. As "module:function" it is imported on first use.
    opener: str | Callable[..., Any]
    suffixes: Sequence[str] = ()
    # A folder that holds all the files of one entry is of this format; the opener gets all of it.
    markers: Sequence[Sequence[str]] = ()
    # Suffixes that name the format only for a file that is opened by itself.
    lone_suffixes: Sequence[str] = ()
    nested: bool = False  # Whether the markers may lie in a sub-folder.

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.opener) if isinstance(self.opener, str) else self.opener

    def marks(self, files: Files) -> bool:
        if not files.is_folder:
            return len(files) == 1 and suffix_of(files.name(0)) in self.lone_suffixes
        return any(
            all(files.find(folder + name) is not None for name in names)
            for names in self.markers
            for folder in self._folders(files, names[0])
        )

    def _folders(self, files: Files, marker: str) -> Iterator[str]:
        yield ""
        if self.nested and marker.encode() in files.names.data.tobytes():
            names = files.each_name()
            yield from (name.removesuffix(marker) for name in names if name.endswith(f"/{marker}"))


FORMATS: dict[str, Format] = {
    "webdataset": Format("stoker.formats.tar:open_tar", ["tar"]),
    "energon": Format(
        "stoker.formats.energon.opener:open_energon",
        markers=[[".nv-meta/.info.json"], [".nv-meta/.info.yaml"]],
        lone_suffixes=["yaml", "yml"],
    ),
    "huggingface": Format(
        "stoker.formats.arrow.saved:open_saved",
        markers=[["dataset_dict.json"], ["state.json", "dataset_info.json"]],
    ),
    "parquet": Format("stoker.formats.arrow.parquet:open_parquet", ["parquet", "parq", "pq"]),
    "arrow": Format("stoker.formats.arrow.ipc:open_arrow", ["arrow", "arrows", "feather", "ipc"]),
    "csv": Format("stoker.formats.text.csv:open_csv", ["csv", "tsv", "tab"]),
    "jsonl": Format("stoker.formats.text.jsonl:open_jsonl", ["jsonl", "ndjson"]),
    # A format of its own, so that the JSON files that describe a folder are not taken for rows.
    "json": Format("stoker.formats.text.jsonl:open_jsonl", ["json"]),
    "text": Format("stoker.formats.text.lines:open_lines", ["txt", "text"]),
    "tfds": Format(
        "stoker.formats.tfds.source:open_tfds",
        markers=[["features.json", "dataset_info.json"]],
        nested=True,
    ),
    "array_record": Format(
        "stoker.formats.array_record:open_array_record", ["array_record", "arrayrecord"]
    ),
    "tfrecord": Format("stoker.formats.tfrecord:open_tfrecord", ["tfrecord", "tfrecords", "tfrec"]),
    "recordio": Format(
        "stoker.formats.recordio.source:open_recordio",
        ["rec", "recordio", "idx", "pbr", "pr", "pb"],
    ),
    "images": Format("stoker.formats.folder:open_images", extensions.IMAGE),
    "audio": Format("stoker.formats.folder:open_audio", extensions.AUDIO),
    "videos": Format("stoker.formats.folder:open_videos", extensions.VIDEO),
}


def register_format(name: str, opener: Callable[..., Any], *, suffixes: Sequence[str] = ()) -> None:
    """Teaches `stoker.open` a format. `opener(files, **options)` returns a `Source`."""
    FORMATS[name] = Format(opener, [suffix.lower().lstrip(".") for suffix in suffixes])


def suffix_of(name: str) -> str:
    base = _SHARD_NUMBER.sub("", plain_name(name.rpartition("/")[2]))
    return base.rpartition(".")[2] if "." in base else ""


def _is_clutter(name: str, files: Files) -> bool:
    """In a list or a pattern, a hidden folder such as ~/.cache is one that the user asked for."""
    if files.is_folder and is_hidden(name):
        return True
    return len(files) > 1 and bool(_NOT_DATA.search(name))


def choose(files: Files, name: str | None) -> tuple[str, Files]:
    """The format, by name, by marker files or by the suffix with most bytes; and its files."""
    if name is not None:
        check_choice("format", name, FORMATS)
    for candidate, format in FORMATS.items():
        if name in (None, candidate) and format.marks(files):
            return candidate, files
    if name is not None and not files.is_folder:
        check_lake(files, files, name)
        return name, files
    by_suffix = {suffix: key for key, format in FORMATS.items() for suffix in format.suffixes}
    if name is not None:
        by_suffix |= dict.fromkeys(FORMATS[name].suffixes, name)
    kinds = [
        None if _is_clutter(file, files) else by_suffix.get(suffix_of(file), "")
        for file in files.each_name()
    ]
    weights: Counter[str] = Counter()
    for kind, size in zip(kinds, files.sizes.tolist(), strict=True):
        if kind:
            weights[kind] += size
    if not any(kind is not None for kind in kinds):
        raise OptionError(
            f"{files.root} holds only files that are not data, such as {files.name(0)}. Name a "
            "file to open it all the same."
        )
    if name is None and not weights:
        raise OptionError(
            f"The format of {files.label(0)} is not known from its name. Pass format= with one "
            f"of: {', '.join(FORMATS)}."
        )
    name = name or weights.most_common(1)[0][0]
    # A named format whose suffix no file has takes the files of no known suffix.
    wanted = name if name in weights else ""
    if wanted not in kinds:
        raise OptionError(f"There are no files of the format {name!r} in {files.root}.")
    chosen = files.take(number for number, kind in enumerate(kinds) if kind == wanted)
    check_lake(files, chosen, name)
    if others := [number for number, kind in enumerate(kinds) if kind not in (wanted, None)]:
        log.warning(
            "Reading %s as %r and leaving out %d other file(s), such as %s.",
            *(files.root, name, len(others), files.name(others[0])),
        )
    return name, chosen


class Opened(NamedTuple):
    content: Source | Mixture
    format: str
    options: dict[str, Any]  # With the defaults of those that were not given.


def open_files(
    files: Files, name: str | None, split: str | None, options: dict[str, Any], locate: Locate
) -> Opened:
    check_card(files, split)
    name, files = choose(files, name)
    opener = FORMATS[name].load()
    check_options(opener, options, name)
    parameters = inspect.signature(opener).parameters
    services: dict[str, Any] = {"split": split, "locate": locate}
    defaults = {
        option: parameter.default
        for option, parameter in parameters.items()
        if option not in services and parameter.default is not parameter.empty
    }
    given = {option: value for option, value in services.items() if option in parameters}
    content = opener(files if "split" in given else select_split(files, split), **given, **options)
    return Opened(content, name, defaults | options)


def check_options(opener: Callable[..., Any], options: dict[str, Any], format: str) -> None:
    valid = [name for name in inspect.signature(opener).parameters if name != "locate"][1:]
    for option in options:
        if option not in valid:
            raise OptionError(
                unknown(f"{format} option", option, dict.fromkeys([*valid, *_COMMON]))
            )
