"""Recognises files that other programs leave among data, such as `_SUCCESS` and `Thumbs.db`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Ints
from stoker.errors import OptionError, SourceNotFoundError
from stoker.storage.files import Files, is_hidden
from stoker.storage.names import distinct, split_at_last

# Not every name with an underscore is a leftover: some cameras call their photos _DSC0001.JPG.
_LEFTOVER_FOLDER = re.compile(r"/(_temporary|_spark_metadata|__MACOSX|__pycache__|@eaDir)(?=/)")
_LEFTOVER_FILE = re.compile(
    r"\..*|~\$.*"  # Hidden files, and the locks of office programs.
    r"|(readme|licen[cs]e)(\.txt|\.md)?|thumbs\.db|desktop\.ini"
    r"|_success|_(started|committed)_.*|_(common_)?metadata|.*_\$folder\$"  # Spark and Hadoop.
    r"|dataset_infos?\.json",
    re.IGNORECASE | re.DOTALL,
)
# What `map`, `filter` and `shuffle` of Hugging Face Datasets store beside a dataset's own files.
_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
# Each name that those two patterns match starts with one of these, or ends in "$".
_BEGINNINGS = (".", "~", "_", "rea", "lic", "thu", "des", "dat", "cac")


def outside_leftover_folders(
    found: Iterable[tuple[str, int, int]], sources: Sequence[str]
) -> Iterator[tuple[str, int, int]]:
    """Drops the contents of leftover folders, unless one of `sources` names the folder."""
    candidates = (source for source in sources if "_" in source or "@" in source)
    named_parts = {part for source in candidates for part in re.split("[/{,}]", source)}
    any_kept, dropped_path = False, None
    for file in found:
        path = file[0]
        is_ordinary = "/_" not in path and "/@" not in path  # This is faster than the pattern.
        if is_ordinary or named_parts.issuperset(_LEFTOVER_FOLDER.findall(path)):
            any_kept = True
            yield file
        else:
            dropped_path = path
    if dropped_path and not any_kept:
        raise SourceNotFoundError(
            f"There are no files but leftovers such as {dropped_path}. The job that writes the "
            "data may not have finished."
        )


def in_leftover_folders(names: Blobs) -> NDArray[np.bool_]:
    """Returns a mask of the relative paths that lie inside a leftover folder."""
    folders, folder_of_name = distinct(split_at_last(names, "/")[0])
    is_leftover = [bool(_LEFTOVER_FOLDER.search(f"/{folder}/")) for folder in folders]
    return np.array(is_leftover, bool)[folder_of_name]


def is_leftover_file(basename: str) -> bool:
    return bool(_LEFTOVER_FILE.fullmatch(basename))


def is_ignored(name: str) -> bool:
    """Whether a relative path is hidden, is a leftover folder, or lies inside one."""
    return is_hidden(name) or bool(_LEFTOVER_FOLDER.search(f"/{name}/"))


def without_leftovers(files: Files) -> Files:
    """Returns the files that can be data. A single file that the user named is always kept."""
    if len(files) == 1 and not files.searched:
        return files
    parents, basenames = split_at_last(files.names, "/")
    is_kept, map_results = np.ones(len(files), bool), []
    # In a list or a pattern, a hidden folder such as ~/.cache is one that the user asked for.
    if files.is_folder:
        folders, folder_of_file = distinct(parents)
        is_kept = ~np.array([*map(is_hidden, folders)], bool)[folder_of_file]
    for number in _possible_leftovers(basenames).tolist():
        basename = os.fsdecode(basenames[number])
        if is_map_result := files.searched and _MAP_RESULT.fullmatch(basename):
            map_results.append(number)
        is_kept[number] &= not (is_map_result or is_leftover_file(basename))
    # If a pattern matches only cached `map` results, the user must have meant those.
    kept = np.flatnonzero(is_kept) if is_kept.any() or files.is_folder else map_results
    if not len(kept):
        raise OptionError(
            f"{files.root} holds only files that are not data, such as {files.name(0)}. Name a "
            "file to open it anyway."
        )
    return files if len(kept) == len(files) else files.take(kept)


def _possible_leftovers(basenames: Blobs) -> Ints:
    """Returns the few names that are worth testing, judged by their first bytes and last byte."""
    data, starts, lengths = basenames.data, basenames.starts, basenames.lengths
    beginnings, beginning_of_name = distinct(Blobs(data, starts, np.minimum(lengths, 3)))
    is_possible = np.array([text.lower().startswith(_BEGINNINGS) for text in beginnings], bool)
    return np.flatnonzero(is_possible[beginning_of_name] | (data[starts + lengths - 1] == ord("$")))
