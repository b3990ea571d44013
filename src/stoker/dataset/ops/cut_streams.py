"""Keeps `pack` from taking the rows of a flat stream of tokens for documents."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stoker.dataset.node import Node, View
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.pack.node import Pack
from stoker.errors import OptionError
from stoker.formats.partitions import Partitioned
from stoker.formats.tokens.flat import DEFAULT_LENGTH, FlatTokens


def check_rows_are_documents(node: Node, fields: Sequence[str] | None) -> None:
    """Raises if these fields come from a stream that Stoker cut into rows at arbitrary places.

    Packs of those rows would stop attention, and put a separator, in the middle of documents.
    """
    if isinstance(node, Leaf):
        source = node.source.inner if isinstance(node.source, Partitioned) else node.source
        if (
            isinstance(source, FlatTokens)
            and (fields is None or "input_ids" in fields)
            and node.origin.get("options", {}).get("length") is None
            and (np.diff(source.file_starts) > 1).any()
        ):
            raise OptionError(
                f"{source.files.label(0)} is one stream of tokens, but this pack would end a "
                f"document after every {DEFAULT_LENGTH:,} of them. Pack the opened dataset, or a "
                'range of its rows, with method="concat", and then map, filter or blend the packs. '
                "If the file holds samples of one length, pass length= to open."
            )
    elif not isinstance(node, Pack):
        for child in node.children:
            check_rows_are_documents(
                child, node.child_fields(fields) if isinstance(node, View) else fields
            )
