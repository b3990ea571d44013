"""The fields that a folder's side files, parallel folders and transcript files give to its rows."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker.columns import Ints
from stoker.errors import DataError, OptionError
from stoker.features import extensions
from stoker.features.base import Feature
from stoker.features.image import Image
from stoker.features.text import Text
from stoker.formats.layout.attachments import Attachments
from stoker.formats.layout.parallel import TEXT_SUFFIXES, Side
from stoker.formats.layout.plan import Layout
from stoker.formats.layout.roles import MASK_ROLE
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.storage.files import Files
from stoker.storage.links import describe_link
from stoker.storage.references import PathResolver

# A line of a transcript file: the stem of a recording, and then its text.
_TRANSCRIPT = re.compile(rb"(?:\xef\xbb\xbf)?(\S+)[ \t]*([^\r\n]*)")
# The start of a GIF, or of a PNG that is grey or has a palette. Their pixels are ids.
_MASK_FILE = re.compile(rb"GIF8|\x89PNG.{21}[\0\3]", re.DOTALL)
_MAX_SAMPLES = 8
_MEDIA_SUFFIXES = {*extensions.IMAGE, *extensions.AUDIO, *extensions.VIDEO}


@dataclass(frozen=True)
class FileField:
    """A field whose values are files, or parts of files."""

    feature: Feature
    numbers: Ints  # The file of each row, or -1.
    spans: Ints | None = None  # The start and the length of each row's part, as two rows.

    @property
    def is_text(self) -> bool:
        return isinstance(self.feature, Text)


def side_fields(layout: Layout, taken: Mapping[str, Feature]) -> tuple[Files, dict[str, FileField]]:
    """Returns the rows' files followed by their side files, and the fields that refer to those.

    `taken` holds the fields that the rows have already, of which the first is their own file.
    """
    if (attached := layout.attached) is None:
        return layout.files, {}
    rows, fields = attached.rows[layout.chosen], {}
    for name, side in attached.sides.items():
        side = side._replace(numbers=side.numbers[layout.chosen])
        if (side.numbers >= 0).any():
            feature = _feature(attached.files, side, next(iter(taken.items())))
            fields[f"{name}_file" if name in taken else name] = FileField(feature, side.numbers)
    if transcripts := _transcripts(attached, rows):
        fields.setdefault("transcript", transcripts)
    if not fields:
        return layout.files, {}
    used = np.unique(np.concatenate([field.numbers for field in fields.values()]))
    numbers = np.concatenate([rows, used[used >= 0]])
    places = np.full(len(attached.files) + 1, -1)  # The spare item keeps -1 as it is.
    places[numbers] = np.arange(len(numbers))
    fields = {name: replace(field, numbers=places[field.numbers]) for name, field in fields.items()}
    return attached.files.take(numbers), fields


def check_links(files: Files, fields: Mapping[str, FileField], resolver: PathResolver) -> None:
    """Refuses a side file that is a link out of the dataset, unless it goes with its sample.

    A subset is often made of links to another dataset's samples, and to the files beside those.
    """
    for field in fields.values():
        rows = np.flatnonzero(field.numbers >= 0)
        escapes = resolver.escapes(files, field.numbers[rows])
        samples = resolver.escapes(files, rows) if escapes else {}
        for place, real in escapes.items():
            row, sample = int(rows[place]), samples.get(place, b"")
            number = int(field.numbers[row])
            if not _goes_with(real, sample, files.names[number], files.names[row]):
                raise OptionError(
                    f"{files.label(number)} {describe_link(real)}. If you trust the link, pass "
                    "media_root= with the folder that it leads to. To ignore it, pass "
                    "side_files=False and parallel=False."
                )


def _goes_with(real: bytes, real_sample: bytes, name: bytes, sample_name: bytes) -> bool:
    """Whether a side file belongs to its sample at the far ends of their links too."""
    stem, _, suffix = real_sample.rpartition(b".")
    if os.fsdecode(suffix).lower() not in _MEDIA_SUFFIXES:
        return False
    if real.rpartition(b".")[0] == stem:
        return True
    step = os.path.relpath(b"/" + name, os.path.dirname(b"/" + sample_name))
    return real == os.path.normpath(os.path.join(os.path.dirname(real_sample), step))


def _feature(files: Files, side: Side, main: tuple[str, Feature]) -> Feature:
    """Returns the feature for a suffix. A mask follows its picture, unless it is in colour."""
    (main_name, main_feature), suffix = main, side.suffix.rpartition(".")[2]
    if suffix in TEXT_SUFFIXES:
        return Text()
    if suffix not in extensions.IMAGE or main_name != "image":
        return extensions.Decoders().feature(suffix)
    if isinstance(main_feature, Image) and MASK_ROLE.fullmatch(side.role):
        sample = sample_evenly(side.numbers[side.numbers >= 0], _MAX_SAMPLES)
        if all(map(_MASK_FILE.match, read_heads(files, sample, 32))):
            from stoker.features.follow.mask import Mask

            return Mask(follow=main_name)
    return main_feature


def _transcripts(attached: Attachments, rows: Ints) -> FileField | None:
    """Finds each recording's line in the transcript files of its folder, as in LibriSpeech."""
    files = attached.files
    if not len(attached.transcripts):
        return None
    stems = [name.rpartition(b".")[0] for name in files.take(rows).names]
    folders = {stem.rpartition(b"/")[0] for stem in stems}
    wanted = [
        n for n in attached.transcripts.tolist() if files.names[n].rpartition(b"/")[0] in folders
    ]
    lines: dict[bytes, tuple[int, int, int]] = {}
    for number, text in zip(wanted, files.read_whole(np.array(wanted, np.int64)), strict=True):
        folder = b"".join(files.names[number].rpartition(b"/")[:2])
        for match in _TRANSCRIPT.finditer(text):
            line = number, match.start(2), len(match[2].rstrip())
            if lines.setdefault(folder + match[1], line) != line:
                raise DataError(
                    f"{files.label(number)} has a second transcript for "
                    f"{match[1].decode(errors='replace')!r}. Remove one."
                )
    found = np.array([lines.get(stem, (-1, 0, 0)) for stem in stems], np.int64).T
    return FileField(Text(), found[0], found[1:]) if (found[0] >= 0).any() else None
