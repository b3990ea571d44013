"""Decodes rows into the samples that previews display."""

from collections.abc import Iterator
from dataclasses import replace

from stoker.dataset.node import Node, describe_error
from stoker.dataset.request import Request
from stoker.preview.cells import Sample, cells_of


def samples_of(node: Node, request: Request) -> Iterator[Sample]:
    """Decodes one row at a time, so that only one full-size video or image is in memory."""
    files = next((read.source.files for read in node.planned_reads(request)), None)
    for slot, row in enumerate(request.rows.tolist()):
        rows, keys = request.rows[slot : slot + 1], request.keys[slot : slot + 1]
        table = node.fetch_decoded(replace(request, rows=rows, keys=keys))
        record = node.describe(row, request.shuffle).removeprefix(files.root if files else "")
        if table.errors:
            yield Sample(record, error=describe_error(table.errors[0]))
        else:
            yield Sample(record, cells_of(table.rows()[0], table.features))
