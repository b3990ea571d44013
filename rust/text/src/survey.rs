//! Classifies the cells of each CSV column. Python infers the column's type from these statistics.

use crate::Dialect;
use crate::fields::Fields;
use crate::number::{self, FormattedNumber, MAX_EXACT_INTEGER};
use crate::time::{self, Date, DateOrder};

/// The kind of value in a cell. The order must match `CellClass` in formats/text/inference.py.
///
/// The examples assume a dialect with a decimal point. The "other" mark is then the comma.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Empty,
    Missing,
    Integer,
    Float,
    /// An integer that a float64 cannot represent exactly.
    Long,
    /// A number with thousands separators or the Unicode minus, such as `1,234.5` or `1 234`.
    Grouped,
    /// A number only if the other mark is the decimal mark, such as `1,5` or `1.234.567`.
    OtherMark,
    /// A number whose value depends on which mark is the decimal mark, such as `1,234`.
    EitherMark,
    /// `(12)` or `12-`, which may or may not be negative numbers.
    Accounting,
    /// A number with leading zeros, such as `007`.
    Padded,
    Boolean,
    Time,
    /// A date that is valid only with the day first.
    DayFirst,
    /// A date that is valid only with the month first.
    MonthFirst,
    /// A date that is valid in both orders, with different values.
    EitherFirst,
    /// A date with a two-digit year, such as `31/01/24`.
    ShortYear,
    Text,
}

pub const CLASSES: usize = Class::Text as usize + 1;

/// Flags for properties that at least one cell of a column has. The bits match `CellFlags` in
/// `stoker.formats.text.inference`.
pub mod seen {
    pub const NEGATIVE: u32 = 1;
    /// An integer that a float64 may round.
    pub const WIDE: u32 = 1 << 1;
    /// An integer that needs uint64.
    pub const UNSIGNED: u32 = 1 << 2;
    /// An integer that fits neither int64 nor uint64.
    pub const HUGE: u32 = 1 << 3;
    /// A date with a time of day.
    pub const CLOCK: u32 = 1 << 4;
    /// A time that needs nanosecond precision.
    pub const NANOS: u32 = 1 << 5;
    /// A time with a time zone.
    pub const ZONED: u32 = 1 << 6;
    /// A date or time without a time zone.
    pub const UNZONED: u32 = 1 << 7;
    /// A number that is valid only with the dialect's decimal mark.
    pub const OWN_MARK: u32 = 1 << 8;
    /// A number with three decimals, such as `1.234`, whose mark could be a thousands separator.
    pub const THREE_DECIMALS: u32 = 1 << 9;
    /// An `OtherMark` number that, unlike `8,20`, cannot be a list of two numbers.
    pub const SURELY_OTHER_MARK: u32 = 1 << 10;
    /// A formatted number that is not an integer when read with the dialect's decimal mark.
    pub const OWN_FRACTION: u32 = 1 << 11;
    /// A number that is not an integer when read with the other decimal mark.
    pub const OTHER_FRACTION: u32 = 1 << 12;
    /// A formatted number that does not look like a telephone number or an IP address.
    pub const AMOUNT: u32 = 1 << 13;
    /// Text that has only digits and separators, such as `1,4,7` or `10.0.0.1`.
    pub const LIST: u32 = 1 << 14;
}

#[derive(Clone, Default)]
pub struct ColumnStats {
    pub counts: [i64; CLASSES],
    /// The first row in which each class occurs. It is meaningful only if the count is not 0.
    pub first_rows: [i64; CLASSES],
    pub seen: u32,
    /// The classes for which `inspect` has nothing more to learn.
    count_only: [bool; CLASSES],
}

impl ColumnStats {
    /// Records the first row of a class. Floats are inspected until one proves which mark is the
    /// decimal mark.
    #[cold]
    fn inspect(&mut self, class: Class, row: usize, cell: &[u8], decimal: u8) {
        if self.counts[class as usize] == 0 {
            self.first_rows[class as usize] = row as i64;
        }
        if class == Class::Float {
            let cell = cell.trim_ascii();
            let unsigned = &cell[usize::from(matches!(cell.first(), Some(b'-' | b'+')))..];
            self.seen |= match *unsigned {
                [b'1'..=b'9', .., mark, b'0'..=b'9', b'0'..=b'9', b'0'..=b'9']
                    if mark == decimal && unsigned.len() <= 7 =>
                {
                    seen::THREE_DECIMALS
                }
                _ if unsigned.contains(&decimal) => seen::OWN_MARK,
                _ => seen::OTHER_FRACTION,
            };
        }
        self.count_only[class as usize] = class != Class::Float || self.seen & seen::OWN_MARK != 0;
    }
}

/// Returns the statistics of each column. Rows that do not have `width` fields are ignored.
pub fn survey(rows: &[&[u8]], dialect: &Dialect, width: usize) -> Vec<ColumnStats> {
    let mut columns = vec![ColumnStats::default(); width];
    let mut fields = Fields::default();
    let fast_decimals = dialect.allows_fast_decimals();
    for (row, text) in rows.iter().enumerate() {
        if fields.split(text, dialect).is_err() || !fields.has_width(width) {
            continue;
        }
        for (index, column) in columns.iter_mut().enumerate() {
            // A float64 holds any 15 digits exactly, so their value is not needed.
            let (class, seen) = match fields.decimal(index, dialect.decimal) {
                Some((decimal, unsigned))
                    if fast_decimals
                        && unsigned.len() - usize::from(decimal.magnitude.has_point) <= 15
                        && !has_leading_zero(unsigned) =>
                {
                    (
                        [Class::Integer, Class::Float][usize::from(decimal.magnitude.has_point)],
                        u32::from(decimal.negative) * seen::NEGATIVE,
                    )
                }
                _ if fast_decimals && is_long_float(fields.get(index), dialect) => {
                    (Class::Float, 0)
                }
                _ => classify(fields.get(index), dialect),
            };
            if !column.count_only[class as usize] {
                column.inspect(class, row, fields.get(index), dialect.decimal);
            }
            column.counts[class as usize] += 1;
            column.seen |= seen;
        }
    }
    columns
}

#[inline(always)]
fn has_leading_zero(unsigned: &[u8]) -> bool {
    // This matches "00" to "09" in one comparison. A branch on the first digit alone would often be
    // mispredicted.
    let start = unsigned.first_chunk().map(|&two| u16::from_be_bytes(two));
    matches!(start, Some(0x3030..=0x3039))
}

fn is_long_float(cell: &[u8], dialect: &Dialect) -> bool {
    let signed = matches!(cell.first(), Some(b'-' | b'+'));
    !cell.first().is_some_and(u8::is_ascii_alphabetic)
        && memchr::memchr(b'.', cell).is_some()
        && !has_leading_zero(&cell[usize::from(signed)..])
        && number::long_float::<f64>(cell, dialect.decimal, dialect).is_some()
}

/// Returns the `seen` flags for an integer.
pub fn integer_flags(value: i128) -> u32 {
    let range_flags = match (i64::try_from(value), u64::try_from(value)) {
        (Ok(value), _) if value.unsigned_abs() <= MAX_EXACT_INTEGER => 0,
        (Ok(_), _) => seen::WIDE,
        (_, Ok(_)) => seen::WIDE | seen::UNSIGNED,
        _ => seen::WIDE | seen::HUGE,
    };
    range_flags | (u32::from(value < 0) * seen::NEGATIVE)
}

#[inline(never)]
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
    // A cell that starts with a letter skips the UTF-8 check and the copy that numbers need.
    if dialect.base <= 10 && cell.first().is_some_and(u8::is_ascii_alphabetic) {
        let is = |word: &[u8]| cell.eq_ignore_ascii_case(word);
        // A date that starts with a name ends with a digit, AM, PM, GMT, UTC or Z.
        let may_be_date = (8..=60).contains(&cell.len())
            && matches!(
                cell[cell.len() - 1],
                b'0'..=b'9' | b'M' | b'm' | b'T' | b'C' | b'Z'
            )
            && cell[3..].iter().take(7).any(|byte| b" ,.-/".contains(byte));
        return match may_be_date.then(|| classify_time(cell)).flatten() {
            Some(time) => time,
            None if number::boolean(cell).is_some() => (Class::Boolean, 0),
            None if is(b"nan") || is(b"inf") || is(b"infinity") => (Class::Float, 0),
            None => (Class::Text, 0),
        };
    }
    // No number has two hyphens or slashes after its first digit.
    if let [b'0'..=b'9', _, _, _, b'-' | b'/', _, _, b'-' | b'/', ..] = cell {
        return classify_time(cell).unwrap_or((Class::Text, 0));
    }
    if let Some(text) = number::plain(cell, dialect.decimal, dialect) {
        let unsigned = text.trim_start_matches(['-', '+']).as_bytes();
        let class = |unpadded| match dialect.base == 10 && has_leading_zero(unsigned) {
            true => Class::Padded,
            false => unpadded,
        };
        if let Some(value) = number::integer(&text, dialect.base) {
            return (class(integer_class(value)), integer_flags(value));
        }
        // Digits that are invalid in the radix make the cell an invalid integer, not a float.
        if text.parse::<f64>().is_ok() && number::integer(&text, 10).is_none() {
            return (class(Class::Float), 0);
        }
    }
    if number::boolean(cell).is_some() {
        return (Class::Boolean, 0);
    }
    (classify_time(cell).or_else(|| classify_formatted(cell, dialect))).unwrap_or((Class::Text, 0))
}

/// An integer beyond 64 bits also counts as exact if it is the shortest decimal form of a float64
/// padded with zeros, which is how writers print large floats.
fn integer_class(value: i128) -> Class {
    let magnitude = value.unsigned_abs();
    let is_exact = magnitude.leading_zeros() + magnitude.trailing_zeros() >= 128 - 53
        || (magnitude.is_multiple_of(10)
            && magnitude > 10u128.pow(19)
            && (magnitude as f64).to_string() == magnitude.to_string());
    if is_exact {
        Class::Integer
    } else {
        Class::Long
    }
}

fn classify_time(cell: &[u8]) -> Option<(Class, u32)> {
    let time = time::read(cell)?;
    let read = |order| time.nanos(Some(order));
    let class = match time.date {
        Date::Known(_) => time.nanos(None).map(|_| Class::Time)?,
        Date::YearLast(_) => match (read(DateOrder::Day), read(DateOrder::Month)) {
            (None, None) => return None,
            (Some(_), None) => Class::DayFirst,
            (None, Some(_)) => Class::MonthFirst,
            (one, other) if one == other => Class::Time,
            _ => Class::EitherFirst,
        },
        Date::ShortYear(_) | Date::NamedShortYear(_) => {
            let mut orders = [DateOrder::Day, DateOrder::Month, DateOrder::Year].into_iter();
            orders.find_map(read).map(|_| Class::ShortYear)?
        }
    };
    let zone = [seen::UNZONED, seen::ZONED][usize::from(time.has_zone)];
    let nanos = u32::from(time.clock_nanos % 1000 != 0) * seen::NANOS;
    Some((
        class,
        zone | nanos | (u32::from(time.has_clock) * seen::CLOCK),
    ))
}

/// Classifies a cell that is not a plain number in its dialect, but may be one in another notation.
fn classify_formatted(cell: &[u8], dialect: &Dialect) -> Option<(Class, u32)> {
    // 0xE2 is the first byte of the Unicode minus.
    let has_numeric_start = matches!(cell.first(), Some(b'0'..=b'9' | b'-' | b'+' | b'(' | 0xe2));
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() && !matches!(byte, b'e' | b'E');
    if dialect.base != 10 || !has_numeric_start || cell.len() > 40 || cell.iter().any(is_letter) {
        return None;
    }
    let text = str::from_utf8(cell).ok()?;
    // The second mark is the comma if the dialect's is the point, and the point otherwise.
    let marks = [dialect.decimal, b'.' + b',' - dialect.decimal];
    let [with_own_mark, with_other_mark] = marks.map(|mark| FormattedNumber::read(text, mark));
    let Some(number) = with_own_mark.as_ref().or(with_other_mark.as_ref()) else {
        let bracketed = || text.strip_prefix('(')?.strip_suffix(')');
        if let Some(inner) = text.strip_suffix('-').or_else(bracketed) {
            let is_number = marks
                .iter()
                .any(|&mark| FormattedNumber::read(inner, mark).is_some());
            return is_number.then_some((Class::Accounting, 0));
        }
        let is_list = text
            .bytes()
            .all(|b| b.is_ascii_digit() || b"., ".contains(&b));
        return is_list.then_some((Class::Text, seen::LIST));
    };
    let (class, mut flags) = match (&with_own_mark, &with_other_mark) {
        _ if has_leading_zero(number.integer_part.as_bytes()) => (Class::Padded, 0),
        (Some(_), Some(_)) if text.contains(['.', ',']) => (Class::EitherMark, 0),
        (Some(_), Some(_)) => (Class::Grouped, 0),
        (Some(_), None) => (Class::Grouped, seen::OWN_MARK),
        (None, _) => {
            let cannot_be_list = number.negative
                || number.separator.is_some()
                || number.exponent.is_some()
                || has_leading_zero(number.fraction.unwrap_or_default().as_bytes());
            (
                Class::OtherMark,
                u32::from(cannot_be_list) * seen::SURELY_OTHER_MARK,
            )
        }
    };
    for (reading, fraction) in [
        (&with_own_mark, seen::OWN_FRACTION),
        (&with_other_mark, seen::OTHER_FRACTION),
    ] {
        flags |= match reading {
            Some(parsed) if parsed.is_integer() => {
                integer_flags(number::integer(&parsed.plain(), 10)?)
            }
            Some(_) => fraction,
            None => 0,
        };
    }
    let may_be_identifier = number.is_integer()
        && match number.separator {
            Some(' ') => text.find(' ') == Some(3),
            Some('.') => text.split('.').count() == 4,
            _ => false,
        };
    Some((
        class,
        flags | (u32::from(!may_be_identifier) * seen::AMOUNT),
    ))
}
