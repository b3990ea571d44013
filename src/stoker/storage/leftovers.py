"""The files that other programs leave among data."""

import re
from collections.abc import Iterable, Iterator, Sequence

from stoker.errors import OptionError, SourceNotFoundError
from stoker.storage.files import Files, is_hidden

# Not every name with an underscore is a leftover: some cameras call their photos _DSC0001.JPG.
_FOLDER = re.compile(r"/(_temporary|_spark_metadata|__MACOSX|__pycache__|@eaDir)(?=/)")
_FILE = re.compile(
    r"\..*|~\$.*"  # Hidden files, and the locks of office programs.
    r"|(readme|licen[cs]e)(\.txt|\.md)?|thumbs\.db|desktop\.ini"
    r"|_success|_(started|committed)_.*|_(common_)?metadata|.*_\$folder\$"  # Spark and Hadoop.
    r"|dataset_infos?\.json",
    re.IGNORECASE | re.DOTALL,
)
# What `map`, `filter` and `shuffle` of Hugging Face Datasets store beside a dataset's own files.
_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def outside_leftover_folders(
    found: Iterable[tuple[str, int, int]], sources: Sequence[str]
) -> Iterator[tuple[str, int, int]]:
    """Drops the contents of leftover folders, except those that one of `sources` spells out."""
    marked = (source for source in sources if "_" in source or "@" in source)
    spelt = {part for source in marked for part in re.split("[/{,}]", source)}
    kept, example = False, None
    for file in found:
        path = file[0]
        if ("/_" not in path and "/@" not in path) or spelt.issuperset(_FOLDER.findall(path)):
            kept = True
            yield file
        else:
            example = path
    if example and not kept:
        raise SourceNotFoundError(
            f"There are no files but leftovers such as {example}. The job that was to write the "
            "data may not have finished."
        )


def is_passed_over(name: str) -> bool:
    """Whether a path inside a folder is hidden, or is or lies in a leftover folder."""
    return is_hidden(name) or bool(_FOLDER.search(f"/{name}/"))


def without_leftovers(files: Files) -> Files:
    """The files that can be data. A file that is named by itself always can."""
    if len(files) == 1 and not files.searched:
        return files
    kept: list[int] = []
    results: list[int] = []
    for number, name in enumerate(files.each_name()):
        base = name.rpartition("/")[2]
        # In a list or a pattern, a hidden folder such as ~/.cache is one that the user asked for.
        if not (_FILE.fullmatch(base) or (files.is_folder and is_hidden(name))):
            is_result = files.searched and base.startswith("cache-") and _MAP_RESULT.fullmatch(base)
            (results if is_result else kept).append(number)
    if not (kept := kept or ([] if files.is_folder else results)):
        raise OptionError(
            f"{files.root} holds only files that are not data, such as {files.name(0)}. Name a "
            "file to open it all the same."
        )
    return files if len(kept) == len(files) else files.take(kept)
