//! A fast path for tabular `Example` records, which have one packed number under each key and the
//! same key order as an earlier record.
//!
//! Every length in such a record follows from one byte of each entry, so the record is compared
//! with a template instead of being parsed. Records that do not match go to the general parser.

use crate::column::Kind;
use crate::message::{Field, Group, Message, entries};
use crate::parse::bytes_equal;
use crate::wire;

/// Rows are buffered and then written one column at a time, for better cache locality.
const BLOCK_ROWS: usize = 64;
/// The protobuf tags of `Feature.float_list` and `Feature.int64_list`.
const FLOAT_LIST: u8 = 0x12;
const INT64_LIST: u8 = 0x1A;

struct Key<'a> {
    name: &'a [u8],
    list_tag: u8,
    field: Option<usize>,
}

#[derive(Default)]
pub(crate) struct RowTemplate<'a> {
    keys: Vec<Key<'a>>,
    cells: Vec<u64>,
    rows: usize,
}

impl<'a> RowTemplate<'a> {
    /// Builds a template from a record, or returns `None` if the record is not tabular. `field_of`
    /// maps a name to its index in `fields`.
    pub fn from_record(
        record: &'a [u8],
        fields: &[Field],
        mut field_of: impl FnMut(&[u8]) -> Option<usize>,
    ) -> Option<Self> {
        let (mut keys, mut filled, mut fits) = (Vec::new(), vec![false; fields.len()], true);
        let visit = |group, name, value: &[u8]| {
            let (list_tag, field) = (value.first().copied().unwrap_or(0), field_of(name));
            let kind = match (group, list_tag) {
                (Group::Context, FLOAT_LIST) => Some(Kind::Float32),
                (Group::Context, INT64_LIST) => Some(Kind::Int64),
                _ => None,
            };
            fits &= kind.is_some()
                && field.is_none_or(|field| {
                    fields[field].values.kind == kind
                        && !std::mem::replace(&mut filled[field], true)
                });
            keys.push(Key {
                name,
                list_tag,
                field,
            });
            Ok(())
        };
        entries(Message::Example, record, visit).ok()?;
        let mut row = vec![0; keys.len()];
        (fits && !keys.is_empty() && read_row(&keys, record, &mut row).is_some()).then(|| Self {
            cells: vec![0; keys.len() * BLOCK_ROWS],
            keys,
            rows: 0,
        })
    }

    /// Buffers record number `number` if it matches the template, and returns whether it did.
    pub fn accept(&mut self, record: &[u8], number: usize, fields: &mut [Field]) -> bool {
        let width = self.keys.len();
        let row = &mut self.cells[self.rows * width..][..width];
        let accepted = width > 0 && read_row(&self.keys, record, row).is_some();
        self.rows += usize::from(accepted);
        if !accepted || self.rows == BLOCK_ROWS {
            self.flush(number + usize::from(accepted), fields);
        }
        accepted
    }

    /// Writes the buffered rows to `fields`. They are the records just before record number `end`.
    pub fn flush(&mut self, end: usize, fields: &mut [Field]) {
        let (rows, width) = (std::mem::take(&mut self.rows), self.keys.len());
        if rows == 0 {
            return;
        }
        for (index, key) in self.keys.iter().enumerate() {
            let Some(field) = key.field else { continue };
            let column = &mut fields[field].values;
            let cells = (0..rows).map(|row| self.cells[row * width + index]);
            column.resize(end - rows);
            match key.list_tag {
                FLOAT_LIST => (column.floats).extend(cells.map(|bits| f32::from_bits(bits as u32))),
                _ => column.ints.extend(cells.map(|bits| bits as i64)),
            }
            column.finish_single_value_records(rows);
        }
    }
}

/// Reads the bits of each key's number into `row`. Returns `None` if the record does not match the
/// keys.
fn read_row(keys: &[Key], record: &[u8], row: &mut [u64]) -> Option<()> {
    let mut rest = record.strip_prefix(&[0x0A])?;
    if wire::varint(&mut rest).ok()? != rest.len() as u64 {
        return None;
    }
    for (key, cell) in keys.iter().zip(row) {
        let (&[0x0A, size @ 0..0x80, 0x0A, name_size], after) = rest.split_first_chunk()? else {
            return None;
        };
        let (name, after) = after.split_at_checked(key.name.len())?;
        let (&[a, b, c, d, e, f], number) = after.split_first_chunk()?;
        let width = usize::from(size).checked_sub(name.len() + 8)?;
        // There are three nested fields, whose lengths are `width + 4`, `width + 2` and `width`.
        let template = u64::from_le_bytes([0x12, 4, key.list_tag, 2, 0x0A, 0, 0, 0]);
        if u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
            != template + width as u64 * 0x0100_0100_0100
            || usize::from(name_size) != name.len()
            || !bytes_equal(name, key.name)
        {
            return None;
        }
        *cell = match key.list_tag {
            FLOAT_LIST => u32::from_le_bytes(number.get(..width)?.try_into().ok()?).into(),
            _ => varint_of_width(number, width)?,
        };
        rest = number.get(width..)?;
    }
    rest.is_empty().then_some(())
}

/// Decodes the varint at the start of `bytes`, if it is exactly `width` bytes long.
#[inline(always)]
fn varint_of_width(bytes: &[u8], width: usize) -> Option<u64> {
    const CONTINUATION_BITS: u64 = 0x8080_8080_8080_8080;
    let (1..=8, Some(&word)) = (width, bytes.first_chunk()) else {
        let mut bytes = bytes.get(..width)?;
        return wire::varint(&mut bytes).ok().filter(|_| bytes.is_empty());
    };
    let mask = u64::MAX >> (64 - 8 * width);
    let word = u64::from_le_bytes(word) & mask;
    // Drop the continuation bits by joining the 7-bit groups into twos, then fours, then all eight.
    let pairs = word & 0x007F_007F_007F_007F | (word & 0x7F00_7F00_7F00_7F00) >> 1;
    let fours = pairs & 0x0000_3FFF_0000_3FFF | (pairs & 0x3FFF_0000_3FFF_0000) >> 2;
    (word & CONTINUATION_BITS == CONTINUATION_BITS & mask >> 8)
        .then_some(fours & 0x0FFF_FFFF | (fours >> 32) << 28)
}
