//! Where rows start and end. LF, CRLF and CR all end a line.

use memchr::{memchr, memchr_iter, memchr2, memchr2_iter, memchr3};

use crate::Dialect;

/// The whole rows of a buffer. A row's length includes its line end.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Rows {
    pub starts: Vec<i64>,
    pub lengths: Vec<i64>,
    /// The number of line ends before each row.
    pub lines: Vec<i64>,
    /// The bytes that are dealt with. The rest must start the next buffer.
    pub used: usize,
    /// The line ends in those bytes.
    pub line_count: i64,
    /// The rows that were left out because they hold nothing but delimiters.
    pub bare: usize,
}

impl Rows {
    pub(crate) fn push(&mut self, length: usize) {
        self.starts.push(self.used as i64);
        self.lengths.push(length as i64);
        self.lines.push(self.line_count);
    }
}

/// The row after `line` line ends is longer than the dialect allows.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong {
    pub line: i64,
}

/// Splits a buffer that starts with a row. Unless it is the `last`, an unfinished row is left.
pub fn split(data: &[u8], dialect: &Dialect, last: bool) -> Result<Rows, TooLong> {
    let mut rows = Rows::default();
    while rows.used < data.len() {
        let rest = &data[rows.used..];
        let fits = rest.len() <= dialect.max_line_length;
        let window = &rest[..rest.len().min(dialect.max_line_length.saturating_add(1))];
        let comment = !dialect.comment.is_empty() && rest.starts_with(&dialect.comment);
        let found = match dialect.quote {
            Some(quote) if dialect.quoted_newlines && !comment => {
                quoted_row_end(window, quote, dialect, last && fits)
            }
            _ => line_end(window, 0, last && fits).map(|end| (end, 0)),
        };
        let Some((end, inner_lines)) = found else {
            if fits {
                break;
            }
            let line = rows.line_count;
            return Err(TooLong { line });
        };
        let length = match rest[end..] {
            [] => end,
            [b'\r'] if !last => break,
            [b'\r', b'\n', ..] => end + 2,
            _ => end + 1,
        };
        let row = &rest[..end];
        let is_filler =
            |&byte: &u8| matches!(byte, b' ' | b'\t') || Some(byte) == dialect.delimiter;
        if dialect.skip_blank_lines && !comment && row.iter().all(is_filler) {
            rows.bare += usize::from(dialect.delimiter.is_some_and(|mark| row.contains(&mark)));
        } else if !comment {
            rows.push(length);
        }
        rows.used += length;
        rows.line_count += 1 + inner_lines;
    }
    Ok(rows)
}

fn line_end(text: &[u8], from: usize, complete: bool) -> Option<usize> {
    let found = memchr2(b'\n', b'\r', &text[from..]);
    found.map(|at| from + at).or(complete.then_some(text.len()))
}

/// Where a row ends, and how many line ends it holds; `None` if that needs more text.
///
/// A quote that is not closed at the end of a field holds no line end, so that a stray one
/// spoils its own row and no other.
fn quoted_row_end(
    text: &[u8],
    quote: u8,
    dialect: &Dialect,
    complete: bool,
) -> Option<(usize, i64)> {
    let (mut at, mut lines) = (0, 0);
    loop {
        let Some(found) = memchr3(b'\n', b'\r', quote, &text[at..]) else {
            return complete.then_some((text.len(), lines));
        };
        at += found;
        if text[at] != quote {
            return Some((at, lines));
        }
        let mut before = text[..at].iter().rev();
        let previous = before.find(|&&byte| !(dialect.trim && is_padding(byte, dialect)));
        if previous.is_some_and(|&byte| Some(byte) != dialect.delimiter) {
            at += 1;
            continue;
        }
        let close = closing_quote(text, at + 1, quote);
        let next = close.and_then(|close| text.get(skip_padding(text, close + 1, dialect)));
        if next.is_none() && !complete {
            return None;
        }
        let ends_field = next
            .is_none_or(|&byte| matches!(byte, b'\n' | b'\r') || Some(byte) == dialect.delimiter);
        match close {
            Some(close) if ends_field => {
                lines += count_lines(&text[at..close]);
                at = close + 1;
            }
            _ => return line_end(text, at, complete).map(|end| (end, lines)),
        }
    }
}

/// The first quote from `at` on that is not doubled.
pub(crate) fn closing_quote(text: &[u8], mut at: usize, quote: u8) -> Option<usize> {
    loop {
        at += memchr(quote, &text[at..])?;
        if text.get(at + 1) != Some(&quote) {
            return Some(at);
        }
        at += 2;
    }
}

pub(crate) fn is_padding(byte: u8, dialect: &Dialect) -> bool {
    byte == b' ' && dialect.delimiter != Some(b' ')
}

pub(crate) fn skip_padding(text: &[u8], from: usize, dialect: &Dialect) -> usize {
    let padding = text[from..]
        .iter()
        .take_while(|&&byte| is_padding(byte, dialect));
    from + padding.count()
}

pub(crate) fn count_lines(text: &[u8]) -> i64 {
    let ends = memchr2_iter(b'\n', b'\r', text);
    ends.filter(|&at| !text[at..].starts_with(b"\r\n")).count() as i64
}

/// Whether a row spans lines that would each be a row of `width` fields if it had no quotes.
///
/// Prose has commas and semicolons too, but with a space after each.
pub fn joins_rows(row: &[u8], dialect: &Dialect, width: usize) -> bool {
    let Some(mark) = dialect.delimiter else {
        return false;
    };
    let may_be_prose = matches!(mark, b',' | b';') && !dialect.trim;
    let (mut rest, mut lines, mut uneven) = (content(row), 0, false);
    while !rest.is_empty() {
        let end = line_end(rest, 0, true).unwrap_or(rest.len());
        let line = &rest[..end];
        rest = rest.get(end + 1..).unwrap_or_default();
        if line.is_empty() {
            continue;
        }
        let (mut marks, mut spaced) = (0, 0);
        for at in memchr_iter(mark, line) {
            marks += 1;
            spaced += usize::from(line.get(at + 1) == Some(&b' '));
        }
        // The first and the last line may have quoted fields of their own, with delimiters.
        let outer = lines == 0 || rest.is_empty();
        let fits = marks + 1 == width || (outer && marks >= width);
        if !fits || (may_be_prose && spaced == marks) {
            return false;
        }
        uneven |= marks + 1 != width;
        lines += 1;
    }
    lines > 1 + usize::from(uneven)
}

/// A row without its line end.
pub fn content(row: &[u8]) -> &[u8] {
    let row = row.strip_suffix(b"\n").unwrap_or(row);
    row.strip_suffix(b"\r").unwrap_or(row)
}
