//! Parses numbers in cells. Floats are correctly rounded.

use std::borrow::Cow;

use fast_float2::FastFloat;

use crate::Dialect;
use crate::simd::Digits;

/// A float64 represents every integer up to this value exactly.
pub const MAX_EXACT_INTEGER: u64 = 1 << 53;

pub(crate) static POWERS_OF_TEN: [f64; 16] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
];

/// A short decimal. Its conversions return `None` when the general parser is needed.
#[derive(Clone, Copy)]
pub struct Decimal {
    pub magnitude: Digits,
    pub negative: bool,
}

impl Decimal {
    /// Converts to float64. Both operands of the division are exact, so it rounds only once.
    #[inline(always)]
    pub fn to_f64(self) -> Option<f64> {
        let magnitude =
            self.magnitude.digits as i64 as f64 / POWERS_OF_TEN[self.magnitude.scale as usize & 15];
        let signed = f64::from_bits(magnitude.to_bits() | u64::from(self.negative) << 63);
        (self.magnitude.digits <= MAX_EXACT_INTEGER).then_some(signed)
    }

    /// Converts to float32 through float64. That rounds wrongly only if the float64 is halfway
    /// between two float32 values, which is when its low 29 bits are a one followed by zeros.
    #[inline(always)]
    pub fn to_f32(self) -> Option<f32> {
        let wide = self.to_f64()?;
        (wide.to_bits() & 0x1fff_ffff != 0x1000_0000).then_some(wide as f32)
    }

    #[inline(always)]
    pub fn to_i64(self) -> Option<i64> {
        let magnitude = self.magnitude.digits as i64;
        (!self.magnitude.has_point).then_some(if self.negative { -magnitude } else { magnitude })
    }
}

/// Parses a finite float in standard notation. This is the fast path for those too long for a
/// `Decimal`.
#[inline]
pub fn long_float<T: FastFloat + Into<f64>>(
    cell: &[u8],
    decimal: u8,
    dialect: &Dialect,
) -> Option<T> {
    let eligible = decimal == b'.' && cell.len() <= dialect.max_field_length;
    let value: T = fast_float2::parse(cell).ok().filter(|_| eligible)?;
    value.into().is_finite().then_some(value)
}

/// Normalises a cell for Rust's number parsers: a decimal point, and no thousands separators.
pub fn plain<'a>(cell: &'a [u8], decimal: u8, dialect: &Dialect) -> Option<Cow<'a, str>> {
    let text = str::from_utf8(cell).ok()?;
    if decimal == b'.' && dialect.thousands.is_empty() {
        return Some(text.into());
    }
    let (integer_part, fraction) = match text.split_once(char::from(decimal)) {
        Some((integer_part, fraction)) => (integer_part, Some(fraction)),
        None => (text, None),
    };
    let mut plain = match str::from_utf8(&dialect.thousands).ok()? {
        // Spreadsheets write one of the no-break spaces where they show a space.
        " " => remove_separators(&integer_part.replace(['\u{a0}', '\u{202f}'], " "), " ")?,
        separator if !separator.is_empty() => remove_separators(integer_part, separator)?,
        _ => integer_part.to_owned(),
    };
    if plain.contains('.') {
        return None;
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    Some(plain.into())
}

/// Removes the thousands separators, or returns `None` if the groups have the wrong lengths. Indian
/// notation has middle groups of two digits.
fn remove_separators(integer_part: &str, separator: &str) -> Option<String> {
    let groups: Vec<&str> = integer_part.split(separator).collect();
    let regular = match groups[..] {
        [first, ref middle @ .., last] => {
            (1..=3).contains(&first.trim_start_matches(['-', '+']).len())
                && middle.iter().all(|group| matches!(group.len(), 2 | 3))
                && last.len() == 3
        }
        _ => true,
    };
    regular.then(|| groups.concat())
}

/// Parses an integer. A value that does not fit in 128 bits saturates to `±i128::MAX`.
pub fn integer(text: &str, base: u32) -> Option<i128> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let digits = match (base, unsigned.as_bytes()) {
        (2, [b'0', b'b' | b'B', ..]) | (8, [b'0', b'o' | b'O', ..]) => &unsigned[2..],
        (16, [b'0', b'x' | b'X', ..]) => &unsigned[2..],
        _ => unsigned,
    };
    let magnitude = digits.chars().try_fold(0i128, |magnitude, digit| {
        let digit = digit.to_digit(base)?;
        Some(
            magnitude
                .saturating_mul(base.into())
                .saturating_add(digit.into()),
        )
    })?;
    (!digits.is_empty()).then_some(if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    })
}

pub fn boolean(cell: &[u8]) -> Option<bool> {
    let is = |word: &[u8]| cell.eq_ignore_ascii_case(word);
    (is(b"true") || is(b"false")).then_some(cell.len() == 4)
}

/// A number in a locale's notation, such as `1,234.5`, `1.234,5` or `1 234`. Its sign may be the
/// Unicode minus (U+2212).
pub struct FormattedNumber<'a> {
    pub negative: bool,
    /// The integer part, including any thousands separators.
    pub integer_part: &'a str,
    pub separator: Option<char>,
    pub fraction: Option<&'a str>,
    pub exponent: Option<&'a str>,
}

impl<'a> FormattedNumber<'a> {
    /// `decimal` is a point or a comma. The other of the two may be the thousands separator.
    pub fn read(text: &'a str, decimal: u8) -> Option<Self> {
        let split = |text: &'a str, marks: &[u8]| {
            let at = text.bytes().position(|byte| marks.contains(&byte));
            at.map_or((text, None), |at| (&text[..at], Some(&text[at + 1..])))
        };
        let unsigned = text.strip_prefix(['-', '+', '\u{2212}']).unwrap_or(text);
        let (mantissa, exponent) = split(unsigned, b"eE");
        let (integer_part, fraction) = split(mantissa, &[decimal]);
        let separator = integer_part.chars().find(|digit| !digit.is_ascii_digit());
        let valid = fraction.is_none_or(all_digits)
            && exponent.is_none_or(|e| all_digits(e.strip_prefix(['-', '+']).unwrap_or(e)))
            && separator.map_or(!integer_part.is_empty(), |separator| {
                is_grouped(integer_part, separator)
            });
        valid.then_some(FormattedNumber {
            negative: text.starts_with(['-', '\u{2212}']),
            integer_part,
            separator,
            fraction,
            exponent,
        })
    }

    pub fn is_integer(&self) -> bool {
        self.fraction.is_none() && self.exponent.is_none()
    }

    /// Returns the number in the notation that Rust's parsers accept.
    pub fn plain(&self) -> String {
        let mut plain = String::from(if self.negative { "-" } else { "" });
        plain.extend(self.integer_part.chars().filter(char::is_ascii_digit));
        plain.extend(self.fraction.into_iter().flat_map(|digits| [".", digits]));
        plain.extend(self.exponent.into_iter().flat_map(|digits| ["e", digits]));
        plain
    }
}

fn all_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `separator` divides `integer_part` into thousands or, for a comma, into Indian digit
/// groups.
fn is_grouped(integer_part: &str, separator: char) -> bool {
    let has_groups = |group_size: usize| {
        let mut groups = integer_part.split(separator);
        let is_first = |group: &str| group.len() <= group_size && !group.starts_with('0');
        groups.next().is_some_and(is_first)
            && groups.next_back().is_some_and(|group| group.len() == 3)
            && groups.all(|group| group.len() == group_size)
    };
    ".,' \u{2019}\u{a0}\u{2009}\u{202f}".contains(separator)
        && (has_groups(3) || (separator == ',' && has_groups(2)))
        && integer_part.split(separator).all(all_digits)
}
