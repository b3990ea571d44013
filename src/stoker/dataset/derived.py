"""Arrays that take a pass over a dataset to make, and so are cached where that is safe."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.dataset.node import Node, decoders, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.features.base import Apply, Feature
from stoker.features.custom import Custom
from stoker.storage.files import Files, digest
from stoker.storage.index import Build, Index, MemoryIndex, open_index
from stoker.storage.index_store import IndexStore


@dataclass(frozen=True, eq=False)
class Fields:
    """Some fields of a node, as the subject of an index."""

    node: Node
    names: Sequence[str]
    key: str | None  # The caller's name for whatever functions do to them.

    @property
    def cacheable(self) -> bool:
        """Whether a change would show. It does not in a function, or in data in memory."""
        if self.key is not None:
            return True
        users = any(map(_is_users, decoders(self.node, self.names)))
        return not (self.node.maps or users or None in self._files())

    def _files(self) -> list[Files | None]:
        return [node.source.files for node in tree(self.node) if isinstance(node, Leaf)]

    def file_lists(self) -> list[Files]:
        return [files for files in self._files() if files]

    @property
    def index_store(self) -> IndexStore | None:
        return next((files.index_store for files in self._files() if files), None)

    def __len__(self) -> int:
        return sum(len(files) for files in self._files() if files)

    def label(self, number: int) -> str:
        return next((files.label(number) for files in self._files() if files), "memory")

    def path_digest(self) -> str:
        steps = [
            (type(node).__name__, dict(node.features), node.settings()) for node in tree(self.node)
        ]
        places = [files and files.path_digest() for files in self._files()]
        recipe = re.sub(r" at 0x[0-9a-f]+", "", repr(steps))
        opened = [node.origin.get("options") for node in tree(self.node) if isinstance(node, Leaf)]
        parts = [recipe, places, opened, self.node.identity(), self.names, self.key]
        return digest(json.dumps(parts, sort_keys=True).encode())

    def version_digest(self) -> str:
        return digest(*(files.version_digest().encode() for files in self._files() if files))


def _is_users(feature: Feature) -> bool:
    return isinstance(feature, Apply | Custom) or not type(feature).__module__.startswith("stoker.")


def derive(
    kind: str, version: int, fields: Fields, build: Build, **options: Any
) -> Index | MemoryIndex:
    if fields.cacheable:
        return open_index(kind, version, fields, build, options)
    return MemoryIndex(fields, build, options)
