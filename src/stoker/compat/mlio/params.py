"""The settings of the readers, with the names, order and defaults that MLIO has."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import DataType
from stoker.errors import OptionError, check_choice, check_count


class LastExampleHandling(Enum):
    NONE = 0
    DROP = 1
    DROP_WARN = 2
    PAD = 3
    PAD_WARN = 4


class BadExampleHandling(Enum):
    ERROR = 0
    SKIP = 1
    SKIP_WARN = 2
    PAD = 3
    PAD_WARN = 4


class MaxFieldLengthHandling(Enum):
    TREAT_AS_BAD = 0
    TRUNCATE = 1
    TRUNCATE_WARN = 2


class ImageFrame(Enum):
    NONE = 0
    RECORDIO = 1


@dataclass(slots=True)
class DataReaderParams:
    dataset: Sequence[DataStore]
    batch_size: int
    num_prefetched_examples: int = 0
    num_parallel_reads: int = 0
    last_example_handling: LastExampleHandling = LastExampleHandling.NONE
    bad_example_handling: BadExampleHandling = BadExampleHandling.ERROR
    warn_bad_instances: bool = False
    num_instances_to_skip: int = 0
    num_instances_to_read: int | None = None
    shard_index: int = 0
    num_shards: int = 0
    sample_ratio: float | None = None
    shuffle_instances: bool = False
    shuffle_window: int = 0
    shuffle_seed: int | None = None
    reshuffle_each_epoch: bool = True


@dataclass(slots=True)
class ParserParams:
    nan_values: Collection[str] = field(default_factory=set)
    number_base: int = 10


@dataclass(slots=True)
class CsvParams:
    column_names: Sequence[str] = field(default_factory=list)
    name_prefix: str = ""
    use_columns: Collection[str] = field(default_factory=set)
    use_columns_by_index: Collection[int] = field(default_factory=set)
    default_data_type: DataType | None = None
    column_types: Mapping[str, DataType] = field(default_factory=dict)
    column_types_by_index: Mapping[int, DataType] = field(default_factory=dict)
    header_row_index: int | None = 0
    has_single_header: bool = False
    dedupe_column_names: bool = True
    delimiter: str = ","
    quote_char: str = '"'
    comment_char: str | None = None
    allow_quoted_new_lines: bool = False
    skip_blank_lines: bool = True
    encoding: str | None = None
    max_field_length: int | None = None
    max_field_length_handling: MaxFieldLengthHandling = MaxFieldLengthHandling.TREAT_AS_BAD
    max_line_length: int | None = None
    parser_options: ParserParams | None = None

    def __post_init__(self) -> None:
        self.parser_options = self.parser_options or ParserParams()


@dataclass(slots=True)
class ImageReaderParams:
    image_frame: ImageFrame = ImageFrame.NONE
    resize: int | None = None
    image_dimensions: Sequence[int] | None = None
    to_rgb: bool = False


def check(params: DataReaderParams) -> None:
    """Fields can be assigned at any time, so they are checked when a reader is made."""
    stores = params.dataset
    if not isinstance(stores, Sequence) or not all(isinstance(one, DataStore) for one in stores):
        raise OptionError("dataset is a list of stores, such as [File(path)] or list_files(path).")
    check_count("batch_size", params.batch_size)
    for name in (
        "num_prefetched_examples",
        "num_parallel_reads",
        "num_instances_to_skip",
        "shard_index",
        "num_shards",
        "shuffle_window",
    ):
        check_count(name, getattr(params, name), 0)
    for name in ("num_instances_to_read", "shuffle_seed"):
        check_count(name, getattr(params, name) or 0, 0)
    check_choice("last_example_handling", params.last_example_handling, LastExampleHandling)
    check_choice("bad_example_handling", params.bad_example_handling, BadExampleHandling)
    if 1 < params.num_shards <= params.shard_index:
        raise OptionError(
            f"shard_index must be below num_shards={params.num_shards}, not {params.shard_index}."
        )
    if params.sample_ratio is not None and not 0 < params.sample_ratio < 1:
        raise OptionError(
            f"sample_ratio must lie between 0 and 1, not {params.sample_ratio}. None reads all."
        )
