//! Parsers for text formats, on buffers of UTF-8. `rows` finds row boundaries, `survey` collects
//! statistics for CSV type inference, `table` parses CSV into arrays, and `json` infers and parses
//! JSON.

pub mod fields;
pub mod floats;
pub mod json;
pub mod number;
pub mod rows;
pub mod simd;
pub mod survey;
pub mod table;
pub mod time;

/// How rows, fields and numbers are written. Plain lines have no delimiter and no quote.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub delimiter: Option<u8>,
    pub quote: Option<u8>,
    /// Lines that start with this prefix are skipped. An empty prefix disables comments.
    pub comment: Vec<u8>,
    pub quoted_newlines: bool,
    /// Whether every CR ends a line, as LF and CRLF do.
    pub cr_ends_lines: bool,
    /// If `cr_ends_lines` is false, a lone CR still ends a row that has this many fields, provided
    /// that more fields follow it. A width below 2 disables this rule.
    pub width: usize,
    pub skip_blank_lines: bool,
    /// Whether spaces around a field, outside its quotes, are removed.
    pub trim: bool,
    pub max_line_length: usize,
    pub max_field_length: usize,
    /// Whether a field over `max_field_length` is truncated instead of being an error.
    pub truncate: bool,
    pub decimal: u8,
    /// The thousands separator. It is empty if there is none.
    pub thousands: Vec<u8>,
    /// The radix of integers, from 2 to 36.
    pub base: u32,
    /// The cell values that mean null.
    pub missing: Vec<Vec<u8>>,
    /// Whether the `missing` values apply to text columns too.
    pub missing_text: bool,
}

impl Dialect {
    fn is_missing(&self, cell: &[u8]) -> bool {
        self.missing.iter().any(|marker| marker == cell)
    }

    /// Whether plain decimals can take the fast path: the radix is 10, and no null marker has
    /// digits.
    fn allows_fast_decimals(&self) -> bool {
        let is_number = |marker: &Vec<u8>| marker.iter().any(u8::is_ascii_digit);
        self.base == 10 && !self.missing.iter().any(is_number)
    }
}
