"""Reads the `index.json` files that list the shards of a Mosaic dataset and their columns."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Ints
from stoker.errors import DataError
from stoker.formats.layout.companions import Companions, Entry
from stoker.formats.layout.token_files import MDS_INDEX
from stoker.storage.compression import expand_declared
from stoker.storage.files import Files

_CODECS = {"br": "brotli", "bz2": "bzip2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
# A shard's offsets are 32-bit numbers.
_MAX_SHARD_BYTES = 1 << 32
_LEAVES_FOLDER = re.compile(r"^/|(^|/)\.\.(/|$)")


class Shards(NamedTuple):
    """The shards of a dataset, ready to be read."""

    files: Files
    counts: Ints  # The number of samples in each.
    encodings: dict[str, str]  # The encoding of each column, in the stored order.


class _Shard(NamedTuple):
    """One entry of an `index.json` file."""

    manifest: str  # The path of that file.
    sizes: dict[str, int]  # The size under each path: the plain shard, then any compressed one.
    codec: str | None
    samples: int
    encodings: dict[str, str]


def find_shards(files: Files, listed: Files) -> Shards:
    """Returns the shards that `files` name. They are either `index.json` files or shards."""
    companions = Companions(listed)
    shards = _listed_shards(files) if files.name(0).endswith(MDS_INDEX) else None
    shards = _named_shards(files, companions) if shards is None else shards
    if not shards:
        raise DataError(f"{files.label(0)} lists no shards.")
    entries: list[Entry] = []
    codecs = []
    for shard, entry in zip(shards, companions.find([[*s.sizes] for s in shards]), strict=True):
        if entry is None:
            raise DataError(
                f"{shard.manifest} lists {[*shard.sizes][-1]}, which is missing. Copy it too, or "
                "open a pattern for the shards that are there."
            )
        path, size, _ = entry
        if size != shard.sizes[path]:
            raise DataError(
                f"{path} has {size:,} bytes, but {shard.manifest} says {shard.sizes[path]:,}. It "
                "is cut short, or the two come from different runs. Copy both again."
            )
        if [*shard.encodings.items()] != [*shards[0].encodings.items()]:
            raise DataError(
                f"{entries[0][0]} has the columns {shards[0].encodings}, but {path} has "
                f"{shard.encodings}. Open them separately, and combine them with stoker.blend."
            )
        entries.append(entry)
        codecs.append(None if path == next(iter(shard.sizes)) else shard.codec)
    sizes = np.array([next(iter(shard.sizes.values())) for shard in shards], np.int64)
    plain = expand_declared(companions.files(entries), codecs, sizes)
    counts = np.array([shard.samples for shard in shards], np.int64)
    return Shards(plain, counts, shards[0].encodings)


def _listed_shards(manifests: Files) -> list[_Shard]:
    """Returns each shard once. A merged index repeats the shards of its sub-folders' indexes."""
    shards: dict[str, _Shard] = {}
    numbers = np.arange(len(manifests))
    if manifests.searched:  # A merged index gives the order, so it is read first.
        numbers = np.argsort([name.count("/") for name in manifests.each_name()], kind="stable")
    for number, text in zip(numbers.tolist(), manifests.read_whole(numbers), strict=True):
        for shard in _parse(manifests.path(number), text):
            shards.setdefault(next(iter(shard.sizes)), shard)
    return [*shards.values()]


def _named_shards(files: Files, companions: Companions) -> list[_Shard]:
    """Returns the entries of these shards, from the indexes in their folders."""
    paths = [*map(files.path, range(len(files)))]
    manifests = [*dict.fromkeys(posixpath.join(posixpath.dirname(p), MDS_INDEX) for p in paths)]
    entries = [*filter(None, companions.find([[manifest] for manifest in manifests]))]
    known = _listed_shards(companions.files(entries)) if entries else []
    by_path = {path: shard for shard in known for path in shard.sizes}
    for path in paths:
        if path not in by_path:
            raise DataError(
                f"{path} is a Mosaic shard, but no {MDS_INDEX} in its folder lists it. Copy that "
                "file too. If there is none, the writer did not finish."
            )
    return [*{next(iter(by_path[path].sizes)): by_path[path] for path in paths}.values()]


def _parse(manifest: str, text: bytes) -> Iterator[_Shard]:
    try:
        document = json.loads(text)
        if document["version"] != 2:
            raise ValueError(f"its version is {document['version']!r}, and not 2")
        for entry in document["shards"]:
            yield _parse_shard(manifest, entry)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise DataError(f"{manifest} is not a valid index of MDS shards: {reason}.") from None


def _parse_shard(manifest: str, entry: dict[str, Any]) -> _Shard:
    if entry["format"] != "mds":
        raise ValueError(f"it lists {entry['format']!r} shards. Open those with format=")
    sizes = {}
    for stored in entry["raw_data"], *filter(None, [entry["zip_data"]]):
        name, size = stored["basename"], stored["bytes"]
        if _LEAVES_FOLDER.search(name):
            raise ValueError(f"the shard {name!r} lies outside its folder")
        if type(size) is not int or not 0 < size <= _MAX_SHARD_BYTES:
            raise ValueError(f"{name} cannot have {size!r} bytes")
        sizes[posixpath.join(posixpath.dirname(manifest), posixpath.normpath(name))] = size
    count, raw = entry["samples"], entry["raw_data"]
    if type(count) is not int or not 0 <= count <= raw["bytes"] // 4 - 2:
        raise ValueError(f"{raw['basename']} cannot hold {count!r} samples")
    codec = _CODECS[entry["compression"].partition(":")[0]] if entry["zip_data"] else None
    columns = zip(entry["column_names"], entry["column_encodings"], strict=True)
    return _Shard(manifest, sizes, codec, count, {str(name): str(kind) for name, kind in columns})
