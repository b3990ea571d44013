//! Splits a JSON array, or a sequence of JSON values, into rows.

use memchr::memchr2;

use crate::rows::{Rows, count_lines};

/// Splits a buffer that starts inside an array, before an item. Also returns whether the closing
/// bracket was reached. If so, it is the last byte counted in `used`.
///
/// Only brackets and strings are tracked here. The items are validated when they are parsed.
pub fn split(data: &[u8]) -> (Rows, bool) {
    let mut rows = Rows::default();
    while let Some(end) = find_top_level(&data[rows.used..], b",]") {
        let piece = &data[rows.used..][..=end];
        let item = piece[..end].trim_ascii_start();
        let (space, rest) = piece.split_at(end - item.len());
        rows.used += space.len();
        rows.line_count += count_lines(space);
        if !item.is_empty() {
            rows.push(item.len());
        }
        rows.used += rest.len();
        rows.line_count += count_lines(rest);
        if piece[end] == b']' {
            return (rows, true);
        }
    }
    (rows, false)
}

/// Splits a buffer into consecutive complete values, skipping commas and colons. Inside an object,
/// the values alternate between keys and their values. Also returns whether a closing bracket was
/// reached. If so, it is the last byte counted in `used`.
pub fn split_values(data: &[u8]) -> (Rows, bool) {
    let mut rows = Rows::default();
    loop {
        let rest = &data[rows.used..];
        let Some(gap) = rest.iter().position(|&byte| !is_separator(byte)) else {
            return (rows, false);
        };
        rows.used += gap;
        rows.line_count += count_lines(&rest[..gap]);
        let rest = &rest[gap..];
        let length = match rest[0] {
            b']' | b'}' => {
                rows.used += 1;
                return (rows, true);
            }
            b'[' | b'{' => find_top_level(&rest[1..], b"]}").map(|end| end + 2),
            b'"' => string_end(rest, 0).map(|end| end + 1),
            _ => rest
                .iter()
                .position(|&byte| is_separator(byte) || matches!(byte, b']' | b'}')),
        };
        let Some(length) = length else {
            return (rows, false);
        };
        rows.push(length);
        rows.used += length;
        rows.line_count += count_lines(&rest[..length]);
    }
}

fn is_separator(byte: u8) -> bool {
    byte.is_ascii_whitespace() || matches!(byte, b',' | b':')
}

/// Returns the offset of the first of the two `marks` that is outside all brackets and strings.
#[inline]
fn find_top_level(text: &[u8], marks: &[u8; 2]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        match *text.get(at)? {
            byte if depth == 0 && marks.contains(&byte) => return Some(at),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => at = string_end(text, at)?,
            _ => {}
        }
        at += 1;
    }
}

/// Returns the offset of the quote that closes the string opened at `at`.
#[inline]
fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += 1 + memchr2(b'"', b'\\', text.get(at + 1..)?)?;
        if text[at] == b'"' {
            return Some(at);
        }
        at += 1;
    }
}
