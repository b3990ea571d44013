"""Opens the folders that Hugging Face's `save_to_disk` writes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from stoker.errors import DataError, SourceNotFoundError, SplitError, check_choice
from stoker.formats.arrow.ipc import IpcSource
from stoker.storage.files import Files
from stoker.storage.references import PathResolver

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"


def open_saved(files: Files, *, resolver: PathResolver, split: str | None = None) -> IpcSource:
    folders = [""]
    if files.find(_SPLITS) is not None:
        with _json_file(files, _SPLITS) as dataset_dict:
            names = [str(name) for name in dataset_dict["splits"]]
        folders = [f"{name}/" for name in choose_splits(names, split, files.root)]
    numbers = {name: number for number, name in enumerate(files.each_name())}
    data_names = []
    for folder in folders:
        # Only the listed files hold the dataset, because `map` leaves cache files beside them.
        with _json_file(files, folder + _STATE) as state:
            data_names += [folder + entry["filename"] for entry in state["_data_files"]]
        if not folder:
            choose_splits([state.get("_split") or "train"], split, files.root)
    for name in data_names:
        if name not in numbers:
            raise SourceNotFoundError(f"{files.root}{name} is missing, though {_STATE} lists it.")
    if not data_names:
        raise DataError(f"{files.root} holds no rows: {_STATE} lists no data file.")
    with _json_file(files, folders[0] + _INFO) as info:
        declared = dict(info.get("features") or {})
    data_files = files.take(numbers[name] for name in data_names)
    return IpcSource(data_files, resolver, declared or None)


def choose_splits(names: Collection[str], split: str | None, label: str) -> list[str]:
    """Returns the names of the splits to read. `split` may be None only if there is just one."""
    if split is None and len(names) != 1:
        raise SplitError(label, names, ', or "all"')
    if split is None or (split == "all" and split not in names):
        return list(names)
    check_choice("split", split, names)
    return [split]


@contextmanager
def _json_file(files: Files, name: str) -> Iterator[Any]:
    """Parses a JSON file. A lookup that fails in the `with` block is reported as a damaged file."""
    if (number := files.find(name)) is None:
        raise SourceNotFoundError(
            f"{files.root}{name} is missing. Open a whole folder that save_to_disk wrote, or "
            'pass format="arrow" or "parquet" for its data files alone.'
        )
    text = files.read_bytes(number)
    try:
        yield json.loads(text)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{files.label(number)} is damaged ({error!r}). Copy it again.") from None
