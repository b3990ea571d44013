"""Draws samples as self-contained HTML. All text from the data is escaped."""

import base64
import io
from collections.abc import Sequence
from html import escape

from stoker.preview.cells import Cell, Sample

_STYLE = """<style>
.stoker { font: 13px/1.4 system-ui, sans-serif; overflow-x: auto; }
.stoker pre { white-space: pre-wrap; font-size: 12px; }
.stoker .cards { display: flex; flex-wrap: wrap; gap: 12px; }
.stoker figure { width: 256px; margin: 0; padding: 10px; border: 1px solid #8884; }
.stoker img { display: block; max-width: 256px; margin: 4px 0; }
.stoker p { margin: 2px 0; overflow-wrap: anywhere; white-space: pre-wrap; }
.stoker table { border-collapse: collapse; }
.stoker td, .stoker th { padding: 4px 10px; border-bottom: 1px solid #8884; max-width: 32em;
  text-align: left; vertical-align: top; white-space: pre-wrap; }
.stoker .record { opacity: 0.6; font-size: 11px; }
.stoker .error { color: #dc2626; }
</style>"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def fragment(heading: str, samples: Sequence[Sample]) -> str:
    """Returns a card for each sample if any has a thumbnail, and otherwise a table."""
    has_images = any(cell.thumbnail for sample in samples for cell in sample.cells)
    body = (
        f'<div class="cards">{"".join(map(_card, samples))}</div>'
        if has_images
        else _table(samples)
    )
    text = f'{_STYLE}<div class="stoker"><pre>{escape(heading)}</pre>{body}</div>'
    return text.encode(errors="replace").decode()


def page(title: str, heading: str, samples: Sequence[Sample]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"<title>{escape(title)}</title>{fragment(heading, samples)}</html>\n"
    )


def _card(sample: Sample) -> str:
    cells = sorted(sample.cells, key=lambda cell: cell.thumbnail is None)
    parts = (f"{_image(c)}<p><b>{escape(c.name)}</b> {escape(c.text)}</p>" for c in cells)
    footer_tag = f'<p class="{"error" if sample.error else "record"}">'
    return (
        f"<figure>{''.join(parts)}{footer_tag}{escape(sample.error or sample.record)}</p></figure>"
    )


def _image(cell: Cell) -> str:
    if cell.thumbnail is None:
        return ""
    cell.thumbnail.save(file := io.BytesIO(), "PNG")
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(cell.name)}" src="data:image/png;base64,{content}">'


def _table(samples: Sequence[Sample]) -> str:
    names = list(dict.fromkeys(cell.name for sample in samples for cell in sample.cells))
    lines = ["<tr>" + "".join(f"<th>{escape(name)}</th>" for name in names)]
    for sample in samples:
        texts = {cell.name: cell.text for cell in sample.cells}
        cells = "".join(f"<td>{escape(texts.get(name, ''))}</td>" for name in names)
        if sample.error:
            cells = f'<td class="error" colspan="{len(names) or 1}">{escape(sample.error)}</td>'
        lines.append(f'<tr title="{escape(sample.record)}">{cells}')
    return f"<table>{'</tr>'.join(lines)}</tr></table>"
