//! The items of a JSON array, or values that follow one another, as rows.

use memchr::memchr2;

use crate::rows::{Rows, count_lines};

/// Splits a buffer that starts inside the array, before an item. Also returns whether the closing
/// bracket was reached, which then is the last byte that is used.
///
/// Only brackets and strings are followed; the items are checked when they are parsed.
pub fn split(data: &[u8]) -> (Rows, bool) {
    let mut rows = Rows::default();
    while let Some(end) = end_of(&data[rows.used..], b",]") {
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

/// Splits a buffer into the whole values that follow one another in it, passing over commas and
/// colons. Inside an object these are its keys and its values in turn. Also returns whether a
/// closing bracket ended them, which then is the last byte that is used.
pub fn split_values(data: &[u8]) -> (Rows, bool) {
    let mut rows = Rows::default();
    loop {
        let rest = &data[rows.used..];
        let Some(gap) = rest.iter().position(|&byte| !separates(byte)) else {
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
            b'[' | b'{' => end_of(&rest[1..], b"]}").map(|end| end + 2),
            b'"' => string_end(rest, 0).map(|end| end + 1),
            _ => rest
                .iter()
                .position(|&byte| separates(byte) || matches!(byte, b']' | b'}')),
        };
        let Some(length) = length else {
            return (rows, false);
        };
        rows.push(length);
        rows.used += length;
        rows.line_count += count_lines(&rest[..length]);
    }
}

fn separates(byte: u8) -> bool {
    byte.is_ascii_whitespace() || matches!(byte, b',' | b':')
}

/// The place of the first of the two `marks` that is outside all brackets and strings.
#[inline]
fn end_of(text: &[u8], marks: &[u8; 2]) -> Option<usize> {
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

/// The place of the quote that closes the one at `at`.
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
