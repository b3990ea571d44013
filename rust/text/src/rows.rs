//! Finds row boundaries. LF and CRLF end a line, and the dialect determines whether a lone CR does.

use memchr::{memchr, memchr_iter, memchr2, memchr2_iter, memchr3};

use crate::Dialect;
use crate::fields::Fields;

/// The complete rows in a buffer. A row's length includes its line end.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Rows {
    pub starts: Vec<i64>,
    pub lengths: Vec<i64>,
    /// The number of line ends before each row.
    pub lines: Vec<i64>,
    /// The number of bytes consumed. The remaining bytes must start the next buffer.
    pub used: usize,
    /// The number of line ends in the consumed bytes.
    pub line_count: i64,
    /// The number of rows that were skipped because they hold only delimiters and spaces.
    pub empty_rows: usize,
    /// The number of CRs that were kept as data instead of ending a line.
    pub kept_crs: usize,
    pub quotes: Quotes,
}

/// Counts of the ways that quotes are used. They show whether the writer used quotes to enclose
/// fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quotes {
    /// Fields that are properly quoted.
    pub fields: usize,
    /// Properly quoted fields that contain a doubled quote.
    pub escaped: usize,
    /// Quotes inside fields that do not start with one.
    pub inner: usize,
    /// Fields that start with a quote but do not end with a closing quote.
    pub broken: usize,
}

/// Where the text of a row ends, and how many line ends it holds.
struct RowEnd {
    at: usize,
    inner_lines: i64,
}

impl Rows {
    pub(crate) fn push(&mut self, length: usize) {
        self.starts.push(self.used as i64);
        self.lengths.push(length as i64);
        self.lines.push(self.line_count);
    }
}

/// A row is longer than the dialect allows. `line` is the number of line ends before it.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong {
    pub line: i64,
}

/// Splits a buffer that starts at the start of a row. An incomplete row at the end is not consumed,
/// unless this is the `last` buffer.
pub fn split(data: &[u8], dialect: &Dialect, last: bool) -> Result<Rows, TooLong> {
    // Unlike `rows.quotes`, `quotes` includes the current row, which may turn out to be incomplete.
    let (mut rows, mut quotes) = (Rows::default(), Quotes::default());
    for values in [&mut rows.starts, &mut rows.lengths, &mut rows.lines] {
        values.reserve(data.len() / 64);
    }
    while rows.used < data.len() {
        let rest = &data[rows.used..];
        let fits = rest.len() <= dialect.max_line_length;
        let window = &rest[..rest.len().min(dialect.max_line_length.saturating_add(1))];
        let is_comment = !dialect.comment.is_empty() && rest.starts_with(&dialect.comment);
        let (quote, complete) = (dialect.quote.filter(|_| !is_comment), last && fits);
        let mut candidate_end = row_end(window, quote, b'\r', dialect, complete, &mut quotes);
        // The length of the line end, how many of its bytes the row includes, and the CRs kept as
        // data.
        let (mut line_end_length, mut kept_length, mut kept_crs) = (1, 1, 0);
        match candidate_end.as_ref().map(|end| &rest[end.at..]) {
            Some([b'\n', ..]) => {}
            Some([]) => (line_end_length, kept_length) = (0, 0),
            Some([b'\r']) if !last => break,
            Some([b'\r', b'\n', ..]) => (line_end_length, kept_length) = (2, 2),
            Some([b'\r', _, ..]) if !dialect.cr_ends_lines => {
                candidate_end = candidate_end.and_then(|end| {
                    let (end, length, kept, recounted) =
                        resolve_lone_cr(window, end, quote, dialect, complete, rows.quotes)?;
                    // Of a longer line end, such as CR CR LF, the row keeps only the first byte.
                    (line_end_length, kept_length, kept_crs) = (length, length.min(1), kept);
                    quotes = recounted.unwrap_or(quotes);
                    Some(end)
                });
            }
            _ => {}
        }
        let Some(end) = candidate_end else {
            if fits {
                break;
            }
            let line = rows.line_count;
            return Err(TooLong { line });
        };
        let row = &rest[..end.at];
        let is_blank = |&byte: &u8| matches!(byte, b' ' | b'\t') || Some(byte) == dialect.delimiter;
        if dialect.skip_blank_lines && !is_comment && row.iter().all(is_blank) {
            rows.empty_rows += usize::from(
                dialect
                    .delimiter
                    .is_some_and(|delimiter| row.contains(&delimiter)),
            );
        } else if !is_comment {
            rows.push(end.at + kept_length);
            rows.kept_crs += kept_crs;
        }
        rows.used += end.at + line_end_length;
        rows.line_count += 1 + end.inner_lines;
        rows.quotes = quotes;
    }
    Ok(rows)
}

/// Returns the first row, and those that do not directly follow the row before them, on the next
/// line. The starts and the lines of the others follow from the lengths.
pub fn jumps(starts: &[i64], lengths: &[i64], lines: &[i64]) -> Vec<i64> {
    let (mut jumps, mut expected) = (Vec::new(), (-1, -1));
    for (row, ((&start, &length), &line)) in starts.iter().zip(lengths).zip(lines).enumerate() {
        if (start, line) != expected {
            jumps.push(row as i64);
        }
        expected = (start.wrapping_add(length), line.wrapping_add(1));
    }
    jumps
}

/// Computes the start of each row from those of its `jumps`. Returns `None` if they do not fit.
pub fn fill_starts(
    lengths: &[u32],
    jumps: &[i64],
    jump_starts: &[i64],
    starts: &mut [i64],
) -> Option<()> {
    let stops = jumps.iter().skip(1).copied().chain([lengths.len() as i64]);
    for ((&first, stop), &(mut at)) in jumps.iter().zip(stops).zip(jump_starts) {
        let rows = first as usize..stop as usize;
        for (start, &length) in starts
            .get_mut(rows.clone())?
            .iter_mut()
            .zip(lengths.get(rows)?)
        {
            *start = at;
            at = at.wrapping_add(length.into());
        }
    }
    Some(())
}

/// Decides where a row ends when it has a lone CR at `first`. Returns `None` if that needs more
/// text.
///
/// Otherwise returns the row's end, the length of its line end, the number of CRs kept as data and,
/// if the row continues past `first`, the updated quote counts.
#[cold]
fn resolve_lone_cr(
    text: &[u8],
    first: RowEnd,
    quote: Option<u8>,
    dialect: &Dialect,
    complete: bool,
    mut quotes: Quotes,
) -> Option<(RowEnd, usize, usize, Option<Quotes>)> {
    let is_cr = |byte: &&u8| **byte == b'\r';
    let (before, after) = text.split_at(first.at);
    let cr_count = after.iter().take_while(is_cr).count();
    match after.get(cr_count) {
        None => return complete.then_some((first, cr_count, 0, None)),
        Some(b'\n') => return Some((first, cr_count + 1, 0, None)),
        _ => {}
    }
    if let Some(delimiter) = dialect.delimiter.filter(|_| dialect.width > 1) {
        let next =
            memchr3(b'\n', b'\r', delimiter, &after[cr_count..]).map(|at| after[cr_count + at]);
        if next.is_none() && !complete {
            return None;
        }
        let mut fields = Fields::default();
        let has_all_fields =
            fields.split(before, dialect).is_ok() && fields.has_width(dialect.width);
        if before.is_empty() || (has_all_fields && next == Some(delimiter)) {
            return Some((first, cr_count, 0, None));
        }
    }
    let mut end = row_end(text, quote, b'\n', dialect, complete, &mut quotes)?;
    let trailing = text[..end.at].iter().rev().take_while(is_cr).count();
    let length = trailing + usize::from(end.at < text.len());
    end.at -= trailing;
    let kept = text[..end.at].iter().filter(is_cr).count();
    Some((end, length, kept, Some(quotes)))
}

/// Finds the next LF or `cr`, ignoring quotes. If `complete` is set, the end of the text counts
/// too.
fn line_end(text: &[u8], from: usize, cr: u8, complete: bool) -> Option<usize> {
    let offset = memchr2(b'\n', cr, &text[from..]);
    offset
        .map(|at| from + at)
        .or(complete.then_some(text.len()))
}

/// Finds the first LF or `cr` outside quotes. Returns `None` if that needs more text.
///
/// A quoted field may contain line ends only if its closing quote is at the end of a field. A stray
/// quote therefore affects only its own row.
#[inline(always)]
fn row_end(
    text: &[u8],
    quote: Option<u8>,
    cr: u8,
    dialect: &Dialect,
    complete: bool,
    quotes: &mut Quotes,
) -> Option<RowEnd> {
    let (mut at, mut inner_lines) = (0, 0);
    let at = loop {
        let Some(quote) = quote.filter(|_| dialect.quoted_newlines) else {
            break line_end(text, 0, cr, complete)?;
        };
        let Some(offset) = memchr3(b'\n', cr, quote, &text[at..]) else {
            break complete.then_some(text.len())?;
        };
        at += offset;
        if text[at] != quote {
            break at;
        }
        let mut before = text[..at].iter().rev();
        let previous = before.find(|&&byte| !(dialect.trim && is_padding(byte, dialect)));
        if previous.is_some_and(|&byte| Some(byte) != dialect.delimiter) {
            quotes.inner += 1;
            at += 1;
            continue;
        }
        let mut close = memchr(quote, &text[at + 1..]).map(|length| at + 1 + length);
        let doubled = close.filter(|&close| text.get(close + 1) == Some(&quote));
        if let Some(doubled) = doubled {
            close = closing_quote(text, doubled + 2, quote);
        }
        let next = close.and_then(|close| text.get(skip_padding(text, close + 1, dialect)));
        if next.is_none() && !complete {
            return None;
        }
        let ends_field = next
            .is_none_or(|&byte| matches!(byte, b'\n' | b'\r') || Some(byte) == dialect.delimiter);
        let Some(close) = close.filter(|_| ends_field) else {
            quotes.broken += 1;
            break line_end(text, at, cr, complete)?;
        };
        quotes.fields += 1;
        quotes.escaped += usize::from(doubled.is_some());
        inner_lines += match dialect.cr_ends_lines {
            true => count_lines(&text[at..close]),
            // `count` is slower on short text.
            false => memchr_iter(b'\n', &text[at..close]).fold(0, |count, _| count + 1),
        };
        at = close + 1;
    };
    Some(RowEnd { at, inner_lines })
}

/// Returns the offset of the first quote at or after `at` that is not doubled.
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

/// Whether a row seems to be several rows joined by stray quotes: it spans several lines, and each
/// would have `width` fields if the quotes were ignored.
///
/// A line in which every comma or semicolon is followed by a space is taken to be prose instead.
pub fn looks_like_joined_rows(row: &[u8], dialect: &Dialect, width: usize) -> bool {
    let Some(delimiter) = dialect.delimiter else {
        return false;
    };
    let may_be_prose = matches!(delimiter, b',' | b';') && !dialect.trim;
    let (mut rest, mut lines, mut has_extra_delimiters) = (strip_line_end(row), 0, false);
    while !rest.is_empty() {
        let end = line_end(rest, 0, b'\r', true).unwrap_or(rest.len());
        let line = &rest[..end];
        rest = rest.get(end + 1..).unwrap_or_default();
        if line.is_empty() {
            continue;
        }
        let (mut delimiters, mut followed_by_space) = (0, 0);
        for at in memchr_iter(delimiter, line) {
            delimiters += 1;
            followed_by_space += usize::from(line.get(at + 1) == Some(&b' '));
        }
        // The first and the last line may have quoted fields of their own, with delimiters.
        let is_first_or_last = lines == 0 || rest.is_empty();
        let fits = delimiters + 1 == width || (is_first_or_last && delimiters >= width);
        if !fits || (may_be_prose && followed_by_space == delimiters) {
            return false;
        }
        has_extra_delimiters |= delimiters + 1 != width;
        lines += 1;
    }
    lines > 1 + usize::from(has_extra_delimiters)
}

/// Whether a row equals `text`, ignoring its line end and the byte-order mark that concatenating
/// files leaves behind.
#[inline]
pub fn repeats(row: &[u8], text: &[u8]) -> bool {
    strip_line_end(row.strip_prefix("\u{feff}".as_bytes()).unwrap_or(row)) == text
}

/// Returns a row without its line end.
pub fn strip_line_end(row: &[u8]) -> &[u8] {
    let row = row.strip_suffix(b"\n").unwrap_or(row);
    row.strip_suffix(b"\r").unwrap_or(row)
}
