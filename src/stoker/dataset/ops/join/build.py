"""Checks the options of `Dataset.join`, and builds its node."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from stoker.dataset.keys import KeyFields
from stoker.dataset.node import Node
from stoker.dataset.ops.bucket import preserve_bucketing
from stoker.dataset.ops.join.node import Join
from stoker.dataset.ops.join.pairs import Duplicates, Missing, Sides, pair_index
from stoker.dataset.ops.views import Rename, Select, SelectColumns, as_range, unshuffled
from stoker.dataset.scan import probed_features
from stoker.errors import FieldError, OptionError, check_choice

log = logging.getLogger("stoker")


def join(
    left: Node,
    right: Node,
    on: str | Sequence[str],
    other_on: str | Sequence[str] | None,
    missing: Missing,
    duplicates: Duplicates,
    many_to_one: bool,
    replace: bool,
    suffix: str | None,
) -> Join:
    check_choice("missing", missing, ["error", "drop", "null"])
    check_choice("duplicates", duplicates, ["error", "first", "last", "all"])
    check_choice("many_to_one", many_to_one, [False, True])
    check_choice("replace", replace, [False, True])
    if suffix is not None and (replace or not suffix or not isinstance(suffix, str)):
        raise OptionError('Pass either replace=True or a suffix such as "_new".')
    left, right = unshuffled(left), unshuffled(right)
    keys = KeyFields.of(left, on, "on")
    try:
        right_keys = KeyFields.of(right, on if other_on is None else other_on, "other_on")
    except FieldError as error:
        if other_on is not None:
            raise
        raise FieldError(
            f"The other dataset has no {keys.label}. Pass other_on= with one of its fields: "
            f"{', '.join(_names(right)[:40])}."
        ) from error
    if len(keys.paths) != len(right_keys.paths):
        raise OptionError("on and other_on must name the same number of fields.")

    left_names, right_names = _names(left), _names(right)
    key_pairs = zip(keys.paths, right_keys.paths, strict=True)
    same_keys = [path[0] for path, other in key_pairs if path == other == path[:1]]
    right_names = [name for name in right_names if name not in same_keys]
    clashes = [name for name in right_names if name in left_names]
    if clashes and not (replace or suffix):
        raise OptionError(
            f"Both datasets have {', '.join(map(repr, clashes))}. Pass replace=True to use the "
            'other dataset\'s values, or suffix="_new" to keep both, or leave fields out with '
            "select_columns."
        )
    added: Node = SelectColumns(right, right_names)
    if suffix and clashes:
        added = renamed = Rename(added, {name: name + suffix for name in clashes})
        renamed.renamed(dict.fromkeys(right_names))
        if taken := set(left_names) & {*renamed.new_names.values()}:
            raise OptionError(f"There is a field {min(taken)!r} already. Choose another suffix.")
        right_names = [renamed.new_names.get(name, name) for name in right_names]

    rules = {"missing": missing, "duplicates": duplicates, "many_to_one": bool(many_to_one)}
    index = pair_index(Sides(keys, right_keys), **rules)
    if index.meta["warning"]:
        log.warning("join: %s", index.meta["warning"])
    if not index.meta["same_rows"]:
        left = preserve_bucketing(Select(left, as_range(index["left"])))
        keys = dataclasses.replace(keys, node=left)
    if replace and clashes and not left.opaque:
        left = SelectColumns(left, [name for name in left_names if name not in clashes])
    settings: dict[str, Any] = {"on": keys.names, "other_on": right_keys.names, **rules}
    settings |= {"replace": bool(replace), "suffix": suffix}
    return Join(left, added, frozenset(right_names), index, keys, settings)


def _names(node: Node) -> list[str]:
    return list(probed_features(node) if len(node) else node.features)
