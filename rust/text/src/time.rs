//! Dates and times with the year first, the one spelling that is never ambiguous.

pub const NANOS_A_SECOND: i128 = 1_000_000_000;

pub struct Moment {
    /// Since the start of 1970; in UTC if the text has a zone.
    pub nanos: i128,
    pub has_clock: bool,
    pub has_zone: bool,
}

/// `YYYY-MM-DD` or `YYYY/MM/DD`, then perhaps `[T ]HH:MM[:SS[.F]]` and `Z` or `±HH[[:]MM]`.
pub fn parse(mut text: &[u8]) -> Option<Moment> {
    let text = &mut text;
    let year = digits(text, 4, 9999)?;
    let mark = [take(text, b"-/")?];
    let month = digits(text, 2, 12)?;
    take(text, &mark)?;
    let mut seconds = days(year, month, digits(text, 2, 31)?)? * 86_400;
    let (has_clock, mut has_zone, mut fraction) = (take(text, b"T ").is_some(), false, 0);
    if has_clock {
        seconds += digits(text, 2, 23)? * 3600;
        take(text, b":")?;
        seconds += digits(text, 2, 59)? * 60;
        if take(text, b":").is_some() {
            seconds += digits(text, 2, 59)?;
            if take(text, b".").is_some() {
                let count = text
                    .iter()
                    .take(9)
                    .take_while(|byte| byte.is_ascii_digit())
                    .count();
                fraction = digits(text, count.max(1), i64::MAX)? * 10i64.pow(9 - count as u32);
            }
        }
        has_zone = !text.is_empty();
        if has_zone {
            seconds -= zone(text)?;
        }
    }
    text.is_empty().then_some(Moment {
        nanos: i128::from(seconds) * NANOS_A_SECOND + i128::from(fraction),
        has_clock,
        has_zone,
    })
}

/// Seconds ahead of UTC.
fn zone(text: &mut &[u8]) -> Option<i64> {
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
    let months_before = usize::try_from(month - 1).ok()?;
    let leap_years = (year + 3) / 4 - (year + 99) / 100 + (year + 399) / 400;
    let since_year_0 = year * 365 + leap_years + lengths[..months_before].iter().sum::<i64>();
    (1..=lengths[months_before])
        .contains(&day)
        .then_some(since_year_0 + day - 1 - 719_528)
}
