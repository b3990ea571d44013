//! Parses dates and times. The order of day and month is never guessed from a single cell.

pub const NANOS_PER_SECOND: i128 = 1_000_000_000;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

/// Which part of a date comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    Day,
    Month,
    Year,
}

/// The three numbers of a date, and what is known about their order.
#[derive(Clone, Copy)]
pub enum Date {
    /// The year, month and day are known, since the year is first or the month has a name.
    Known([i64; 3]),
    /// The year is last, after the day and the month in some order.
    YearLast([i64; 3]),
    /// The year has two digits, and may be first or last.
    ShortYear([i64; 3]),
    /// The year has two digits and may be first or last. The month has a name, and is stored in the
    /// middle.
    NamedShortYear([i64; 3]),
}

pub struct Time {
    pub date: Date,
    /// The time since midnight. It is converted to UTC if the text has a time zone.
    pub clock_nanos: i64,
    pub has_clock: bool,
    pub has_zone: bool,
}

impl Time {
    /// Returns nanoseconds since the start of 1970, or `None` if the date is invalid in this order.
    #[inline]
    pub fn nanos(&self, order: Option<DateOrder>) -> Option<i128> {
        // As in POSIX, a two-digit year lies between 1969 and 2068.
        let full_year = |year| year + if year < 69 { 2000 } else { 1900 };
        let days = match (self.date, order) {
            (Date::Known([y, m, d]), _) => days(y, m, d),
            (_, None) | (Date::YearLast(_), Some(DateOrder::Year)) => None,
            (Date::YearLast([d, m, y]), Some(DateOrder::Day))
            | (Date::YearLast([m, d, y]), Some(DateOrder::Month)) => days(y, m, d),
            (
                Date::ShortYear([y, m, d]) | Date::NamedShortYear([y, m, d]),
                Some(DateOrder::Year),
            )
            | (Date::ShortYear([m, d, y]), Some(DateOrder::Month))
            | (Date::ShortYear([d, m, y]) | Date::NamedShortYear([d, m, y]), _) => {
                days(full_year(y), m, d)
            }
        }?;
        Some(i128::from(days * 86_400) * NANOS_PER_SECOND + i128::from(self.clock_nanos))
    }
}

/// Parses a date, optionally followed by `H:MM[:SS[.F]]`, `AM` or `PM`, and a time zone (`Z`,
/// `UTC`, `GMT` or `±HH[[:]MM]`).
#[inline]
pub fn read(mut text: &[u8]) -> Option<Time> {
    let text = &mut text;
    let date = match padded_date(text) {
        Some((date, rest)) => {
            *text = rest;
            date
        }
        None => other_date(text)?,
    };
    let (has_clock, mut has_zone, mut seconds, mut fraction) = (!text.is_empty(), false, 0, 0);
    if has_clock {
        take(text, b",");
        take(text, b"T ")?;
        let mut hour = digits(text, if text.get(1) == Some(&b':') { 1 } else { 2 }, 23)?;
        take(text, b":")?;
        seconds += digits(text, 2, 59)? * 60;
        if take(text, b":").is_some() {
            seconds += digits(text, 2, 59)?;
            if take(text, b".").is_some() {
                let count = count_digits(text, 9);
                fraction = digits(text, count.max(1), i64::MAX)? * 10i64.pow(9 - count as u32);
            }
        }
        if text.len() > 1
            && let Some(half_days) = suffix(text, &["am", "pm"])
        {
            hour = (1..=12)
                .contains(&hour)
                .then_some(hour % 12 + 12 * half_days)?;
        }
        has_zone = !text.is_empty();
        if has_zone {
            seconds -= zone(text)?;
        }
        seconds += hour * 3600;
    }
    text.is_empty().then_some(Time {
        date,
        clock_nanos: seconds * NANOS_PER_SECOND as i64 + fraction,
        has_clock,
        has_zone,
    })
}

/// Parses a date like `2024-01-31`, with hyphens, slashes or dots. Also returns the text after it.
#[inline]
fn padded_date(mut text: &[u8]) -> Option<(Date, &[u8])> {
    let year = digits(&mut text, 4, 9999)?;
    let mark = [take(&mut text, b"-/.")?];
    let month = digits(&mut text, 2, 12)?;
    take(&mut text, &mark)?;
    Some((Date::Known([year, month, digits(&mut text, 2, 31)?]), text))
}

/// Parses a date like `2024/1/31`, `31.01.2024`, `1/31/24`, `31-Jan-2024` or `Wednesday, January
/// 31st, 2024`.
fn other_date(text: &mut &[u8]) -> Option<Date> {
    if name(text, &WEEKDAYS).is_some() {
        skip_separator(text);
    }
    if let Some(month) = name(text, &MONTHS) {
        skip_separator(text);
        let (day, _) = number(text).filter(|&(_, size)| size <= 2)?;
        suffix(text, &["st", "nd", "rd", "th"]);
        skip_separator(text);
        return Some(Date::Known([digits(text, 4, 9999)?, month, day]));
    }
    let (first, first_size) = number(text)?;
    let mut named = *text;
    suffix(&mut named, &["st", "nd", "rd", "th"]);
    skip_separator(&mut named);
    if let Some(month) = name(&mut named, &MONTHS) {
        *text = named;
        skip_separator(text);
        let (last, last_size) = number(text)?;
        return match (first_size, last_size) {
            (1 | 2, 4) => Some(Date::Known([last, month, first])),
            (4, 1 | 2) => Some(Date::Known([first, month, last])),
            (1 | 2, 2) => Some(Date::NamedShortYear([first, month, last])),
            _ => None,
        };
    }
    let mark = take(text, b"-/.")?;
    let (second, second_size) = number(text)?;
    take(text, &[mark])?;
    let (last, last_size) = number(text)?;
    // Versions such as 2024.1.5 and 3.11.12 are not dates.
    match (first_size, second_size, last_size, mark) {
        (4, 1 | 2, 1 | 2, b'-' | b'/') => Some(Date::Known([first, second, last])),
        (1 | 2, 1 | 2, 4, _) => Some(Date::YearLast([first, second, last])),
        (2, 2, 2, _) | (1 | 2, 1 | 2, 2, b'/') => Some(Date::ShortYear([first, second, last])),
        _ => None,
    }
}

/// Consumes one of `names`, which may be abbreviated to 3 or more letters. Returns its 1-based
/// index.
fn name(text: &mut &[u8], names: &[&str]) -> Option<i64> {
    let letters = text.iter().take(10).take_while(|b| b.is_ascii_alphabetic());
    let (word, rest) = text.split_at(Some(letters.count()).filter(|&count| count >= 3)?);
    let starts = |name: &&str| {
        let start = name.as_bytes().get(..word.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    let index = names.iter().position(starts)?;
    *text = rest;
    Some(index as i64 + 1)
}

/// Consumes one of `words`, after an optional space. Returns its 0-based index.
fn suffix(text: &mut &[u8], words: &[&str]) -> Option<i64> {
    let rest = text.strip_prefix(b" ").unwrap_or(text);
    let (word, rest) = rest.split_at_checked(words[0].len())?;
    let is_next = |known: &&str| known.as_bytes().eq_ignore_ascii_case(word);
    let index = words.iter().position(is_next)?;
    *text = rest;
    Some(index as i64)
}

/// Skips the separator between a name and the next part of a date.
fn skip_separator(text: &mut &[u8]) {
    take(text, b"-/.,");
    while take(text, b" ").is_some() {}
}

/// Consumes a number of up to four digits. Returns its value and its number of digits.
fn number(text: &mut &[u8]) -> Option<(i64, usize)> {
    let size = count_digits(text, 4);
    Some((digits(text, size.max(1), 9999)?, size))
}

fn count_digits(text: &[u8], max: usize) -> usize {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.take(max).count()
}

/// Consumes a time zone, and returns its offset from UTC in seconds.
fn zone(text: &mut &[u8]) -> Option<i64> {
    if suffix(text, &["utc", "gmt"]).is_some() {
        return Some(0);
    }
    take(text, b" ");
    let sign = match take(text, b"Z+-")? {
        b'Z' => return Some(0),
        b'+' => 1,
        _ => -1,
    };
    let mut minutes = digits(text, 2, 23)? * 60;
    if !text.is_empty() {
        take(text, b":");
        minutes += digits(text, 2, 59)?;
    }
    Some(sign * minutes * 60)
}

/// Consumes and returns the next byte if it is one of `any_of`.
fn take(text: &mut &[u8], any_of: &[u8]) -> Option<u8> {
    let (&first, rest) = text
        .split_first()
        .filter(|(first, _)| any_of.contains(first))?;
    *text = rest;
    Some(first)
}

/// Consumes `count` digits, and returns their value if it is at most `max`.
fn digits(text: &mut &[u8], count: usize, max: i64) -> Option<i64> {
    let (digits, rest) = text.split_at_checked(count)?;
    *text = rest;
    let add = |sum, &byte: &u8| Some(sum * 10 + i64::from(char::from(byte).to_digit(10)?));
    digits.iter().try_fold(0, add).filter(|&value| value <= max)
}

/// Returns the days since the start of 1970, or `None` if the date is invalid.
fn days(year: i64, month: i64, day: i64) -> Option<i64> {
    let leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    let lengths = [
        31,
        28 + i64::from(leap),
        31,
        30,
        31,
        30,
        31,
        31,
        30,
        31,
        30,
        31,
    ];
    let months_before = usize::try_from(month - 1)
        .ok()
        .filter(|&count| count < 12)?;
    let leap_years = (year + 3) / 4 - (year + 99) / 100 + (year + 399) / 400;
    let since_year_0 = year * 365 + leap_years + lengths[..months_before].iter().sum::<i64>();
    // There are 719,528 days from the start of year 0 to the start of 1970.
    (1..=lengths[months_before])
        .contains(&day)
        .then_some(since_year_0 + day - 1 - 719_528)
}
