"""Downloads the segments of remote recordings ahead of the loader.

Their byte ranges are not known in advance, as `Source.extents` requires. Finding them takes the
rows' times and a few reads of each file.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from stoker.columns import Nullable
from stoker.dataset.node import Node
from stoker.dataset.request import Request
from stoker.features import segments
from stoker.features.audio import Audio, opening
from stoker.features.audio.cuts import stored_excerpts
from stoker.features.segments import Excerpt
from stoker.features.video import Video

_PROBED_ROWS = 4


def plan_downloads(node: Node, request: Request, names: Iterable[str]) -> None:
    """Adds the segments in these fields to the request's `downloads`, if it collects any."""
    if request.downloads is None or node.opaque:  # A user's function must not run twice.
        return
    for name in names:
        feature = node.features[name]
        if isinstance(feature, Audio | Video):
            narrowed = replace(request, fields=[name], downloads=None, linked=None)
            request.downloads.append(partial(_download, node, narrowed, name, feature))


def _download(node: Node, request: Request, name: str, feature: Audio | Video) -> int:
    def excerpts(request: Request) -> list[Excerpt]:
        column = node.fetch(request).columns[name]
        column = column.values if isinstance(column, Nullable) else column
        if not isinstance(column, list):
            return []
        return stored_excerpts(segments.excerpts(column, feature.bounds))

    # A few rows show whether the source gives remote files. If not, rows may be costly to fetch.
    probe = replace(request, rows=request.rows[:_PROBED_ROWS], keys=request.keys[:_PROBED_ROWS])
    if not any(row.is_remote for row in excerpts(probe)):
        return 0
    if isinstance(feature, Audio):
        return segments.download(excerpts(request), partial(opening.fetch, options=feature))
    return segments.download(excerpts(request), feature.fetch_segment)
