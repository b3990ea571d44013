//! What the cells of each CSV column look like. The caller decides what type that makes it.

use crate::Dialect;
use crate::fields::Fields;
use crate::number::{self, EXACT, Written};
use crate::time::{self, Date, Order};

/// The examples are for a dialect with a decimal point. Its "other" mark is the comma.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Empty,
    Missing,
    Integer,
    Float,
    /// A whole number that a float64 would change.
    Long,
    /// A number with marks between its thousands, or the typographic minus: `1,234.5`, `1 234`.
    Grouped,
    /// A number only if the other mark is the decimal one: `1,5`, `1.234.567`.
    OtherMark,
    /// A number whose value depends on which mark is the decimal one: `1,234`.
    EitherMark,
    /// `(12)` or `12-`, which may or may not be negative numbers.
    Accounting,
    /// `007`.
    Padded,
    Boolean,
    Time,
    /// Dates that exist only with the day first, only with the month first, and with either.
    DayFirst,
    MonthFirst,
    EitherFirst,
    /// `31/01/24`.
    ShortYear,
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
    /// A number that can only have the dialect's decimal mark.
    pub const OWN_MARK: u32 = 1 << 8;
    /// A plain fraction that would be thousands with the other mark: `1.234`.
    pub const THREE_DECIMALS: u32 = 1 << 9;
    /// An `OtherMark` number that cannot be a list of two, as `8,20` can.
    pub const SURELY_OTHER_MARK: u32 = 1 << 10;
    /// A number with marks that is not whole with the dialect's decimal mark; with the other.
    pub const OWN_FRACTION: u32 = 1 << 11;
    pub const OTHER_FRACTION: u32 = 1 << 12;
    /// A number with marks that looks like no telephone number or IP address.
    pub const AMOUNT: u32 = 1 << 13;
    /// Text of nothing but digits and marks: `1,4,7` or `10.0.0.1`.
    pub const LIST: u32 = 1 << 14;
}

#[derive(Clone, Default)]
pub struct Column {
    pub counts: [i64; CLASSES],
    /// The first row of each class that has a count.
    pub firsts: [i64; CLASSES],
    pub seen: u32,
    /// The classes of which further cells need only be counted.
    settled: [bool; CLASSES],
}

impl Column {
    /// Notes the first cell of a class, and looks at fractions until one shows the decimal mark.
    #[cold]
    fn settle(&mut self, class: Class, row: usize, cell: &[u8], decimal: u8) {
        if self.counts[class as usize] == 0 {
            self.firsts[class as usize] = row as i64;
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
        self.settled[class as usize] = class != Class::Float || self.seen & seen::OWN_MARK != 0;
    }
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
            if !column.settled[class as usize] {
                column.settle(class, row, fields.get(index), dialect.decimal);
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
    !cell.first().is_some_and(u8::is_ascii_alphabetic)
        && memchr::memchr(b'.', cell).is_some()
        && !is_padded(&cell[usize::from(signed)..])
        && number::long_float::<f64>(cell, dialect.decimal, dialect).is_some()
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
    // Words and prose are not worth checking for UTF-8, nor copying.
    if dialect.base <= 10 && cell.first().is_some_and(u8::is_ascii_alphabetic) {
        let is = |word: &[u8]| cell.eq_ignore_ascii_case(word);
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
        let class = |usual| match dialect.base == 10 && is_padded(unsigned) {
            true => Class::Padded,
            false => usual,
        };
        if let Some(value) = number::integer(&text, dialect.base) {
            return (class(whole_class(value)), range_of(value));
        }
        // Digits that the base lacks make a bad whole number, not a float.
        if text.parse::<f64>().is_ok() && number::integer(&text, 10).is_none() {
            return (class(Class::Float), 0);
        }
    }
    if number::boolean(cell).is_some() {
        return (Class::Boolean, 0);
    }
    (classify_time(cell).or_else(|| classify_marked(cell, dialect))).unwrap_or((Class::Text, 0))
}

/// Beyond 64 bits, writers pad the shortest spelling of a float64 with zeros, which loses nothing.
fn whole_class(value: i128) -> Class {
    let size = value.unsigned_abs();
    let is_kept = size.leading_zeros() + size.trailing_zeros() >= 128 - 53
        || (size.is_multiple_of(10)
            && size > 10u128.pow(19)
            && (size as f64).to_string() == size.to_string());
    if is_kept { Class::Integer } else { Class::Long }
}

fn classify_time(cell: &[u8]) -> Option<(Class, u32)> {
    let time = time::read(cell)?;
    let read = |order| time.nanos(Some(order));
    let class = match time.date {
        Date::Known(_) => time.nanos(None).map(|_| Class::Time)?,
        Date::YearLast(_) => match (read(Order::Day), read(Order::Month)) {
            (None, None) => return None,
            (Some(_), None) => Class::DayFirst,
            (None, Some(_)) => Class::MonthFirst,
            (one, other) if one == other => Class::Time,
            _ => Class::EitherFirst,
        },
        Date::ShortYear(_) | Date::NamedShortYear(_) => {
            let mut orders = [Order::Day, Order::Month, Order::Year].into_iter();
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

/// For a cell that is no plain number in its dialect.
fn classify_marked(cell: &[u8], dialect: &Dialect) -> Option<(Class, u32)> {
    let starts_well = matches!(cell.first(), Some(b'0'..=b'9' | b'-' | b'+' | b'(' | 0xe2));
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() && !matches!(byte, b'e' | b'E');
    if dialect.base != 10 || !starts_well || cell.len() > 40 || cell.iter().any(is_letter) {
        return None;
    }
    let text = str::from_utf8(cell).ok()?;
    let marks = [dialect.decimal, b'.' + b',' - dialect.decimal];
    let [own, other] = marks.map(|mark| Written::read(text, mark));
    let Some(number) = own.as_ref().or(other.as_ref()) else {
        let bracketed = || text.strip_prefix('(')?.strip_suffix(')');
        if let Some(inner) = text.strip_suffix('-').or_else(bracketed) {
            let is_number = marks
                .iter()
                .any(|&mark| Written::read(inner, mark).is_some());
            return is_number.then_some((Class::Accounting, 0));
        }
        let is_list = text
            .bytes()
            .all(|b| b.is_ascii_digit() || b"., ".contains(&b));
        return is_list.then_some((Class::Text, seen::LIST));
    };
    let (class, mut bits) = match (&own, &other) {
        _ if is_padded(number.whole.as_bytes()) => (Class::Padded, 0),
        (Some(_), Some(_)) if text.contains(['.', ',']) => (Class::EitherMark, 0),
        (Some(_), Some(_)) => (Class::Grouped, 0),
        (Some(_), None) => (Class::Grouped, seen::OWN_MARK),
        (None, _) => {
            let sure = number.negative
                || number.mark.is_some()
                || number.exponent.is_some()
                || is_padded(number.fraction.unwrap_or_default().as_bytes());
            (Class::OtherMark, u32::from(sure) * seen::SURELY_OTHER_MARK)
        }
    };
    for (reading, fraction) in [(&own, seen::OWN_FRACTION), (&other, seen::OTHER_FRACTION)] {
        bits |= match reading {
            Some(whole) if whole.is_whole() => range_of(number::integer(&whole.plain(), 10)?),
            Some(_) => fraction,
            None => 0,
        };
    }
    let may_be_code = number.is_whole()
        && match number.mark {
            Some(' ') => text.find(' ') == Some(3),
            Some('.') => text.split('.').count() == 4,
            _ => false,
        };
    Some((class, bits | (u32::from(!may_be_code) * seen::AMOUNT)))
}
