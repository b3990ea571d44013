"""MLIO's exceptions and its logger."""

import logging
from enum import Enum

from stoker.errors import StokerError

log = logging.getLogger("mlio")


class LogLevel(Enum):
    """The levels that `set_log_level` accepts."""

    OFF = logging.CRITICAL + 1
    WARNING = logging.WARNING
    INFO = logging.INFO
    DEBUG = logging.DEBUG


def set_log_level(lvl: LogLevel) -> None:
    """Sets the level of the logger `mlio`.

    Args:
        lvl: The lowest level of message to log.
    """
    log.setLevel(lvl.value)


class MLIOError(StokerError, RuntimeError):
    """The base class of MLIO's errors."""


class NotSupportedError(MLIOError):
    """A store, a stream or a reader does not support the operation."""


class StreamError(MLIOError):
    """A stream cannot be read."""


class InflateError(StreamError):
    """A stream cannot be decompressed."""


class RecordError(MLIOError):
    """A stream cannot be split into records."""


class CorruptRecordError(RecordError):
    """A record is damaged or truncated."""


class CorruptHeaderError(CorruptRecordError):
    """The header of a record is damaged."""


class CorruptFooterError(CorruptRecordError):
    """The footer of a record is damaged or missing."""


class RecordTooLargeError(RecordError):
    """A line is longer than its limit."""


class DataReaderError(MLIOError):
    """A dataset cannot be read."""


class SchemaError(DataReaderError):
    """The names, types and shapes of a dataset cannot be determined."""


class InvalidInstanceError(DataReaderError):
    """An instance does not fit the schema."""
