"""Rows made ready to be shown."""

from collections.abc import Iterator
from dataclasses import replace

from stoker.dataset.node import Node, describe_error
from stoker.dataset.request import Request
from stoker.preview.cells import Sample, cells_of


def samples_of(node: Node, request: Request) -> Iterator[Sample]:
    """One row at a time, so that only one whole video or photo is in memory."""
    root = next((reach.source.files for reach in node.planned_reads(request)), None)
    for slot, row in enumerate(request.rows.tolist()):
        one = slice(slot, slot + 1)
        table = node.fetch_decoded(replace(request, rows=request.rows[one], keys=request.keys[one]))
        record = node.describe(row, request.shuffle).removeprefix(root.root if root else "")
        if table.errors:
            yield Sample(record, error=describe_error(table.errors[0]))
        else:
            yield Sample(record, cells_of(table.rows()[0], table.features))
