"""Reads the headers of Parquet pages, which pyarrow does not expose."""

from collections.abc import Iterator
from typing import Any, NamedTuple

# The size of a read, which can cover several small pages. A header with statistics may need more.
_READ_BYTES = 4 << 10
_MAX_HEADER_BYTES = 16 << 20
# For each type of page with values: the id of the header field that describes it, and the id of
# the encoding within that field.
_VALUE_HEADERS = {0: (5, 2), 2: (7, 2), 3: (8, 4)}
_DICTIONARY = 2
_PAGE_TYPES = range(4)  # Data, index, dictionary, and data of version 2.
_MAX_DEPTH = 8
# Type codes of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I64, _BINARY, _STRUCT = 1, 2, 3, 6, 8, 12


class Page(NamedTuple):
    """What a page's header says."""

    is_dictionary: bool
    values: int
    encoding: int
    size: int  # Its bytes once decompressed.
    start: int  # The offsets of its stored bytes in the file.
    stop: int


def first_page_offset(chunk: Any) -> int:
    return min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)


def read_pages(stream: Any, size: int, offset: int) -> Iterator[Page]:
    """Yields the pages from an offset on, until the data is no longer a page."""
    window, window_start = b"", offset
    while 0 < offset < size:
        try:
            header, header_end = _read_struct(window, offset - window_start)
            # Fields 1 to 3 of a page header are the page's type, size and stored size.
            # Field 1 of the nested header is the number of values.
            page_type, page_size, length = header[1], header[2], header[3]
            count = encoding = 0
            if page_type in _VALUE_HEADERS:
                field, encoding_field = _VALUE_HEADERS[page_type]
                count, encoding = header[field][1], header[field].get(encoding_field, 0)
            if page_type not in _PAGE_TYPES or min(length, count, page_size) < 0:
                return
        except IndexError:
            available = max(window_start + len(window) - offset, 0)
            if available >= _MAX_HEADER_BYTES:
                return
            stream.seek(offset)
            window, window_start = stream.read(max(_READ_BYTES, 4 * available)), offset
            if len(window) <= available:
                return
        except (ValueError, KeyError, TypeError, AttributeError):
            return
        else:
            offset = window_start + header_end + length
            yield Page(
                page_type == _DICTIONARY, count, encoding, page_size, offset - length, offset
            )


def _read_struct(data: bytes, offset: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """Parses a Thrift struct. Returns its integers and nested structs by field id, and its end."""
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := data[offset]:
        # The low four bits are the type. The high four are the increase in the field's id, or 0 if
        # the id follows as a number of its own.
        type_code, field_id, offset = field_header & 15, field_id + (field_header >> 4), offset + 1
        if field_header < 16:
            field_id, offset = _read_varint(data, offset)
            field_id >>= 1
        if type_code == _STRUCT and depth < _MAX_DEPTH:
            fields[field_id], offset = _read_struct(data, offset, depth + 1)
        elif _BYTE < type_code <= _I64:
            value, offset = _read_varint(data, offset)
            fields[field_id] = (value >> 1) ^ -(value & 1)  # Undo the zigzag encoding.
        elif type_code == _BINARY:
            offset = sum(_read_varint(data, offset))  # Skip the length and that many bytes.
        elif type_code not in (_TRUE, _FALSE):
            raise ValueError("no page header has such a field")
    return fields, offset + 1


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Returns an unsigned integer stored in groups of seven bits, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("a number is too long")
