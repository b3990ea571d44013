"""Stoker's exceptions, and the argument checks and messages that several layers share."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from typing import Any, Self


class StokerError(Exception):
    """The base class of every error that Stoker raises deliberately.

    The message names the file, the record and the field, where these apply. Control characters
    in it are escaped, so it is safe to print.

    Example:
        >>> try:
        ...     stoker.open({"label": [0, 1]}).select_columns("lable")
        ... except stoker.StokerError as error:
        ...     print(error)
        Unknown field 'lable'. Did you mean 'label'? Valid: label.
    """

    def __str__(self) -> str:
        return printable(super().__str__())

    def add_note(self, note: str) -> None:
        """Adds a note to the traceback, with its control characters escaped."""
        super().add_note(printable(note))


class DataError(StokerError, ValueError):
    """A file or a record is damaged, or exceeds a documented limit.

    This is also a `ValueError`. A loader's `on_error` option can skip or replace the rows that
    raise it.

    Example:
        >>> data = stoker.open({"jpg": [b"not an image"]}).decode(jpg=stoker.Image())
        >>> try:
        ...     data[0]
        ... except stoker.DataError as error:
        ...     print(str(error).partition(":")[0])
        row 0, field 'jpg'
    """


class StorageError(StokerError, OSError):
    """A file is missing, unreadable or has changed, or the cache cannot be written.

    This is also an `OSError`. A loader's `on_error` option never skips it, because the data
    itself may be intact.

    Example:
        >>> try:
        ...     stoker.open("no-such-file.tar")
        ... except stoker.StorageError as error:
        ...     print(isinstance(error, FileNotFoundError))
        True
    """

    # The `Files.label` of the file that could not be read, if the error concerns one file.
    file_label: str | None = None

    def in_file(self, label: str) -> Self:
        """Records which file could not be read, and returns this error."""
        self.file_label = label
        return self


class SourceNotFoundError(StorageError, FileNotFoundError):
    """A path, pattern or URL matches no file."""


class OptionError(StokerError, ValueError, TypeError):
    """An argument is unknown, or its value cannot be used."""


class SplitError(OptionError):
    """A source has several splits, and the caller did not choose one."""

    def __init__(self, location: str, splits: Iterable[str], remedy: str = "") -> None:
        self.splits = list(splits)
        super().__init__(location, self.splits, remedy)

    def __str__(self) -> str:
        location, splits, remedy = self.args
        return printable(
            f"{location} holds the splits {', '.join(splits)}. "
            f"Pass split= with one of them{remedy}."
        )


class FieldError(StokerError, KeyError, ValueError):
    """A name is not one of the dataset's fields."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self))  # KeyError would put the message in quotes.


class StateError(StokerError, ValueError):
    """A loader's saved state belongs to other data, or was written by a later release.

    This is also a `ValueError`.

    Example:
        >>> state = stoker.Loader(stoker.open({"x": [1, 2, 3]}), 2).state_dict()
        >>> try:
        ...     stoker.Loader(stoker.open({"x": [4, 5]}), 2).load_state_dict(state)
        ... except stoker.StateError:
        ...     print("The state belongs to other data.")
        The state belongs to other data.
    """


class MissingExtraError(StokerError, ImportError):
    """An optional dependency is not installed."""


def printable(text: str) -> str:
    """Escapes control characters other than line feeds, so that text is safe in a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (escaped := printable(message)) != message:
        record.msg, record.args = escaped, ()
    return True


logging.getLogger("stoker").addFilter(_escape_log_record)
logging.getLogger("mlio").addFilter(_escape_log_record)


def unknown_message(kind: str, name: object, valid: Iterable[object], limit: int = 40) -> str:
    """Returns the message for an unknown name, with the closest match and the valid names."""
    names = [str(choice) for choice in valid]
    by_casefold = {choice.casefold(): choice for choice in names}
    closest = difflib.get_close_matches(str(name).casefold(), by_casefold, n=1)
    hint = f" Did you mean {by_casefold[closest[0]]!r}?" if closest else ""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(names[:limit]) or 'none'}{more}."


def check_choice(option: str, value: object, valid: Iterable[object]) -> None:
    """Raises `OptionError` if `value` is not one of the `valid` choices."""
    choices = list(valid)
    if value not in choices:
        raise OptionError(unknown_message(option, value, choices))


def check_count(option: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises `OptionError` if it is not an integer or too small."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise OptionError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency. If it is missing, the error names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install it, or install Stoker with its {extra!r} extra."
        ) from error
