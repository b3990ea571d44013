"""MLIO's exceptions and its logger."""

import logging
from enum import Enum

from stoker.errors import StokerError

log = logging.getLogger("mlio")


class LogLevel(Enum):
    OFF = logging.CRITICAL + 1
    WARNING = logging.WARNING
    INFO = logging.INFO
    DEBUG = logging.DEBUG


def set_log_level(lvl: LogLevel) -> None:
    log.setLevel(lvl.value)


class MLIOError(StokerError, RuntimeError):
    """The base of the errors below."""


class NotSupportedError(MLIOError):
    """A store, a stream or a reader cannot do what was asked."""


class StreamError(MLIOError):
    """A stream cannot be read."""


class InflateError(StreamError):
    """A stream cannot be decompressed."""


class RecordError(MLIOError):
    """A stream cannot be cut into records."""


class CorruptRecordError(RecordError):
    """A record is damaged or cut short."""


class CorruptHeaderError(CorruptRecordError):
    """A record does not start as it should."""


class CorruptFooterError(CorruptRecordError):
    """A record does not end as it should."""


class RecordTooLargeError(RecordError):
    """A line is longer than its limit."""


class DataReaderError(MLIOError):
    """A dataset cannot be read."""


class SchemaError(DataReaderError):
    """The names, types and shapes of a dataset cannot be settled."""


class InvalidInstanceError(DataReaderError):
    """An instance does not fit the schema."""
