//! The items of a file that is one JSON array, as rows.

use memchr::memchr2;

use crate::rows::{Rows, count_lines};

/// Splits a buffer that starts inside the array, before an item. Also returns whether the closing
/// bracket was reached, which then is the last byte that is used.
///
/// Only brackets and strings are followed; the items are checked when they are parsed.
pub fn split(data: &[u8]) -> (Rows, bool) {
    let mut rows = Rows::default();
    while let Some(end) = item_end(&data[rows.used..]) {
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

/// The place of the comma or bracket that follows the first item.
fn item_end(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        match *text.get(at)? {
            b',' | b']' if depth == 0 => return Some(at),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => loop {
                at += 1 + memchr2(b'"', b'\\', text.get(at + 1..)?)?;
                if text[at] == b'"' {
                    break;
                }
                at += 1;
            },
            _ => {}
        }
        at += 1;
    }
}
