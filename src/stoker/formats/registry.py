"""The formats that `stoker.open` knows, and how each one is detected."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.errors import OptionError
from stoker.features import extensions
from stoker.storage.compression import plain_name
from stoker.storage.files import Files

# A shard number is not part of the suffix: "x.tfrecord-00000-of-00004" has the suffix "tfrecord".
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
# These count as images in a folder, but are not decoded by default in a tar file, because they are
# rare or need a Pillow plug-in.
_RARE_IMAGE_SUFFIXES = ("heic", "heif", "jxl", "pcx", "dib", "jpx", "jpf")
# The options of `stoker.open` for a table that names files.
PATH_OPTIONS = frozenset({"files", "media_root"})


@dataclass(frozen=True)
class Format:
    """How to detect and open one file format."""

    # `opener(files, **options)` returns a `Source`, and its keyword parameters are the format's
    # options. If it has a parameter named `split`, `locate`, `layout` or `explicit`, it receives
    # that value from `open_files`. A "module:function" string is imported on first use.
    opener: str | Callable[..., Any]
    suffixes: Sequence[str] = ()
    # A folder has this format if it contains every file of any one entry. The opener then receives
    # all the files in the folder.
    markers: Sequence[Sequence[str]] = ()
    # Suffixes that identify the format only when a single file is opened.
    single_file_suffixes: Sequence[str] = ()
    nested_markers: bool = False  # Whether the markers may be in a sub-folder.
    media: bool = False  # Whether each file is one sample, as in a folder of images.
    # Whether `layout.token_files` detects the format, which it does only if no other one applies.
    fallback: bool = False
    # A "module:function" that recognises the format by content. It receives everything that was
    # listed and whether the user named the format, and returns the opener's files or None.
    detector: str | None = None
    # Unless the format is named, the detector is called only if a name contains one of these.
    hints: Sequence[bytes] = ()
    # The options that `Dataset.config()` lists only if they were passed.
    config_if_set: Sequence[str] = ()

    def load(self) -> Callable[..., Any]:
        """Returns the opener, and imports it if necessary."""
        return pkgutil.resolve_name(self.opener) if isinstance(self.opener, str) else self.opener

    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Returns the parameters of the opener."""
        return inspect.signature(self.load()).parameters

    def accepts(self, options: Iterable[str]) -> bool:
        """Whether the opener has all these options. Those for paths are valid for every format."""
        own = {*options} - PATH_OPTIONS
        return not own or own <= self.parameters().keys()

    def matches_markers(self, files: Files) -> bool:
        """Whether marker files, or the suffix of a single file, identify this format."""
        if not files.is_folder:
            return len(files) == 1 and suffix_of(files.name(0)) in self.single_file_suffixes
        return any(
            all(files.find(folder + name) is not None for name in names)
            for names in self.markers
            for folder in self._marker_folders(files, names[0])
        )

    def detect(self, listed: Files, is_named: bool, options: Iterable[str]) -> Files | None:
        """Returns the files that the format's detector recognises, if any."""
        if self.detector is None:
            return None
        if not is_named:
            names = listed.names.data.tobytes().lower()
            if not any(hint in names for hint in self.hints) or not self.accepts(options):
                return None
        found: Files | None = pkgutil.resolve_name(self.detector)(listed, is_named)
        return found

    def _marker_folders(self, files: Files, marker: str) -> Iterator[str]:
        """Yields the folders in which to look for markers, relative to the root."""
        yield ""
        if self.nested_markers and marker.encode() in files.names.data.tobytes():
            names = files.each_name()
            yield from (name.removesuffix(marker) for name in names if name.endswith(f"/{marker}"))


def _media_format(opener: str, suffixes: Sequence[str]) -> Format:
    options = "side_files", "parallel", "metadata", "include_paths"
    return Format(f"stoker.formats.folder:{opener}", suffixes, media=True, config_if_set=options)


FORMATS: dict[str, Format] = {
    "webdataset": Format("stoker.formats.tar:open_tar", ["tar"], config_if_set=["classes"]),
    "energon": Format(
        "stoker.formats.energon.opener:open_energon",
        markers=[[".nv-meta/.info.json"], [".nv-meta/.info.yaml"]],
        single_file_suffixes=["yaml", "yml"],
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
    # This is separate from "jsonl", so that a folder's JSON metadata is not mistaken for rows.
    "json": Format("stoker.formats.text.jsonl:open_jsonl", ["json"]),
    "text": Format("stoker.formats.text.lines:open_lines", ["txt", "text"]),
    "tfds": Format(
        "stoker.formats.tfds.source:open_tfds",
        markers=[["features.json", "dataset_info.json"]],
        nested_markers=True,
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
    "megatron": Format(
        "stoker.formats.tokens.megatron:open_megatron", ["bin", "idx"], fallback=True
    ),
    "tokens": Format("stoker.formats.tokens.flat:open_tokens", ["bin"], fallback=True),
    "npy": Format("stoker.formats.tokens.arrays:open_npy", ["npy"], fallback=True),
    "mds": Format("stoker.formats.mds.source:open_mds", ["mds"], fallback=True),
    "coco": Format(
        "stoker.formats.coco.source:open_coco",
        detector="stoker.formats.coco.layout:detect",
        hints=[b".json"],
    ),
    "yolo": Format(
        "stoker.formats.yolo.source:open_yolo",
        detector="stoker.formats.yolo.layout:detect",
        hints=[b".txt", b".yaml", b".yml"],
    ),
    "lhotse": Format(
        "stoker.formats.lhotse:open_lhotse",
        detector="stoker.formats.lhotse:detect",
        hints=[b".json"],
    ),
    "list": Format("stoker.formats.file_list:open_list"),
    "images": _media_format("open_images", extensions.IMAGE + _RARE_IMAGE_SUFFIXES),
    "audio": _media_format("open_audio", extensions.AUDIO),
    "videos": _media_format("open_videos", extensions.VIDEO),
}


def register_format(
    name: str,
    opener: Callable[..., Any],
    *,
    suffixes: Sequence[str] = (),
    markers: Sequence[Sequence[str]] = (),
) -> None:
    """Makes a file format available to `stoker.open`.

    Args:
        name: The value of `format=` that selects the format. An earlier format of the same name
            is replaced.
        opener: A function or class that is called as `opener(files, **options)` and returns a
            `Source`. Its keyword parameters become the format's options in `stoker.open`.
        suffixes: The file suffixes by which the format is detected, such as `["note"]`.
        markers: Lists of file names by which a folder is detected, such as
            `[["survey.json", "points.bin"]]`. A folder has this format if it contains every file
            of any one list. Markers are checked before suffixes, and the opener receives all the
            files in the folder, including the markers.

    Raises:
        ValueError: If an entry of `markers` is not a list of one or more file names.

    Example:
        >>> from pathlib import Path
        >>> from stoker import extend
        >>> class Notes(extend.Source):
        ...     def __init__(self, files):
        ...         self.files, self.features = files, {"body": stoker.Text()}
        ...
        ...     def __len__(self):
        ...         return len(self.files)
        ...
        ...     def read(self, rows, fields, reading):
        ...         return dict.fromkeys(fields, self.files.read_whole(rows))
        >>> extend.register_format("notes", Notes, suffixes=["note"])
        >>> _ = Path("first.note").write_text("hello")
        >>> stoker.open("first.note")[0]
        {'body': 'hello'}
    """
    if any(isinstance(names, str) or not names for names in markers):
        raise OptionError(
            'markers is a list of lists of file names, such as [["info.json", "data.bin"]], '
            f"not {markers!r}."
        )
    suffixes = [suffixes] if isinstance(suffixes, str) else suffixes
    suffixes = [suffix.lower().lstrip(".") for suffix in suffixes]
    FORMATS[name] = Format(opener, suffixes, [list(names) for names in markers])


def suffix_of(name: str) -> str:
    """Returns a file's suffix, ignoring any compression suffix and shard number."""
    base = _SHARD_NUMBER.sub("", plain_name(name.rpartition("/")[2]))
    return base.rpartition(".")[2] if "." in base else ""
