"""Looks up objects that were never listed, such as those that a manifest names.

A cached chunk is named by its object's size and version, which only a request can tell. So the
request that downloads such an object also leaves a note of both in the cache. Other processes and
later epochs read the note, and make no request.
"""

from __future__ import annotations

import os
import pickle
from enum import Enum, auto

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints
from stoker.storage.files import digest
from stoker.storage.ledger import cache_config
from stoker.storage.remote import connection
from stoker.storage.remote.listing import Lister
from stoker.storage.remote.protocol import (
    CHUNK,
    CHUNKS_PER_REQUEST,
    NOTE_CHUNK,
    Unlisted,
    read_notes,
    stamp_of,
)
from stoker.storage.remote.store import RemoteStore, public_url


class Need(Enum):
    """What the caller will read of the files that it looks up."""

    CONTENT = auto()
    HEADER = auto()
    # The same two, for a caller that works ahead of the loader and must not delay it.
    CONTENT_LATER = auto()
    HEADER_LATER = auto()
    NOTHING = auto()


def look_up(store: RemoteStore, urls: Blobs, since: int, need: Need) -> tuple[Ints, Ints]:
    """Returns each object's size and stamp, as they were at some time after `since`.

    The size of a missing object is -1.
    """
    if need is Need.NOTHING:
        lister, names = Lister(pickle.loads(store.options)), [*map(os.fsdecode, urls)]
        found = lister.look_up([*map(public_url, names)], [*map(store.address, names)])
        return _columns([(-1, 0) if target is None else target[1:3] for target in found])
    names_of_notes, config = _note_names(store, urls), cache_config()
    sizes, stamps, times = read_notes(config.folder, names_of_notes)
    if len(unknown := np.flatnonzero(times < since)):
        _, firsts, repeats = np.unique(
            names_of_notes[unknown, 0], return_index=True, return_inverse=True
        )
        # Objects are requested in the order in which they will be read.
        order, objects = np.argsort(firsts), []
        for index in unknown[firsts[order]].tolist():
            url, note = os.fsdecode(urls[index]), names_of_notes[index].tobytes()
            objects.append(Unlisted(public_url(url), store.address(url), note))
        size = CHUNK * (CHUNKS_PER_REQUEST if need in (Need.CONTENT, Need.CONTENT_LATER) else 1)
        is_ahead = need in (Need.CONTENT_LATER, Need.HEADER_LATER)
        versions = connection.call(
            "fetch_unlisted", store.options, config, objects, since, size, is_ahead
        )
        places = np.argsort(order)[repeats]
        sizes[unknown], stamps[unknown] = (column[places] for column in _columns(versions))
    return sizes, stamps


def _columns(versions: list[tuple[int, int]]) -> tuple[Ints, Ints]:
    sizes, stamps = np.array(versions, np.int64).reshape(-1, 2).T.copy()
    return sizes, stamps


def _note_names(store: RemoteStore, urls: Blobs) -> Ints:
    """Returns the three numbers that name each object's note, as they would name a chunk."""
    # The same URL is another object at another endpoint, or with another commit or login.
    endpoints = (f"{name}={os.environ[name]}" for name in os.environ if "ENDPOINT" in name)
    seed = stamp_of(digest(store.options), repr(store.roots), *sorted(endpoints))
    hashes = [_native.hash_paths(urls, salt) for salt in (seed, ~seed)]
    return np.stack([*hashes, np.full(len(urls), NOTE_CHUNK)], axis=1).astype(">i8")
