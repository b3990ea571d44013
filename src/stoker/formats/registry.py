"""The table of formats."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.features import extensions
from stoker.storage.compression import plain_name
from stoker.storage.files import Files

# "x.tfrecord-00000-of-00004" has the suffix "tfrecord".
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
# Pictures that Pillow reads with a plug-in, or that are too rare to decode unasked in a tar.
_OTHER_PICTURES = ("heic", "heif", "jxl", "pcx", "dib", "jpx", "jpf")


@dataclass(frozen=True)
class Format:
    # `opener(files, **options)` returns a `Source`, and its keyword parameters are the format's
    # options; it handles `split` itself if it has that parameter, and gets `locate`, `layout`
    # and `explicit` if it has those. As "module:function" it is imported on first use.
    opener: str | Callable[..., Any]
    suffixes: Sequence[str] = ()
    # A folder that holds all the files of one entry is of this format; the opener gets all of it.
    markers: Sequence[Sequence[str]] = ()
    # Suffixes that name the format only for a file that is opened by itself.
    lone_suffixes: Sequence[str] = ()
    nested: bool = False  # Whether the markers may lie in a sub-folder.
    media: bool = False  # Whether each file is a sample.

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.opener) if isinstance(self.opener, str) else self.opener

    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.load()).parameters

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
    "jsonl": Format(
        "stoker.formats.text.jsonl:open_jsonl", ["jsonl", "ndjson", "jsonlines", "ldjson"]
    ),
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
    "tfrecord": Format(
        "stoker.formats.tfrecord:open_tfrecord", ["tfrecord", "tfrecords", "tfrec", "record"]
    ),
    "recordio": Format(
        "stoker.formats.recordio.source:open_recordio",
        ["rec", "recordio", "idx", "pbr", "pr", "pb"],
    ),
    "images": Format(
        "stoker.formats.folder:open_images", extensions.IMAGE + _OTHER_PICTURES, media=True
    ),
    "audio": Format("stoker.formats.folder:open_audio", extensions.AUDIO, media=True),
    "videos": Format("stoker.formats.folder:open_videos", extensions.VIDEO, media=True),
}


def register_format(name: str, opener: Callable[..., Any], *, suffixes: Sequence[str] = ()) -> None:
    """Teaches `stoker.open` a format. `opener(files, **options)` returns a `Source`."""
    FORMATS[name] = Format(opener, [suffix.lower().lstrip(".") for suffix in suffixes])


def suffix_of(name: str) -> str:
    base = _SHARD_NUMBER.sub("", plain_name(name.rpartition("/")[2]))
    return base.rpartition(".")[2] if "." in base else ""
