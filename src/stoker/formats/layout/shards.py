"""Checks that numbered shards, such as `train-00002-of-00008`, form exactly one complete set."""

import posixpath
import re
from collections import defaultdict

from stoker.errors import DataError
from stoker.storage.compression import plain_name
from stoker.storage.files import Files

# The Hugging Face Hub's older uploads have a hash of their content after the numbers.
_SHARD = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})(?:-[0-9a-f]{16})?(\D.*)?", re.DOTALL)


def _is_numbering(number: str, total: str) -> bool:
    """Whether "3 of 8" counts shards, unlike "week_3_of_2020", where the total is a year."""
    is_year = len(number) < len(total) == 4 and 1900 <= int(total) <= 2100
    return int(number) <= int(total) and not is_year


def check_shards(files: Files) -> None:
    """Refuses files that hold the same rows twice, and a folder that lacks some of its shards."""
    first_names: dict[str, str] = {}
    # Maps each series of names and total to the shard numbers that each folder has.
    shard_sets: dict[tuple[str, int], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    examples: dict[tuple[str, int], str] = {}
    # Maps each folder and series to the first total that was seen, and a file with that total.
    first_totals: dict[tuple[str, str], tuple[int, str]] = {}
    for name in dict.fromkeys(files.each_name()):
        folder, base = posixpath.split(name)
        # Only the suffixes may differ in case: a.csv and A.csv are two files.
        stem, dot, suffixes = base.partition(".")
        canonical_name = stem + plain_name(f"x{dot}{suffixes}")[1:]
        if (match := "of" in canonical_name and _SHARD.fullmatch(canonical_name)) and _is_numbering(
            *match.group(2, 3)
        ):
            series, number, total = f"{match[1]}*{match[4] or ''}", int(match[2]), int(match[3])
            canonical_name = f"{series} {number} {total}"
            shard_sets[series, total][folder].add(number)
            examples.setdefault((series, total), name)
            first_total, other = first_totals.setdefault((folder, series), (total, name))
            if first_total != total:
                raise DataError(
                    f"{files.root} mixes a set of {first_total} shards, such as {other}, with a "
                    f"set of {total}, such as {name}. They probably hold the same rows. Remove one "
                    "set, or open a pattern for the other."
                )
        if (other := first_names.setdefault(f"{folder}/{canonical_name}", name)) != name:
            raise DataError(
                f"{files.root} holds both {other} and {name}, which seem to be two copies of one "
                "file. Remove one, or open a pattern or a list of the files that you want."
            )
    for (series, total), folders in shard_sets.items() if files.is_folder else ():
        numbers_by_folder = [*folders.values()]
        union = set().union(*numbers_by_folder)
        # A large set may be spread over several folders.
        for numbers in (
            [union] if len(union) == sum(map(len, numbers_by_folder)) else numbers_by_folder
        ):
            if len(numbers) < total:
                # A set is numbered from either 0 or 1.
                start = int(total in numbers and 0 not in numbers)
                missing = next(n for n in range(start, total + 1) if n not in numbers)
                example = examples[series, total]
                pattern = _SHARD.sub(r"\1*\4", posixpath.basename(example))
                raise DataError(
                    f"{files.root} has only {len(numbers)} of the {total} shards of the set with "
                    f"{example}; number {missing} is missing. Copy the rest, or "
                    f"open the pattern {files.root}**/{pattern} to read those that are there."
                )
