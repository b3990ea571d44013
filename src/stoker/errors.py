"""Stoker's exceptions, and the wording that several layers share."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from typing import Any


class StokerError(Exception):
    """The base of every error that Stoker raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def add_note(self, note: str) -> None:
        super().add_note(printable(note))


class DataError(StokerError, ValueError):
    """A file or a record is damaged, or past a stated limit."""


class StorageError(StokerError, OSError):
    """Bytes could not be read or stored. `on_error` never skips this."""


class SourceNotFoundError(StorageError, FileNotFoundError):
    """A path, pattern or URL names no file."""


class OptionError(StokerError, ValueError, TypeError):
    """An argument is unknown, or its value cannot be used."""


class SplitError(OptionError):
    """A source has several splits, and none was named."""

    def __init__(self, place: str, splits: Iterable[str], remedy: str = "") -> None:
        self.splits = list(splits)
        super().__init__(place, self.splits, remedy)

    def __str__(self) -> str:
        place, splits, remedy = self.args
        return printable(
            f"{place} holds the splits {', '.join(splits)}. Pass split= with one of them{remedy}."
        )


class FieldError(StokerError, KeyError, ValueError):
    """A name is not one of the dataset's fields."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self))  # KeyError would put the message in quotes.


class StateError(StokerError, ValueError):
    """A saved state does not belong to this data or this version."""


class MissingExtraError(StokerError, ImportError):
    """An optional dependency is not installed."""


def printable(text: str) -> str:
    """Text in which names from a dataset cannot steer a terminal. Line feeds are kept."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _escape(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (escaped := printable(message)) != message:
        record.msg, record.args = escaped, ()
    return True


logging.getLogger("stoker").addFilter(_escape)
logging.getLogger("mlio").addFilter(_escape)


def unknown_message(kind: str, name: object, valid: Iterable[object], limit: int = 40) -> str:
    """A one-line complaint about a mistyped name, with the near match and the valid ones."""
    names = [str(choice) for choice in valid]
    folded = {choice.casefold(): choice for choice in names}
    near = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(names[:limit]) or 'none'}{more}."


def check_choice(option: str, value: object, valid: Iterable[object]) -> None:
    """Refuses a `value` that is not among the `valid` ones."""
    choices = list(valid)
    if value not in choices:
        raise OptionError(unknown_message(option, value, choices))


def check_count(option: str, value: Any, least: int = 1) -> int:
    """`value` as an int; refuses anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install it, or install Stoker with its {extra!r} extra."
        ) from error
