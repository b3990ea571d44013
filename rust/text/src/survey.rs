//! What the cells of each CSV column look like. The caller decides what type that makes it.

use crate::fields::Fields;
use crate::number::{self, EXACT};
use crate::{Dialect, time};

/// `Foreign` is a number in another convention, such as `1,5`; `Padded` is one like `007`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Empty,
    Missing,
    Integer,
    Float,
    Foreign,
    Padded,
    Boolean,
    Time,
    Text,
}

pub const CLASSES: usize = Class::Text as usize + 1;

/// Things that some cell of a column was seen to be, as bits.
pub mod seen {
    pub const NEGATIVE: u32 = 1;
    /// A whole number that a float64 may round.
    pub const WIDE: u32 = 1 << 1;
    /// One that needs uint64.
    pub const UNSIGNED: u32 = 1 << 2;
    /// One that fits no 64 bits.
    pub const HUGE: u32 = 1 << 3;
    pub const CLOCK: u32 = 1 << 4;
    pub const NANOS: u32 = 1 << 5;
    pub const ZONED: u32 = 1 << 6;
    pub const UNZONED: u32 = 1 << 7;
}

#[derive(Clone, Default)]
pub struct Column {
    pub counts: [i64; CLASSES],
    /// The first row of each class that has a count.
    pub firsts: [i64; CLASSES],
    pub seen: u32,
}

/// Rows that do not split into `width` fields are not counted.
pub fn survey(rows: &[&[u8]], dialect: &Dialect, width: usize) -> Vec<Column> {
    let mut columns = vec![Column::default(); width];
    let mut fields = Fields::default();
    let plain = dialect.plain_decimals();
    for (row, text) in rows.iter().enumerate() {
        if fields.split(text, dialect).is_err() || !fields.has_width(width) {
            continue;
        }
        for (index, column) in columns.iter_mut().enumerate() {
            let (class, seen) = match fields.decimal(index, dialect.decimal) {
                Some((decimal, unsigned))
                    if plain && decimal.size.digits <= EXACT && !is_padded(unsigned) =>
                {
                    (
                        [Class::Integer, Class::Float][usize::from(decimal.size.has_point)],
                        u32::from(decimal.negative) * seen::NEGATIVE,
                    )
                }
                _ if plain && is_long_float(fields.get(index), dialect) => (Class::Float, 0),
                _ => classify(fields.get(index), dialect),
            };
            if column.counts[class as usize] == 0 {
                column.firsts[class as usize] = row as i64;
            }
            column.counts[class as usize] += 1;
            column.seen |= seen;
        }
    }
    columns
}

#[inline(always)]
fn is_padded(unsigned: &[u8]) -> bool {
    // One comparison: a branch on the first digit alone would often be mispredicted.
    let start = unsigned.first_chunk().map(|&two| u16::from_be_bytes(two));
    matches!(start, Some(0x3030..=0x3039))
}

fn is_long_float(cell: &[u8], dialect: &Dialect) -> bool {
    let signed = matches!(cell.first(), Some(b'-' | b'+'));
    memchr::memchr(b'.', cell).is_some()
        && !is_padded(&cell[usize::from(signed)..])
        && number::long_float::<f64>(cell, dialect).is_some()
}

/// The bits that describe a whole number.
pub fn range_of(value: i128) -> u32 {
    let size = match (i64::try_from(value), u64::try_from(value)) {
        (Ok(value), _) if value.unsigned_abs() <= EXACT => 0,
        (Ok(_), _) => seen::WIDE,
        (_, Ok(_)) => seen::WIDE | seen::UNSIGNED,
        _ => seen::WIDE | seen::HUGE,
    };
    size | (u32::from(value < 0) * seen::NEGATIVE)
}

fn classify(cell: &[u8], dialect: &Dialect) -> (Class, u32) {
    let cell = cell.trim_ascii();
    if dialect.is_missing(cell) {
        let class = if cell.is_empty() {
            Class::Empty
        } else {
            Class::Missing
        };
        return (class, 0);
    }
    // Prose is not worth checking for UTF-8, nor copying.
    let hopeless = dialect.base <= 10 && cell.len() > 9 && cell[0].is_ascii_alphabetic();
    if hopeless {
        return (Class::Text, 0);
    }
    if let Some(text) = number::plain(cell, dialect) {
        let unsigned = text.trim_start_matches(['-', '+']).as_bytes();
        let class = |usual| match dialect.base == 10 && is_padded(unsigned) {
            true => Class::Padded,
            false => usual,
        };
        if let Some(value) = number::integer(&text, dialect.base) {
            return (class(Class::Integer), range_of(value));
        }
        // Digits that the base lacks make a bad whole number, not a float.
        if text.parse::<f64>().is_ok() && number::integer(&text, 10).is_none() {
            return (class(Class::Float), 0);
        }
    }
    if number::boolean(cell).is_some() {
        return (Class::Boolean, 0);
    }
    if let Some(moment) = time::parse(cell) {
        let zone = if moment.has_zone {
            seen::ZONED
        } else {
            seen::UNZONED
        };
        let nanos = u32::from(moment.nanos % 1000 != 0) * seen::NANOS;
        return (
            Class::Time,
            zone | nanos | (u32::from(moment.has_clock) * seen::CLOCK),
        );
    }
    let foreign = number::is_foreign(cell);
    (if foreign { Class::Foreign } else { Class::Text }, 0)
}
