"""Flattens a metadataset's YAML into prepared datasets, with their weights or repetitions."""

from __future__ import annotations

import logging
import math
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stoker.errors import DataError
from stoker.formats.base import Locate, Mixture, Source
from stoker.formats.energon import documents
from stoker.formats.energon.documents import expect
from stoker.formats.energon.layout import META, choose_split
from stoker.formats.energon.prepared import Options, Reference, open_prepared
from stoker.storage.files import Files
from stoker.storage.locate import is_url
from stoker.storage.msc import is_msc

# Maps each kind of blend to the key of its entries' amounts. "datasets" is an old name for "blend".
_BLEND_KINDS = {"blend": "weight", "datasets": "weight", "blend_epochized": "repetitions"}
_REFERENCE_KEYS = (
    *("path", "split_part", "subflavor", "subflavors", "subset", "dataset_config", "split_config"),
    *("shuffle_over_epochs_multiplier", "aux"),
)
_MAX_DEPTH = 32
_MAX_DATASETS = 100_000

log = logging.getLogger("stoker")


class _Member(NamedTuple):
    """One prepared dataset in the blend."""

    files: Files
    reference: Reference
    amount: Fraction = Fraction(1)
    unit: str | None = None  # "weight" or "repetitions", or None outside a blend.


def open_metadataset(
    files: Files, reference: Reference, options: Options, locate: Locate
) -> Source | Mixture:
    members = []
    for member in _Resolver(locate).document(files, reference, ()):
        members.append(member)
        if len(members) > _MAX_DATASETS:
            raise DataError(f"{files.label(0)} exceeds the limit of {_MAX_DATASETS:,} datasets.")
    sources = [open_prepared(member.files, member.reference, options) for member in members]
    amounts = [member.amount for member in members]
    if members[0].unit is None:
        return sources[0]
    if members[0].unit == "weight":
        return Mixture(sources, weights=amounts)
    return Mixture(sources, repetitions=amounts)


class _Resolver:
    """Follows the references of a metadataset, through any nested ones."""

    def __init__(self, locate: Locate) -> None:
        self._locate, self._load = cache(locate), cache(documents.load)

    def document(
        self, file: Files, outer: Reference, ancestors: tuple[str, ...]
    ) -> Iterator[_Member]:
        """Yields a metadataset's members. `ancestors` holds the files that include this one."""
        label = file.label(0)
        if file.path(0) in ancestors or len(ancestors) >= _MAX_DEPTH:
            raise DataError(f"{label} includes itself, or is nested more than {_MAX_DEPTH} deep.")
        document = self._load(file, 0)
        if not str(document.get("__class__", "Metadataset")).startswith("Metadataset"):
            raise DataError(
                f"{label} is not an Energon metadataset. For one dataset, open the folder that "
                f"contains {META}."
            )
        splits = expect(document.get("splits"), dict, label, "the splits of an Energon metadataset")
        split = choose_split(outer.split, dict.fromkeys(splits, True), label)
        entry = expect(splits[split], dict, label, f"the split {split!r}")
        outer, ancestors = replace(outer, split=split), (*ancestors, file.path(0))
        kind = next((kind for kind in _BLEND_KINDS if kind in entry), None)
        if kind is None:
            yield from self._reference(file, entry, outer, ancestors)
            return
        documents.check_keys(entry, [kind, "subset"], label)
        outer, unit = _with_subset(outer, entry.get("subset"), label), _BLEND_KINDS[kind]
        items = [
            dict(expect(item, dict, label, f"each entry of {kind}"))
            for item in expect(entry[kind], list, label, kind)
        ]
        amounts = [_amount(item.pop(unit, 1), label, unit) for item in items]
        if not any(amounts):
            raise DataError(f"{label}: {kind} needs a dataset whose {unit} is above 0.")
        total = sum(amounts) if unit == "weight" else 1
        for item, amount in zip(items, amounts, strict=True):
            for member in self._reference(file, item, outer, ancestors):
                if member.unit not in (None, unit):
                    raise DataError(
                        f"{label}: blend and blend_epochized cannot be nested in each other."
                    )
                yield member._replace(amount=member.amount * amount / total, unit=unit)

    def _reference(
        self, file: Files, entry: dict[str, Any], outer: Reference, ancestors: tuple[str, ...]
    ) -> Iterator[_Member]:
        label = file.label(0)
        if "join" in entry:
            raise DataError(f"{label}: join is not supported. Open the datasets one by one.")
        documents.check_keys(entry, _REFERENCE_KEYS, label)
        if entry.get("aux"):
            log.warning("%s: aux datasets are not opened; only Energon's cookers use them.", label)
        text_settings = {
            key: expect(entry[key], str, label, key)
            for key in ("split_part", "subflavor", "dataset_config", "split_config")
            if entry.get(key) is not None
        }
        subflavors = expect(entry.get("subflavors") or {}, dict, label, "subflavors")
        reference = replace(
            _with_subset(outer, entry.get("subset"), label),
            split=text_settings.get("split_part", outer.split),
            subflavor=outer.subflavor or text_settings.get("subflavor"),
            subflavors={**subflavors, **outer.subflavors},
            dataset_config=text_settings.get("dataset_config", outer.dataset_config),
            split_config=text_settings.get("split_config", outer.split_config),
        )
        path = _resolve(file, expect(entry.get("path"), str, label, "path"))
        target = self._locate(path)
        if is_url(file.path(0)) and not is_url(target.path(0)):
            raise DataError(f"{label} refers to files on this machine. Use a local copy of it.")
        if target.is_folder:
            yield _Member(target, reference)
        elif len(target) == 1 and path.lower().endswith((".yaml", ".yml")):
            yield from self.document(target, reference, ancestors)
        else:
            raise DataError(f"{label}: {path} is neither a prepared folder nor a metadataset.")


def _resolve(file: Files, path: str) -> str:
    """Resolves a path that a metadataset refers to, relative to the metadataset's file."""
    source_path = file.path(0)
    base = urlsplit(source_path) if is_url(source_path) else None
    if is_msc(path):
        return path  # The user's MSC profile supplies the location and the credentials.
    if is_url(path):
        target = urlsplit(path)
        is_http = target.scheme in ("http", "https")
        # The caller's credentials are sent with every request, so they must stay on one service.
        if base and (target.scheme != base.scheme or (is_http and target.netloc != base.netloc)):
            raise DataError(f"{file.label(0)} refers to another service. Use a local copy of it.")
        return path
    if base is None:
        return posixpath.normpath(posixpath.join(posixpath.dirname(source_path), path))
    joined = posixpath.normpath(posixpath.join(posixpath.dirname(base.path), path))
    return f"{base.scheme}://{base.netloc}{joined}"


def _amount(value: Any, label: str, unit: str) -> Fraction:
    """Validates a weight, a number of repetitions or a percentage, and returns it exactly."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise DataError(f"{label}: {unit} should be a number of 0 or more, not {value!r:.40}.")
    return Fraction(str(number))


def _with_subset(outer: Reference, subset: Any, label: str) -> Reference:
    """Applies an entry's subset. The outer subset is then taken from within that one."""
    if outer.samples != (0, None):
        raise DataError(f"{label}: a subset by sample numbers can only be taken of one dataset.")
    if subset is None:
        return outer
    match subset:
        case {"range": [int(first_row), int() | "end" as end]}:
            return replace(outer, samples=(first_row, None if isinstance(end, str) else end))
        case {"range": [str(low), str(high)]} if low.endswith("%") and high.endswith(("%", "end")):
            percentages = low[:-1], "100" if high == "end" else high[:-1]
            first, last = (
                float(_amount(text, label, "a percentage")) / 100 for text in percentages
            )
            if first <= last <= 1:
                start, stop = (first + fraction * (last - first) for fraction in outer.fractions)
                return replace(outer, fractions=(start, stop))
    raise DataError(
        f"{label}: a subset is written range: [0%, 80%] or range: [100, end], not {subset!r:.60}."
    )
