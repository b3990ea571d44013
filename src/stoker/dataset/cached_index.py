"""Indexes that are computed by a pass over a dataset, and are cached on disk when that is safe."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stoker.dataset.linked_reads import linked_version
from stoker.dataset.node import Node, features_used, is_user_defined, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.features.base import Apply, Feature
from stoker.features.custom import Custom
from stoker.storage.files import Files, SharedIndexes, digest
from stoker.storage.index import Build, Index, MemoryIndex, open_index
from stoker.transforms.augment import Policy


@dataclass(frozen=True, eq=False)
class FieldSelection:
    """The fields of a node that an index is computed from. It implements `index.Subject`."""

    node: Node
    names: Sequence[str]
    key: str | None  # The user's name for the version of their own code or in-memory data.

    @property
    def cacheable(self) -> bool:
        """Whether a stale index can be detected.

        Changes to a user's code or to data in memory are undetectable unless the user gives a key.
        """
        if self.key is not None:
            return True
        user_code = any(map(runs_user_code, features_used(self.node, self.names)))
        return not (self.node.opaque or user_code or None in self._files())

    def _files(self) -> list[Files | None]:
        """Returns the files of each source in the tree, with None for a source in memory."""
        return [node.source.files for node in tree(self.node) if isinstance(node, Leaf)]

    def file_lists(self) -> list[Files]:
        return [files for files in self._files() if files]

    @property
    def index_store(self) -> SharedIndexes | None:
        return next((files.index_store for files in self._files() if files), None)

    def __len__(self) -> int:
        return sum(len(files) for files in self._files() if files)

    def label(self, number: int) -> str:
        return next((files.label(number) for files in self._files() if files), "memory")

    def path_digest(self) -> str:
        """Returns a hash of the files' paths and of every setting that affects the values."""
        steps = [
            (type(node).__name__, dict(node.features), node.cache_key()) for node in tree(self.node)
        ]
        paths = [files and files.path_digest() for files in self._files()]
        # Memory addresses differ between runs, so they are removed from the `repr`.
        pipeline = re.sub(r" at 0x[0-9a-f]+", "", repr(steps))
        open_options = [
            node.origin.get("options") for node in tree(self.node) if isinstance(node, Leaf)
        ]
        parts = [pipeline, paths, open_options, self.node.identity(), self.names, self.key]
        return digest(json.dumps(parts, sort_keys=True).encode())

    def version_digest(self) -> str:
        """Returns a hash that changes when any of the files does, or one that a row names."""
        versions = [files.version_digest() for files in self._files() if files]
        return digest(*(text.encode() for text in [*versions, self._linked_version] if text))

    @cached_property
    def _linked_version(self) -> str:
        return linked_version(self.node, list(self.names))


def runs_user_code(feature: Feature) -> bool:
    has_functions = (
        isinstance(policy := getattr(feature, "policy", None), Policy) and policy.has_functions
    )
    return has_functions or isinstance(feature, Apply | Custom) or is_user_defined(feature)


def cached_index(
    kind: str, version: int, fields: FieldSelection, build: Build, **options: Any
) -> Index | MemoryIndex:
    """Opens or builds a cached index, or builds it in memory if it cannot be cached safely."""
    if fields.cacheable:
        return open_index(kind, version, fields, build, options)
    return MemoryIndex(fields, build, options)
