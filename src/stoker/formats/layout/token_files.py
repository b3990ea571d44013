"""Detects Megatron pairs, Mosaic shards, flat `.bin` files and `.npy` arrays.

Such files often lie beside other data, as embeddings or weights. They are therefore chosen only if
no other format accounts for the folder.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints
from stoker.errors import DataError, SourceNotFoundError, StorageError
from stoker.formats import registry
from stoker.formats.layout.companions import Companions
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.storage.compression import plain_name
from stoker.storage.files import Files

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MDS_INDEX = "index.json"
_MDS_SHARD = re.compile(r".+\.mds(\.(br|bz2|gz|snappy|zstd))?", re.DOTALL)
_ANY_SUFFIX = re.compile(rb"\.(?:bin|idx|npy|mds|(?<=index\.)json)", re.IGNORECASE)
_PAIR_SUFFIX = re.compile(r"\.(bin|idx)(\.\w+)?$", re.IGNORECASE)
# Megatron caches its sample order in files with these names.
_MEGATRON_CACHE = re.compile(r"[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy$")
_HEAD_BYTES, _MAX_SAMPLES = 256, 8


class TokenFiles(NamedTuple):
    """The files of one of these formats."""

    format: str
    numbers: Ints  # The files that the opener receives.
    used: Ints  # Those files, and the ones that the opener finds from them.
    is_certain: bool = False  # Whether a signature, and not only the names, gave the format.


def find_token_files(files: Files, named: str | None) -> TokenFiles | None:
    """Returns the files of the `named` format, or else of the one with the most bytes."""
    if not _ANY_SUFFIX.search(files.names.data.tobytes()):
        return None
    by_kind: dict[str, list[int]] = defaultdict(list)
    for number, name in enumerate(files.each_name()):
        if _MDS_SHARD.fullmatch(name):
            by_kind["mds"].append(number)
        elif name.rpartition("/")[2] == MDS_INDEX:
            by_kind[MDS_INDEX].append(number)
        elif len(files) == 1 or not _MEGATRON_CACHE.search(name):
            by_kind[registry.suffix_of(name)].append(number)
    shards, manifests, bins, indexes, arrays = (
        np.array(by_kind[kind], np.int64) for kind in ("mds", MDS_INDEX, "bin", "idx", "npy")
    )
    found = []
    if named in (None, "mds"):
        if not named:
            heads = read_heads(files, manifests, _HEAD_BYTES) if len(manifests) else ()
            manifests = manifests[np.array([b'"column_encodings"' in h for h in heads], bool)]
        used = np.union1d(manifests, shards)
        found.append(TokenFiles("mds", manifests if len(manifests) else shards, used, True))
    if named == "megatron" or (not named and _are_megatron(files, bins, indexes)):
        pairs = np.union1d(bins, indexes)
        found.append(TokenFiles("megatron", pairs, pairs, _has_megatron_index(files.take(indexes))))
    elif named in (None, "tokens"):
        streams = arrays if named and not len(bins) else bins
        found.append(TokenFiles("tokens", streams, streams))
    if named in (None, "npy"):
        found.append(TokenFiles("npy", arrays, arrays))
    present = (group for group in found if len(group.numbers))
    return max(present, key=lambda group: files.sizes[group.used].sum(), default=None)


def _are_megatron(files: Files, bins: Ints, indexes: Ints) -> bool:
    """Whether the `.bin` files have `.idx` files, or an `.idx` file has Megatron's signature."""
    if len(indexes):
        stems = {_stem(name) for name in files.take(bins).each_name()}
        is_paired = any(_stem(name) in stems for name in files.take(indexes).each_name())
        return is_paired or _has_megatron_index(files.take(indexes))
    paths = map(files.path, sample_evenly(bins, _MAX_SAMPLES).tolist())
    return len(bins) > 0 and any(
        Companions(files).find([_paths_beside(path, "idx") for path in paths])
    )


def _has_megatron_index(indexes: Files) -> bool:
    sample = sample_evenly(np.arange(len(indexes)), _MAX_SAMPLES)
    return len(sample) > 0 and MEGATRON_MAGIC in list(
        read_heads(indexes, sample, len(MEGATRON_MAGIC))
    )


def _stem(path: str) -> str:
    return _PAIR_SUFFIX.sub("", path)


def _paths_beside(path: str, suffix: str) -> list[str]:
    """Returns the possible paths of a pair's other file: plain, or compressed like this one."""
    plain = f"{_stem(path)}.{suffix}"
    return [plain] if plain_name(path) == path.lower() else [plain, plain + path[path.rfind(".") :]]


def locate_with_prefixes(paths: Sequence[str], locate: Callable[..., Files]) -> Files:
    """Lists `paths`. If they match nothing, they may name Megatron pairs without a suffix."""
    try:
        return locate(*paths)
    except SourceNotFoundError:
        with suppress(StorageError):
            files = locate(*(f"{_stem(path)}.idx" for path in paths))
            if any(_stem(path) == path for path in paths) and _has_megatron_index(files):
                return files
        raise


def megatron_pairs(files: Files, listed: Files) -> tuple[Files, Files]:
    """Returns the `.bin` files and the `.idx` files of the pairs that `files` name."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for path in map(files.path, range(len(files))):
        pairs[_stem(path)]["idx" if registry.suffix_of(path) == "idx" else "bin"] = path
    companions, halves = Companions(listed), []
    for suffix, other in ("bin", "idx"), ("idx", "bin"):
        choices = [
            [pair[suffix]] if suffix in pair else _paths_beside(pair[other], suffix)
            for pair in pairs.values()
        ]
        entries = companions.find(choices)
        for pair, paths, entry in zip(pairs.values(), choices, entries, strict=True):
            if entry is None:
                raise DataError(
                    f"{pair[other]} is one half of a Megatron pair, but {paths[0]} is missing. "
                    "Copy it too, or open a pattern for the pairs that are complete."
                )
        halves.append(companions.files([*filter(None, entries)]))
    return halves[0], halves[1]
