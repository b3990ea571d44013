//! Text formats, on plain buffers of UTF-8: `rows` finds rows, `survey` learns what CSV columns
//! hold, `table` parses them into arrays, and `json` does both for JSON values.

pub mod fields;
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
    /// Lines that start with this are left out; none are if it is empty.
    pub comment: Vec<u8>,
    pub quoted_newlines: bool,
    /// Whether every CR ends a line, as LF and CRLF do.
    pub cr_ends_lines: bool,
    /// Otherwise, a CR still ends a row that has this many fields, if more fields follow it.
    /// Below 2, it never does.
    pub width: usize,
    pub skip_blank_lines: bool,
    /// Whether spaces around a field, outside its quotes, are left out.
    pub trim: bool,
    pub max_line_length: usize,
    pub max_field_length: usize,
    /// Whether a longer field is cut, rather than a fault.
    pub truncate: bool,
    pub decimal: u8,
    /// The mark between groups of three digits, if it is not empty.
    pub thousands: Vec<u8>,
    /// The base of whole numbers, from 2 to 36.
    pub base: u32,
    /// Cells that stand for no value.
    pub missing: Vec<Vec<u8>>,
    /// Whether they do so in text columns too.
    pub missing_text: bool,
}

impl Dialect {
    fn is_missing(&self, cell: &[u8]) -> bool {
        self.missing.iter().any(|marker| marker == cell)
    }

    /// Whether a plain decimal always means what it says, so that nothing else need be tried.
    fn plain_decimals(&self) -> bool {
        let is_number = |marker: &Vec<u8>| marker.iter().any(u8::is_ascii_digit);
        self.base == 10 && !self.missing.iter().any(is_number)
    }
}
