//! Finds lists of numbers in the buffers of Arrow arrays and token files.
//!
//! Each function returns a row's first item and its number of items, or `None` if it is damaged.

fn integer(data: &[u8], offset: i64, width: usize) -> Option<i64> {
    let data = data.get(usize::try_from(offset).ok()?..)?;
    Some(match width {
        4 => i32::from_le_bytes(*data.first_chunk()?).into(),
        _ => i64::from_le_bytes(*data.first_chunk()?),
    })
}

/// Looks a row up in Arrow's offsets, of `width` bytes each.
pub fn in_offsets(offsets: &[u8], width: usize, row: i64) -> Option<(i64, i64)> {
    let offset = |row: i64| integer(offsets, row.checked_mul(width as i64)?, width);
    let start = offset(row)?;
    Some((start, offset(row + 1)?.checked_sub(start)?))
}

/// A file of `count` tokens after `header` others. Row 0 starts at token `origin`, which can be
/// negative, and each row starts `stride` after the one before.
pub fn in_stream(
    [header, count, origin, stride, length]: [i64; 5],
    row: i64,
) -> Option<(i64, i64)> {
    let start = origin.checked_add(row.checked_mul(stride)?)?;
    let stop = start.checked_add(length)?.min(count);
    Some((header.checked_add(start.max(0))?, stop - start.max(0)))
}

/// Looks a row up in the arrays of a Megatron index, which `stoker.formats.tokens.megatron` describes.
///
/// The first rows are its `documents`, which have `grouped` of its `count` sequences. Each other
/// sequence is a row. The `.bin` file has `bytes` bytes, and `size` for each token.
pub fn in_megatron(
    arrays: &[u8],
    [count, documents, grouped, bytes, size]: [i64; 5],
    row: i64,
) -> Option<(i64, i64)> {
    let first_sequence = |row: i64| match row < documents {
        true => integer(arrays, 12 * count + 8 * row, 8),
        false => Some(row - documents + grouped),
    };
    let offset = |sequence: i64| match sequence < count {
        true => integer(arrays, 4 * count + 8 * sequence, 8),
        false => Some(bytes),
    };
    let (first, stop) = (first_sequence(row)?, first_sequence(row + 1)?);
    (0 <= first && first <= stop && stop <= count).then_some(())?;
    let (start, end) = (offset(first)?, offset(stop)?);
    (0 <= start && start <= end && end <= bytes && (start | end) % size == 0).then_some(())?;
    // The offsets must agree with the stored lengths of the first and the last sequence.
    for sequence in [first, stop - 1].into_iter().filter(|_| first < stop) {
        let stored = integer(arrays, 4 * sequence, 4)? * size;
        (offset(sequence)?.checked_add(stored)? == offset(sequence + 1)?).then_some(())?;
    }
    Some((start / size, (end - start) / size))
}
