"""`stoker.blend`: checks the options, and computes how many rows each dataset contributes."""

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

_MAX_ROWS = 1 << 62


def blend(
    datasets: Iterable[Dataset],
    weights: Iterable[float | Fraction] | None = None,
    length: int | None = None,
    *,
    repetitions: Iterable[float | Fraction] | None = None,
    source_field: str | None = None,
) -> Dataset:
    """Mixes several datasets, in proportions that hold throughout an epoch.

    Each dataset is read in passes, and a shuffling loader reshuffles it for each pass. A dataset
    that is larger than its share continues in the next epoch, so it is read completely before any
    row repeats. A field that a dataset lacks is null in its rows. If the datasets have different
    class names, their labels are renumbered to follow one list of all the names.

    Args:
        datasets: The datasets to mix.
        weights: Each dataset's share of the rows, on any scale. The default is each dataset's
            size. A weight of zero leaves a dataset out.
        length: The number of rows in an epoch. The default is the sum of the datasets' sizes.
        repetitions: How many times each dataset is read in an epoch, such as 2 or 0.5. Row counts
            are rounded down. Use it instead of `weights` and `length`.
        source_field: The name of a new field that holds the number of each row's dataset. A
            loader's batches always have the same numbers in `Batch.sources`.

    Returns:
        A dataset of the mixed rows.

    Raises:
        ValueError: If a dataset is empty, a share rounds to no rows, the weights are invalid, the
            datasets have different tensor formats, or their classes cannot be matched by name.

    Example:
        >>> web, code = stoker.open({"x": [1, 2, 3, 4]}), stoker.open({"x": [5, 6]})
        >>> data = stoker.blend([web, code], weights=[0.75, 0.25], length=8, source_field="source")
        >>> np.bincount(data["source"])
        array([6, 2])
    """
    sources = _check_datasets(datasets)
    sizes = [len(source) for source in sources]
    if repetitions is None:
        requested = _fractions("weights", sizes if weights is None else weights, len(sizes))
        counts = shares(requested, sum(sizes) if length is None else check_count("length", length))
    elif weights is None and length is None:
        requested = _fractions("repetitions", repetitions, len(sizes))
        counts = [int(times * size) for times, size in zip(requested, sizes, strict=True)]
    else:
        raise OptionError("repetitions determine both the weights and the length. Pass them alone.")
    if not 0 < sum(counts) <= _MAX_ROWS:
        raise OptionError(f"A blend has from 1 to 2**62 rows per epoch, not {sum(counts):,}.")
    if unread := [number for number, count in enumerate(counts) if requested[number] and not count]:
        option = "weights" if repetitions is None else "repetitions"
        raise OptionError(
            f"Datasets {unread} of a blend would never be read: their share of its "
            f"{sum(counts):,} rows per epoch rounds to no rows. Raise their {option}"
            f"{' or the length' if repetitions is None else ''}, or pass 0 to leave them out."
        )
    nodes = with_common_classes([source._node for source in sources])
    if source_field is not None:
        nodes = [SourceField(node, source_field, number) for number, node in enumerate(nodes)]
    return Dataset(Blend(tuple(nodes), tuple(counts)), _common_formatter(sources))


def _check_datasets(datasets: Iterable[Dataset]) -> list[Dataset]:
    is_collection = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    sources = list(datasets) if is_collection else []
    if not sources or not all(isinstance(source, Dataset) for source in sources):
        raise OptionError("Pass blend a list of one or more datasets from stoker.open.")
    for number, source in enumerate(sources):
        if not len(source):
            raise OptionError(f"Dataset {number} of the blend has no rows. Leave it out.")
    return sources


def _fractions(option: str, values: Iterable[Any], count: int) -> list[Fraction]:
    """Converts numbers to exact fractions, so that 0.7 and 0.3 make the same blend as 7 and 3."""
    try:
        parsed = [Fraction(str(value)) for value in values]
    except (TypeError, ValueError):
        parsed = []
    if isinstance(values, Mapping) or len(parsed) != count or min(parsed) < 0 or not any(parsed):
        raise OptionError(
            f"{option} must be a list of {count} finite numbers, one for each dataset, none "
            f"negative and not all zero, not {values!r}."
        )
    return parsed


def _common_formatter(sources: list[Dataset]) -> Formatter:
    """Returns the tensor format of the datasets that have one, which must all agree."""
    formatters = [source._formatter for source in sources if source._formatter != Formatter()]
    if any(formatter != formatters[0] for formatter in formatters):
        raise OptionError("The datasets differ in format. Call with_format on the blend instead.")
    return formatters[0] if formatters else Formatter()
