"""The settings of the readers, with the names, order and defaults that MLIO has."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from stoker.compat.mlio.stores import DataStore
from stoker.compat.mlio.tensors import DataType
from stoker.errors import OptionError, check_choice, check_count


class LastExampleHandling(Enum):
    """What to do with a last example that has fewer than `batch_size` instances.

    `NONE` keeps it, `DROP` drops it and `PAD` pads it. The `_WARN` variants also log a warning.
    """

    NONE = 0
    DROP = 1
    DROP_WARN = 2
    PAD = 3
    PAD_WARN = 4


class BadExampleHandling(Enum):
    """What to do with an example that contains a bad instance.

    `ERROR` raises and `SKIP` drops the whole example. `PAD` moves the good rows to the front and
    fills the rest with zeros. The `_WARN` variants also log a warning.
    """

    ERROR = 0
    SKIP = 1
    SKIP_WARN = 2
    PAD = 3
    PAD_WARN = 4


class MaxFieldLengthHandling(Enum):
    """What to do with a CSV field that is longer than `max_field_length`.

    `TREAT_AS_BAD` makes its row a bad instance. `TRUNCATE` shortens the field, and `TRUNCATE_WARN`
    also logs a warning.
    """

    TREAT_AS_BAD = 0
    TRUNCATE = 1
    TRUNCATE_WARN = 2


class ImageFrame(Enum):
    """How images are stored: `NONE` for one in each store, or `RECORDIO` for MXNet's records."""

    NONE = 0
    RECORDIO = 1


@dataclass(slots=True)
class DataReaderParams:
    """The settings that all readers share.

    A reader applies these steps in order: skip, limit, shard, sample, shuffle, batch and decode. It
    copies and validates the settings when it is created.

    Args:
        dataset: The stores, which are read one after another.
        batch_size: The number of instances in an example.
        num_prefetched_examples: The number of examples to prepare ahead. 0 means one for each core.
        num_parallel_reads: The number of decoding threads. 0 means one for each prefetched example.
        last_example_handling: What to do with a short last example.
        bad_example_handling: What to do with an example that has a bad instance.
        warn_bad_instances: Whether to log each bad instance, with its store and position.
        num_instances_to_skip: The number of instances to skip at the start.
        num_instances_to_read: The maximum number of instances to read. None means all.
        shard_index: The shard to read, from 0.
        num_shards: Keeps one instance in every `num_shards`. 0 turns sharding off.
        sample_ratio: Keeps this fraction of every 100 instances. None keeps all.
        shuffle_instances: Whether to draw instances at random from a buffer.
        shuffle_window: The size of that buffer. 0 holds the whole dataset in memory.
        shuffle_seed: The seed of the shuffle. None picks a random one.
        reshuffle_each_epoch: Whether `reset()` gives a new order.
    """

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
    """How numbers in CSV are parsed.

    Args:
        nan_values: The strings that mean NaN in a float column.
        number_base: The base in which integers are written.
    """

    nan_values: Collection[str] = field(default_factory=set)
    number_base: int = 10


@dataclass(slots=True)
class CsvParams:
    """The settings of `CsvReader`.

    Args:
        column_names: Names that replace the header. With neither, columns are numbered from "1".
        name_prefix: Text to put before every name.
        use_columns: The names of the columns to read. Empty means all.
        use_columns_by_index: The positions of the columns to read. A column must pass both filters.
        default_data_type: The type of columns that have no other. None infers it from the first
            row.
        column_types: Types by column name, which take precedence over the other two options.
        column_types_by_index: Types by column position.
        header_row_index: The row that holds the names. None means that there is no header.
        has_single_header: Whether only the first store has a header.
        dedupe_column_names: Whether to rename `X, X` to `X, X_1`, instead of raising `SchemaError`.
        delimiter: The character between fields.
        quote_char: The character that encloses a field.
        comment_char: Lines that start with this character are skipped.
        allow_quoted_new_lines: Whether a quoted field may span lines.
        skip_blank_lines: Whether blank lines are skipped.
        encoding: The text encoding. None follows the byte-order mark, and otherwise means UTF-8.
        max_field_length: The maximum size of a field, in bytes of UTF-8. None means no limit.
        max_field_length_handling: What to do with a longer field.
        max_line_length: A longer row raises `RecordTooLargeError`. None means 64 MiB.
        parser_options: How numbers are parsed. None means the defaults of `ParserParams`.
    """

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
    """The settings of `ImageReader`.

    Args:
        image_frame: Whether each store holds one image or RecordIO records.
        resize: Scales the shorter edge to this length. None keeps the size.
        image_dimensions: The (channels, height, width) of a centre crop, with 1, 3 or 4 channels.
            It is required, and a smaller image is a bad instance.
        to_rgb: Whether the channels are in RGB order instead of BGR.
    """

    image_frame: ImageFrame = ImageFrame.NONE
    resize: int | None = None
    image_dimensions: Sequence[int] | None = None
    to_rgb: bool = False


def check(params: DataReaderParams) -> None:
    """Validates the settings. A reader calls this, since fields can be assigned at any time."""
    stores = params.dataset
    if not isinstance(stores, Sequence) or not all(
        isinstance(store, DataStore) for store in stores
    ):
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
