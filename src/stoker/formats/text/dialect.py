"""The syntax of a delimited text file: its delimiter, quotes, line ends and number format."""

from __future__ import annotations

from dataclasses import dataclass

from stoker import _native
from stoker.errors import OptionError, check_count

MAX_LINE_LENGTH = 64 << 20
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The syntax of a file. The defaults follow RFC 4180, and lengths are in bytes of UTF-8.

    The Rust extension reads these fields by name (see rust/python/src/csv.rs).
    """

    delimiter: str | None = ","
    quote: str | None = '"'
    comment: str | None = None
    quoted_newlines: bool = True
    cr_ends_lines: bool = True
    # The expected number of fields. Even if `cr_ends_lines` is false, a CR ends a row that already
    # has this many fields when more fields follow it.
    width: int = 0
    skip_blank_lines: bool = True
    trim: bool = False
    max_line_length: int = MAX_LINE_LENGTH
    max_field_length: int | None = None
    truncate: bool = False
    decimal: str = "."
    thousands: str | None = None
    base: int = 10
    missing: tuple[str, ...] = MISSING
    missing_text: bool = False  # Whether the `missing` markers count in text columns too.

    def __post_init__(self) -> None:
        for name in ("delimiter", "quote"):
            value = getattr(self, name)
            is_one_character = isinstance(value, str) and len(value) == 1 and value.isascii()
            if value is not None and (not is_one_character or value in "\r\n"):
                raise OptionError(f"{name} must be one ASCII character, not {value!r}.")
        if self.quote is not None and self.quote in (self.delimiter, " "):
            raise OptionError(f"quote={self.quote!r} is the delimiter or a space. Choose another.")
        if not isinstance(self.comment, str | None):
            raise OptionError(f"comment must be a string or None, not {self.comment!r}.")
        if self.decimal not in (".", ","):
            raise OptionError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.thousands not in {None, ".", ",", " ", "'", "_"} - {self.decimal}:
            raise OptionError(
                f"thousands must be one of . , ' _ or a space, and differ from decimal="
                f"{self.decimal!r}; it is {self.thousands!r}."
            )
        for name in ("quoted_newlines", "skip_blank_lines", "trim", "truncate"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if check_count("base", self.base, 2) > 36:
            raise OptionError(f"base must be from 2 to 36, not {self.base}.")
        if check_count("max_line_length", self.max_line_length) > 1 << 31:
            raise OptionError("max_line_length cannot be more than 2 GiB.")
        if self.max_field_length is not None:
            check_count("max_field_length", self.max_field_length)
        object.__setattr__(self, "missing", tuple(str(value).strip() for value in self.missing))

    @classmethod
    def of_lines(cls, skip_blank_lines: bool, max_line_length: int = MAX_LINE_LENGTH) -> Dialect:
        """Returns a dialect in which each line is a row that is not split into fields."""
        return cls(
            delimiter=None,
            quote=None,
            skip_blank_lines=skip_blank_lines,
            max_line_length=max_line_length,
        )

    def fields(self, row: bytes) -> list[bytes] | None:
        """Splits one row into unquoted fields. Returns None if its quotes are malformed."""
        return _native.split_fields(row, self)
