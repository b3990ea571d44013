//! Files of decoded rows, from which any row can be read and verified on its own.
//!
//! A file holds one record for each row. Then come the offset of each record and the end of the
//! last, as little-endian u64. A record holds the row's part of each of the table's buffers, and
//! ends with a checksum that also covers the file's name and the row's number.
//!
//! A part is a series of pieces. A piece starts with a varint of four times its length plus its
//! kind. A part ends with a piece of the kind `LAST` or `ONES`.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use twox_hash::XxHash3_64;

use crate::matches::MatchIndex;

/// The bytes follow, and end the part.
const LAST: usize = 0;
/// Every byte is 1, as in a mask without nulls.
const ONES: usize = 1;
/// The bytes follow, and then another piece.
const STORED: usize = 2;
/// A varint follows, which is the offset of the bytes in the original file.
const REFERENCE: usize = 3;
const WORD: usize = size_of::<u64>();
const MAX_SPARE_BYTES: usize = 16 << 20;
/// The offsets of rows that are at most this far apart are fetched in one read.
const NEARBY_ROWS: usize = 512;

/// One buffer of a table. Row `i` has its items `bounds[i]..bounds[i + 1]`, each `width` bytes.
pub struct Buffer<'a> {
    /// `None` stands for bytes that are all 1.
    pub data: Option<&'a [u8]>,
    pub bounds: &'a [i64],
    pub width: usize,
}

/// The bytes at `offset` in the file that the rows were decoded from.
pub struct Original<'a> {
    pub data: &'a [u8],
    pub offset: usize,
    pub index: &'a MatchIndex,
}

pub fn seed_of(name: &str) -> u64 {
    XxHash3_64::oneshot(name.as_bytes())
}

fn checksum(seed: u64, row: usize, record: &[u8]) -> [u8; WORD] {
    (XxHash3_64::oneshot(record) ^ seed.wrapping_add(row as u64)).to_le_bytes()
}

fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 128 {
        out.push(value as u8 | 128);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
fn take_varint(data: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in (0..usize::BITS).step_by(7) {
        let byte = *data.split_off_first()?;
        value |= usize::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}

/// Appends the records of `rows` to `out`, and returns where each of them ends in `out`.
///
/// Returns `None` if the bounds of a row lie outside their buffer.
pub fn encode(
    buffers: &[Buffer<'_>],
    rows: std::ops::Range<usize>,
    seed: u64,
    original: &Original<'_>,
    out: &mut Vec<u8>,
) -> Option<Vec<i64>> {
    let (mut ends, mut hint) = (Vec::with_capacity(rows.len()), 0);
    for (index, row) in rows.enumerate() {
        let record_start = out.len();
        for buffer in buffers {
            let bound = |index: usize| {
                usize::try_from(*buffer.bounds.get(index)?)
                    .ok()?
                    .checked_mul(buffer.width)
            };
            let (start, stop) = (bound(index)?, bound(index + 1)?);
            let Some(data) = buffer.data else {
                push_varint(out, stop.checked_sub(start)? << 2 | ONES);
                continue;
            };
            let mut rest = data.get(start..stop)?;
            while let Some(found) = original.index.find(original.data, rest, hint) {
                push_varint(out, found.start << 2 | STORED);
                out.extend_from_slice(&rest[..found.start]);
                push_varint(out, found.length << 2 | REFERENCE);
                push_varint(out, original.offset + found.source);
                rest = &rest[found.start + found.length..];
                hint = found.source + found.length;
            }
            push_varint(out, rest.len() << 2 | LAST);
            out.extend_from_slice(rest);
        }
        let sum = checksum(seed, row, &out[record_start..]);
        out.extend(sum);
        ends.push(out.len() as i64);
    }
    Some(ends)
}

/// A file, and the number of rows that it must have.
pub struct RowFile<'a> {
    pub name: &'a str,
    pub rows: usize,
}

/// A piece of a record.
pub enum Piece<'a> {
    Stored(&'a [u8]),
    Ones(usize),
    Reference { offset: usize, length: usize },
}

/// Verified records, in the order in which they were requested.
pub struct Records {
    data: Vec<u8>,
    /// The bytes of `data` that are in use.
    used: usize,
    spans: Vec<(usize, usize)>,
}

thread_local! {
    /// The buffer of this thread's last read. Faulting in a new one costs more than filling it.
    static SPARE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Drop for Records {
    fn drop(&mut self) {
        if self.data.len() <= MAX_SPARE_BYTES {
            let _ = SPARE_BUFFER.try_with(|spare| spare.set(std::mem::take(&mut self.data)));
        }
    }
}

impl Records {
    /// Reads each `(file, row)`. The error lists the files that are missing or damaged.
    pub fn read(
        folder: &Path,
        files: &[RowFile<'_>],
        requests: &[(usize, usize)],
    ) -> Result<Self, Vec<usize>> {
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.sort_unstable_by_key(|&index| requests[index]);
        let mut records = Self {
            data: SPARE_BUFFER.take(),
            used: 0,
            spans: vec![(0, 0); requests.len()],
        };
        let mut failed = Vec::new();
        for indices in order.chunk_by(|&a, &b| requests[a].0 == requests[b].0) {
            let file = requests[indices[0]].0;
            let outcome = records.read_file(folder, &files[file], requests, indices);
            failed.extend(outcome.is_none().then_some(file));
        }
        if failed.is_empty() {
            Ok(records)
        } else {
            Err(failed)
        }
    }

    /// Reads the requests with these indices, which are in one file and sorted by row.
    fn read_file(
        &mut self,
        folder: &Path,
        file: &RowFile<'_>,
        requests: &[(usize, usize)],
        indices: &[usize],
    ) -> Option<()> {
        let handle = File::open(folder.join(file.name)).ok()?;
        let size = usize::try_from(handle.metadata().ok()?.len()).ok()?;
        let table = size.checked_sub(file.rows.checked_add(1)?.checked_mul(WORD)?)?;
        let (seed, mut offsets) = (seed_of(file.name), Vec::new());
        let row_of = |index: &usize| requests[*index].1;
        for nearby in indices.chunk_by(|a, b| row_of(b) - row_of(a) <= NEARBY_ROWS) {
            let (first, last) = (row_of(nearby.first()?), row_of(nearby.last()?));
            offsets.resize(last - first + 2, [0; WORD]);
            let position = table.checked_add(first.checked_mul(WORD)?)?;
            (handle.read_exact_at(offsets.as_flattened_mut(), position as u64)).ok()?;
            let offset = |row: usize| u64::from_le_bytes(offsets[row - first]) as usize;
            // Consecutive rows are read together.
            for run in nearby.chunk_by(|a, b| row_of(a) + 1 == row_of(b)) {
                let (start, stop) = (offset(row_of(&run[0])), offset(row_of(run.last()?) + 1));
                let base = self.used;
                self.used += stop.min(table).checked_sub(start)?;
                self.data.resize(self.data.len().max(self.used), 0);
                let data = &mut self.data[base..self.used];
                handle.read_exact_at(data, start as u64).ok()?;
                for index in run {
                    let row = row_of(index);
                    let from = offset(row).checked_sub(start)?;
                    let stored = data.get(from..offset(row + 1).checked_sub(start)?)?;
                    let (record, sum) = stored.split_last_chunk()?;
                    (checksum(seed, row, record) == *sum).then_some(())?;
                    self.spans[*index] = (base + from, record.len());
                }
            }
        }
        Some(())
    }

    /// Calls `visit(request, buffer, piece)` for every piece, in order.
    ///
    /// Returns `None` if `visit` does, or if a record does not have exactly `buffers` parts.
    #[inline(always)]
    pub fn for_each_piece(
        &self,
        buffers: usize,
        mut visit: impl FnMut(usize, usize, Piece<'_>) -> Option<()>,
    ) -> Option<()> {
        for (request, &(start, length)) in self.spans.iter().enumerate() {
            let (mut rest, mut buffer) = (&self.data[start..][..length], 0);
            while buffer < buffers {
                let header = take_varint(&mut rest)?;
                let (length, kind) = (header >> 2, header & 3);
                let piece = match kind {
                    LAST | STORED => Piece::Stored(rest.split_off(..length)?),
                    ONES => Piece::Ones(length),
                    _ => Piece::Reference {
                        offset: take_varint(&mut rest)?,
                        length,
                    },
                };
                visit(request, buffer, piece)?;
                buffer += usize::from(kind == LAST || kind == ONES);
            }
            rest.is_empty().then_some(())?;
        }
        Some(())
    }
}
