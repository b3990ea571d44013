//! Dates and times. The order of day and month is never guessed from one cell.

pub const NANOS_A_SECOND: i128 = 1_000_000_000;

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
pub enum Order {
    Day,
    Month,
    Year,
}

/// The three numbers of a date, as they stand in the cell.
#[derive(Clone, Copy)]
pub enum Date {
    /// The year, month and day are known, since the year is first or the month has a name.
    Known([i64; 3]),
    /// The year is last, after the day and the month in some order.
    YearLast([i64; 3]),
    /// The year has two digits, and may be first or last.
    ShortYear([i64; 3]),
    /// The same, with the month named and put in the middle.
    NamedShortYear([i64; 3]),
}

pub struct Time {
    pub date: Date,
    /// Since the start of the day; in UTC if the text has a zone.
    pub clock_nanos: i64,
    pub has_clock: bool,
    pub has_zone: bool,
}

impl Time {
    /// Since the start of 1970, if the date exists when it is read in this order.
    #[inline]
    pub fn nanos(&self, order: Option<Order>) -> Option<i128> {
        // POSIX's rule for the century.
        let full = |year| year + if year < 69 { 2000 } else { 1900 };
        let days = match (self.date, order) {
            (Date::Known([y, m, d]), _) => days(y, m, d),
            (_, None) | (Date::YearLast(_), Some(Order::Year)) => None,
            (Date::YearLast([d, m, y]), Some(Order::Day))
            | (Date::YearLast([m, d, y]), Some(Order::Month)) => days(y, m, d),
            (Date::ShortYear([y, m, d]) | Date::NamedShortYear([y, m, d]), Some(Order::Year))
            | (Date::ShortYear([m, d, y]), Some(Order::Month))
            | (Date::ShortYear([d, m, y]) | Date::NamedShortYear([d, m, y]), _) => {
                days(full(y), m, d)
            }
        }?;
        Some(i128::from(days * 86_400) * NANOS_A_SECOND + i128::from(self.clock_nanos))
    }
}

/// A date, then perhaps `H:MM[:SS[.F]]`, `AM` or `PM`, and `Z`, `UTC`, `GMT` or `±HH[[:]MM]`.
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
            && let Some(half) = suffix(text, &["am", "pm"])
        {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + 12 * half)?;
        }
        has_zone = !text.is_empty();
        if has_zone {
            seconds -= zone(text)?;
        }
        seconds += hour * 3600;
    }
    text.is_empty().then_some(Time {
        date,
        clock_nanos: seconds * NANOS_A_SECOND as i64 + fraction,
        has_clock,
        has_zone,
    })
}

/// `2024-01-31`, with hyphens, slashes or points, and the text after it.
#[inline]
fn padded_date(mut text: &[u8]) -> Option<(Date, &[u8])> {
    let year = digits(&mut text, 4, 9999)?;
    let mark = [take(&mut text, b"-/.")?];
    let month = digits(&mut text, 2, 12)?;
    take(&mut text, &mark)?;
    Some((Date::Known([year, month, digits(&mut text, 2, 31)?]), text))
}

/// `2024/1/31`, `31.01.2024`, `1/31/24`, `31-Jan-2024` or `Wednesday, January 31st, 2024`.
fn other_date(text: &mut &[u8]) -> Option<Date> {
    if name(text, &WEEKDAYS).is_some() {
        gap(text);
    }
    if let Some(month) = name(text, &MONTHS) {
        gap(text);
        let (day, _) = number(text).filter(|&(_, size)| size <= 2)?;
        suffix(text, &["st", "nd", "rd", "th"]);
        gap(text);
        return Some(Date::Known([digits(text, 4, 9999)?, month, day]));
    }
    let (first, first_size) = number(text)?;
    let mut named = *text;
    suffix(&mut named, &["st", "nd", "rd", "th"]);
    gap(&mut named);
    if let Some(month) = name(&mut named, &MONTHS) {
        *text = named;
        gap(text);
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

/// The place, from 1, of the name that the text starts with, whole or cut to 3 or more letters.
fn name(text: &mut &[u8], names: &[&str]) -> Option<i64> {
    let letters = text.iter().take(10).take_while(|b| b.is_ascii_alphabetic());
    let (word, rest) = text.split_at(Some(letters.count()).filter(|&count| count >= 3)?);
    let starts = |name: &&str| {
        let start = name.as_bytes().get(..word.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    let place = names.iter().position(starts)?;
    *text = rest;
    Some(place as i64 + 1)
}

/// The place, from 0, of the word that comes next, perhaps after a space.
fn suffix(text: &mut &[u8], words: &[&str]) -> Option<i64> {
    let rest = text.strip_prefix(b" ").unwrap_or(text);
    let (word, rest) = rest.split_at_checked(words[0].len())?;
    let is_next = |known: &&str| known.as_bytes().eq_ignore_ascii_case(word);
    let place = words.iter().position(is_next)?;
    *text = rest;
    Some(place as i64)
}

/// Passes over what separates a name from the next part of a date.
fn gap(text: &mut &[u8]) {
    take(text, b"-/.,");
    while take(text, b" ").is_some() {}
}

/// A number of up to four digits, and how many it has.
fn number(text: &mut &[u8]) -> Option<(i64, usize)> {
    let size = count_digits(text, 4);
    Some((digits(text, size.max(1), 9999)?, size))
}

fn count_digits(text: &[u8], most: usize) -> usize {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.take(most).count()
}

/// Seconds ahead of UTC.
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

fn take(text: &mut &[u8], any_of: &[u8]) -> Option<u8> {
    let (&first, rest) = text
        .split_first()
        .filter(|(first, _)| any_of.contains(first))?;
    *text = rest;
    Some(first)
}

fn digits(text: &mut &[u8], count: usize, most: i64) -> Option<i64> {
    let (digits, rest) = text.split_at_checked(count)?;
    *text = rest;
    let add = |sum, &byte: &u8| Some(sum * 10 + i64::from(char::from(byte).to_digit(10)?));
    digits
        .iter()
        .try_fold(0, add)
        .filter(|&value| value <= most)
}

/// Days since the start of 1970, if the date exists.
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
    (1..=lengths[months_before])
        .contains(&day)
        .then_some(since_year_0 + day - 1 - 719_528)
}
