"""Recognises datasets in other tools' formats that Stoker does not read, by their file names."""

import re

from stoker.errors import OptionError
from stoker.storage.files import Files

_MARKERS = {
    "a LitData dataset": r"chunk-\d+-\d+(\.\w+)?\.bin",
    "a Lance dataset": r"[^/]+\.lance",
    "a Zarr store": r"zarr\.json|\.zarray|\.zgroup",
    "an LMDB database": r"data\.mdb",
    "an FFCV dataset": r"[^/]+\.beton",
    "a Deep Lake dataset": r"tensor_meta\.json",
    "a saved tf.data dataset": r"dataset_spec\.pb",
}
_ANY_MARKER = re.compile(
    "|".join(f"(?P<m{n}>{pattern})" for n, pattern in enumerate(_MARKERS.values()))
)


def check_unsupported(files: Files) -> None:
    """Raises an error that names the format, if any file belongs to such a dataset."""
    for name in files.each_name():
        if match := _ANY_MARKER.fullmatch(name.rpartition("/")[2]):
            kind = [*_MARKERS][int(str(match.lastgroup)[1:])]
            raise OptionError(
                f"{files.root}{name} belongs to {kind}, which Stoker does not read. Open the "
                "files that it was made from, or export it as Parquet or tar shards with its own "
                "library."
            )
