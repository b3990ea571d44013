"""The card of a Hugging Face repository, which says which of its files belong together."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from stoker.errors import OptionError, SplitError
from stoker.storage.files import Files

# The patterns of each split's files.
_Splits: TypeAlias = dict[str, list[str]]

_MAX_BYTES = 16 << 20
_MOST_SHOWN = 20
# Only this key of the front matter is parsed: the others can take seconds.
_CONFIGS = re.compile(r"^configs:.*\n(?:(?:[ \t#]|- ).*\n|\n)*", re.MULTILINE)


def check_card(files: Files, split: str | None) -> None:
    """Refuses a folder in which the card tells apart files that would be read as one dataset."""
    configs = _read(files)
    if not configs:
        return
    names = list(files.each_name())

    def matches(patterns: list[str]) -> frozenset[str]:
        return frozenset(name for pattern in patterns for name in _matching(names, pattern))

    # A download may hold just one configuration, and two may be names for the same files.
    present: dict[frozenset[str], _Splits] = {}
    for splits in configs.values():
        if found := matches([pattern for patterns in splits.values() for pattern in patterns]):
            present[found] = splits
        if len(present) > 1:
            raise _several(files.root, configs)
    for splits in present.values() if split is None else ():
        if len(filled := [name for name, patterns in splits.items() if matches(patterns)]) > 1:
            raise SplitError(files.root, filled, ', or "all"')


def _matching(names: list[str], pattern: str) -> list[str]:
    return fnmatch.filter(names, posixpath.normpath(pattern).replace("**/", "*"))


def _several(root: str, configs: dict[str, _Splits]) -> OptionError:
    shown = [
        f"{name} ({next((patterns[0] for patterns in splits.values() if patterns), 'no files')})"
        for name, splits in list(configs.items())[:_MOST_SHOWN]
    ]
    more = f" and {len(configs) - len(shown)} more" if len(configs) > len(shown) else ""
    return OptionError(
        f"{root} holds the configurations {', '.join(shown)}{more}. Open the folder of one, or "
        "a pattern for the files that you want."
    )


def _read(files: Files) -> dict[str, _Splits]:
    """The configurations: none for a README that is no card, or whose card is damaged."""
    number = files.find("README.md") if files.is_folder else None
    if number is None or files.sizes[number] > _MAX_BYTES:
        return {}
    text = files.read_bytes(number).decode("utf-8-sig", "replace").replace("\r\n", "\n").lstrip()
    found = text.startswith("---") and _CONFIGS.search(text.partition("\n---")[0] + "\n")
    if not found:
        return {}
    import yaml

    try:
        configs = yaml.safe_load(found[0])["configs"]
        return {str(config["config_name"]): dict(_splits(config)) for config in configs}
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def _splits(config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    entries = _listed(config.get("data_files") or "*")
    if all(isinstance(entry, str) for entry in entries):
        entries = [{"split": "train", "path": entries}]
    for entry in entries:
        folder = config.get("data_dir") or ""
        yield str(entry["split"]), [posixpath.join(folder, one) for one in _listed(entry["path"])]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
