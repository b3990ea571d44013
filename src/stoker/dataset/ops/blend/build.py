"""`stoker.blend` and `stoker.phases`, which check their options and build a `Blend`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

from stoker.dataset.dataset import Dataset
from stoker.dataset.node import Node
from stoker.dataset.ops.blend.classes import with_common_classes
from stoker.dataset.ops.blend.draws import Name, as_number
from stoker.dataset.ops.blend.node import Blend, Proportions
from stoker.dataset.ops.blend.schema import SourceField
from stoker.errors import OptionError, check_count
from stoker.order.blend import Phase, whole_weights
from stoker.tensors.base import Formatter

log = logging.getLogger("stoker")

Amounts: TypeAlias = Iterable[float | Fraction] | Mapping[str, float | Fraction]

_MAX_ROWS = 1 << 62


def blend(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Amounts | None = None,
    length: int | None = None,
    *,
    repetitions: Amounts | None = None,
    source_field: str | None = None,
) -> Dataset:
    """Mixes several datasets, in proportions that hold throughout an epoch.

    Each dataset is read in passes, and a shuffling loader reshuffles it for each pass. A dataset
    that is larger than its share continues in the next epoch, so it is read completely before any
    row repeats. A field that a dataset lacks is null in its rows. If the datasets have different
    class names, their labels are renumbered to follow one list of all the names.

    Args:
        datasets: The datasets to mix, as a list or as a dict by name. `phases` needs names.
        weights: Each dataset's share of the rows, on any scale. The default is each dataset's
            size. A weight of zero leaves a dataset out. Named datasets take a dict or a list.
        length: The number of rows in an epoch. The default is the sum of the datasets' sizes.
            With `weights` and `length`, packs of raw text are never counted.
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
    by_name = _check_datasets(datasets)
    names, nodes = list(by_name), [dataset._node for dataset in by_name.values()]
    streams = [node.as_stream() if weights is not None and length else None for node in nodes]
    nodes = [
        node if stream is None else stream for node, stream in zip(nodes, streams, strict=True)
    ]
    sizes = [len(node) for node in nodes]
    if 0 in sizes:
        raise OptionError(
            f"Dataset {names[sizes.index(0)]!r} of the blend has no rows. Leave it out."
        )
    if repetitions is None:
        requested = _fractions("weights", sizes if weights is None else weights, names)
        length = None if length is None else check_count("length", length)
        proportions = Proportions(None if weights is None else requested, False, length)
        counts = proportions.counts(sizes)
        # Weights in proportion to the sizes give every row once in the sum of the sizes.
        ratios = {weight / size for weight, size in zip(requested, sizes, strict=True) if weight}
        are_rows = len(ratios) == 1 and all(stream is None for stream in streams)
        amounts = sizes if are_rows else whole_weights(requested)
    elif weights is None and length is None:
        requested = _fractions("repetitions", repetitions, names)
        proportions = Proportions(requested, True, None)
        amounts = counts = proportions.counts(sizes)
        are_rows = True
    else:
        raise OptionError("repetitions determine both the weights and the length. Pass them alone.")
    if not 0 < sum(counts) <= _MAX_ROWS:
        raise OptionError(f"A blend has from 1 to 2**62 rows per epoch, not {sum(counts):,}.")
    unread = [names[n] for n, count in enumerate(counts) if requested[n] and not count]
    if unread and length is not None and isinstance(datasets, Mapping):
        # This may be a phase that was cut short, whose weights have to stay as they were.
        log.warning("Datasets %s have a share of under one row in a blend of %d.", unread, length)
    elif unread:
        option = "weights" if repetitions is None else "repetitions"
        raise OptionError(
            f"Datasets {unread} of a blend would never be read: their share of its "
            f"{sum(counts):,} rows per epoch rounds to no rows. Raise their {option}"
            f"{' or the length' if repetitions is None else ''}, or pass 0 to leave them out."
        )
    sort_keys = [(isinstance(name, str), name) for name in map(as_number, names)]
    members = sorted((n for n, amount in enumerate(requested) if amount), key=sort_keys.__getitem__)
    phase = Phase(tuple(members), tuple(amounts[n] for n in members), are_rows, sum(counts))
    node = _assemble(with_common_classes(nodes), counts, names, [phase], source_field)
    node = replace(node, proportions=proportions)
    return Dataset(node, _common_formatter(list(by_name.values())))


def phases(blends: Iterable[Dataset]) -> Dataset:
    """Runs blends one after another. Each source goes on where the earlier phases left it.

    A source is known by its name, and its number in `Batch.sources` is its place among all the
    names in the order of their first use. A loader's state covers only what has been delivered.
    Before resuming, you can therefore edit or add later phases, and shorten or lengthen the current
    one. To add shards, give them a new name in a new phase.

    Args:
        blends: Results of `stoker.blend` on dicts of named datasets. Each phase lasts for the
            `len` of its blend.

    Returns:
        A dataset whose epoch is the whole run.

    Raises:
        ValueError: If an item is not a blend of named datasets, or one name has different rows in
            two phases.

    Example:
        >>> web, math = stoker.open({"x": [1, 2, 3, 4]}), stoker.open({"x": [10, 20]})
        >>> main = stoker.blend({"web": web}, length=2)
        >>> final = stoker.blend({"web": web, "math": math}, {"web": 1, "math": 1}, length=4)
        >>> x = stoker.phases([main, final])["x"].tolist()
        >>> x[:2], sorted(x[2:])
        ([1, 2], [3, 4, 10, 20])
    """
    is_collection = isinstance(blends, Iterable) and not isinstance(blends, Dataset)
    if not (datasets := list(blends) if is_collection else []):
        raise OptionError("Pass phases a list of one or more blends.")
    nodes: list[Node] = []
    names: list[Name] = []
    counts: list[int] = []
    schedule = []
    for number, dataset in enumerate(datasets):
        node = dataset._node if isinstance(dataset, Dataset) else None
        if not (isinstance(node, Blend) and isinstance(node.names[0], str)):
            raise OptionError(
                f"Phase {number} is not a blend of named datasets, such as "
                'stoker.blend({"web": web}, length=1000). Call map and the like on the sources, '
                "or on the result of phases."
            )
        for phase in node.phases:
            schedule.append(phase._replace(members=tuple(len(nodes) + n for n in phase.members)))
        nodes += node.sources
        names += node.names
        counts += node.shares
    if sum(counts) > _MAX_ROWS:
        raise OptionError(f"Phases have at most 2**62 rows in all, not {sum(counts):,}.")
    _check_same_rows(names, nodes)
    if len(fields := {node.name if isinstance(node, SourceField) else None for node in nodes}) > 1:
        raise OptionError("The phases differ in source_field. Pass the same one to every blend.")
    nodes = [node.child if isinstance(node, SourceField) else node for node in nodes]
    # A phase that is added during a run must not change the class numbers of the earlier ones.
    nodes = with_common_classes(nodes, keep_order=True)
    node = _assemble(nodes, counts, names, schedule, fields.pop())
    return Dataset(node, _common_formatter(datasets))


def _check_same_rows(names: Sequence[Name], nodes: Sequence[Node]) -> None:
    first: dict[Name, Node] = {}
    for name, node in zip(names, nodes, strict=True):
        if (other := first.setdefault(name, node)) is not node and other.digest() != node.digest():
            raise OptionError(
                f"Source {name!r} has different rows in two phases. Give new data a new name. If "
                "it is a pack of raw text, pass weights and length to every blend that has it."
            )


def _assemble(
    nodes: Sequence[Node],
    counts: Sequence[int],
    names: Sequence[Name],
    schedule: Sequence[Phase],
    source_field: str | None,
) -> Blend:
    node = Blend(tuple(nodes), tuple(counts), tuple(names), tuple(schedule))
    if source_field is None:
        return node
    numbered = zip(node.sources, node.numbers, strict=True)
    return replace(node, sources=tuple(SourceField(s, source_field, n) for s, n in numbered))


def _check_datasets(datasets: Iterable[Dataset] | Mapping[str, Dataset]) -> dict[Name, Dataset]:
    by_name: dict[Name, Any] = {}
    if isinstance(datasets, Mapping):
        if not all(isinstance(name, str) for name in datasets):
            raise OptionError(f"The names of a blend's datasets must be text, not {[*datasets]}.")
        by_name.update(datasets.items())
    elif isinstance(datasets, Iterable) and not isinstance(datasets, Dataset):
        by_name.update(enumerate(datasets))
    if not by_name or not all(isinstance(source, Dataset) for source in by_name.values()):
        raise OptionError("Pass blend a list or a dict of one or more datasets from stoker.open.")
    return by_name


def _fractions(option: str, values: Iterable[Any], names: Sequence[Name]) -> list[Fraction]:
    """Converts numbers to exact fractions, so that 0.7 and 0.3 make the same blend as 7 and 3."""
    if isinstance(values, Mapping):
        if set(values) != set(names):
            raise OptionError(f"{option} must have the keys {[*names]}, not {[*values]}.")
        values = [values[name] for name in names]
    try:
        parsed = [Fraction(str(value)) for value in values]
    except (TypeError, ValueError):
        parsed = []
    if len(parsed) != len(names) or min(parsed) < 0 or not any(parsed):
        raise OptionError(
            f"{option} must be a list of {len(names)} finite numbers, one for each dataset, none "
            f"negative and not all zero, not {values!r}."
        )
    return parsed


def _common_formatter(sources: list[Dataset]) -> Formatter:
    """Returns the tensor format of the datasets that have one, which must all agree."""
    formatters = [source._formatter for source in sources if source._formatter != Formatter()]
    if any(formatter != formatters[0] for formatter in formatters):
        raise OptionError("The datasets differ in format. Call with_format on the blend instead.")
    return formatters[0] if formatters else Formatter()
