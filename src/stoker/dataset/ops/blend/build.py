"""`stoker.blend`."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from stoker.dataset.dataset import Dataset
from stoker.dataset.ops.blend.classes import with_common_classes
from stoker.dataset.ops.blend.node import Blend
from stoker.dataset.ops.blend.schema import SourceField
from stoker.errors import OptionError, check_count
from stoker.order.blend import shares
from stoker.tensors.base import Formatter

_MOST_ROWS = 1 << 62


def blend(
    datasets: Iterable[Dataset],
    weights: Iterable[float | Fraction] | None = None,
    length: int | None = None,
    *,
    repetitions: Iterable[float | Fraction] | None = None,
    source_field: str | None = None,
) -> Dataset:
    """Mixes datasets evenly through an epoch, each in reshuffled passes of its own.

    `weights` divide an epoch of `length` rows; by default that is all rows, divided by size.
    `repetitions` say instead how often each dataset is seen in an epoch, such as 2 or 0.5.
    `source_field` names a new field, for the number of each row's dataset.
    Class labels whose names differ are renumbered by one list of all the names.
    """
    sources = _checked(datasets)
    sizes = [len(source) for source in sources]
    if repetitions is None:
        wanted = _fractions("weights", sizes if weights is None else weights, len(sizes))
        counts = shares(wanted, sum(sizes) if length is None else check_count("length", length))
    elif weights is None and length is None:
        wanted = _fractions("repetitions", repetitions, len(sizes))
        counts = [int(times * size) for times, size in zip(wanted, sizes, strict=True)]
    else:
        raise OptionError("repetitions settle both the weights and the length. Pass them alone.")
    if not 0 < sum(counts) <= _MOST_ROWS:
        raise OptionError(f"A blend has from 1 to 2**62 rows an epoch, not {sum(counts):,}.")
    if unseen := [number for number, count in enumerate(counts) if wanted[number] and not count]:
        option = "weights" if repetitions is None else "repetitions"
        raise OptionError(
            f"Datasets {unseen} of a blend would never be read: their share of its "
            f"{sum(counts):,} rows an epoch rounds to no row. Raise their {option}"
            f"{' or the length' if repetitions is None else ''}, or pass 0 to leave them out."
        )
    nodes = with_common_classes([source._node for source in sources])
    if source_field is not None:
        nodes = [SourceField(node, source_field, number) for number, node in enumerate(nodes)]
    return Dataset(Blend(tuple(nodes), tuple(counts)), _formatter(sources))


def _checked(datasets: Iterable[Dataset]) -> list[Dataset]:
    listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    sources = list(datasets) if listed else []
    if not sources or not all(isinstance(source, Dataset) for source in sources):
        raise OptionError("Pass blend a list of one or more datasets from stoker.open.")
    for number, source in enumerate(sources):
        if not len(source):
            raise OptionError(f"Dataset {number} of the blend has no rows. Leave it out.")
    return sources


def _fractions(option: str, values: Iterable[Any], count: int) -> list[Fraction]:
    """The numbers as they were written, so that 0.7 and 0.3 make the same blend as 7 and 3."""
    try:
        exact = [Fraction(str(value)) for value in values]
    except (TypeError, ValueError):
        exact = []
    if isinstance(values, Mapping) or len(exact) != count or min(exact) < 0 or not any(exact):
        raise OptionError(
            f"{option} must be a list of {count} finite numbers, one a dataset, none negative "
            f"and not all zero, not {values!r}."
        )
    return exact


def _formatter(sources: list[Dataset]) -> Formatter:
    chosen = [source._formatter for source in sources if source._formatter != Formatter()]
    if any(formatter != chosen[0] for formatter in chosen):
        raise OptionError("The datasets differ in format. Call with_format on the blend instead.")
    return chosen[0] if chosen else Formatter()
