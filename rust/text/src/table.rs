//! CSV rows into arrays.

use crate::Dialect;
use crate::fields::{Broken, Fields};
use crate::number::{self, Decimal, Written, long_float};
use crate::time::{self, Order};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    /// Of 1, 2, 4 or 8 bytes.
    Integer {
        size: usize,
        signed: bool,
    },
    Float32,
    Float64,
    /// An int64 count of a unit since 1970.
    Time {
        nanos: i128,
    },
    Text,
}

impl Kind {
    /// The bytes that one cell takes in `Output::values`.
    pub fn size(self) -> usize {
        match self {
            Kind::Text => 0,
            Kind::Boolean => 1,
            Kind::Integer { size, .. } => size,
            Kind::Float32 => 4,
            Kind::Float64 | Kind::Time { .. } => 8,
        }
    }
}

/// How the numbers and dates of some columns are written.
#[derive(Clone, Copy)]
pub struct Notation {
    pub decimal: u8,
    /// Whether any usual mark may separate thousands, and not only the dialect's.
    pub grouped: bool,
    pub date_order: Option<Order>,
}

impl Notation {
    pub fn of(dialect: &Dialect) -> Self {
        Notation {
            decimal: dialect.decimal,
            grouped: false,
            date_order: None,
        }
    }
}

/// Some columns of one kind, as a row-major matrix.
pub struct Output<'a> {
    pub kind: Kind,
    pub notation: Notation,
    pub columns: &'a [usize],
    /// Room for all the numbers, little-endian. A null or bad cell becomes zero.
    pub values: &'a mut [u8],
    pub found: Found,
}

#[derive(Default)]
pub struct Found {
    /// The cells without a value, counted along the matrix.
    pub nulls: Vec<i64>,
    /// Text cells end to end, and their lengths.
    pub text: Vec<u8>,
    pub lengths: Vec<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    UnclosedQuote,
    TextAfterQuote,
    /// The fault's `column` is the number of fields.
    Width,
    Syntax,
    Range,
    Length,
    /// The row is good, but this cell was cut.
    Truncated,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    pub row: usize,
    pub column: usize,
    pub problem: Problem,
    /// How the cell starts.
    pub cell: Vec<u8>,
}

/// Fills the outputs, whose columns must be below `width`. Returns each bad row's first fault.
pub fn parse(
    rows: &[&[u8]],
    dialect: &Dialect,
    width: usize,
    outputs: &mut [Output],
) -> Vec<Fault> {
    let mut parser = Parser {
        dialect,
        plain: dialect.plain_decimals() && dialect.max_field_length > 16,
        row: 0,
        faults: Vec::new(),
    };
    let mut fields = Fields::default();
    for (row, text) in rows.iter().enumerate() {
        parser.row = row;
        let (column, problem) = match fields.split(text, dialect) {
            Ok(()) if fields.has_width(width) => {
                outputs
                    .iter_mut()
                    .for_each(|output| parser.fill(&fields, output));
                continue;
            }
            Ok(()) => (fields.count(), Problem::Width),
            Err(Broken::UnclosedQuote(column)) => (column, Problem::UnclosedQuote),
            Err(Broken::TextAfterQuote(column)) => (column, Problem::TextAfterQuote),
        };
        parser.report(column, problem, text);
        for output in outputs.iter_mut() {
            let count = output.columns.len();
            let size = count * output.kind.size();
            output.values[row * size..][..size].fill(0);
            if output.kind == Kind::Text {
                output.found.lengths.resize((row + 1) * count, 0);
            }
        }
    }
    parser.faults
}

struct Parser<'a> {
    dialect: &'a Dialect,
    plain: bool,
    row: usize,
    faults: Vec<Fault>,
}

impl Parser<'_> {
    #[inline]
    fn fill(&mut self, fields: &Fields, output: &mut Output) {
        match output.kind {
            Kind::Text => self.texts(fields, output),
            Kind::Float32 => {
                self.numbers::<4>(fields, output, |d| Some(d.to_f32()?.to_bits().into()))
            }
            Kind::Float64 => self.numbers::<8>(fields, output, |d| Some(d.to_f64()?.to_bits())),
            Kind::Boolean => self.numbers::<1>(fields, output, |_| None),
            Kind::Time { .. } => self.numbers::<8>(fields, output, |_| None),
            Kind::Integer { size, signed } => {
                let quick = |decimal: Decimal| fit(decimal.to_i64()?.into(), size, signed).ok();
                match size {
                    1 => self.numbers::<1>(fields, output, quick),
                    2 => self.numbers::<2>(fields, output, quick),
                    4 => self.numbers::<4>(fields, output, quick),
                    _ => self.numbers::<8>(fields, output, quick),
                }
            }
        }
    }

    /// `quick` gives the bits of a short decimal, or `None` to leave it to the general parser.
    #[inline(always)]
    fn numbers<const SIZE: usize>(
        &mut self,
        fields: &Fields,
        output: &mut Output,
        quick: impl Fn(Decimal) -> Option<u64>,
    ) {
        let (plain, point) = (self.plain, output.notation.decimal);
        let (kind, notation) = (output.kind, &output.notation);
        let first = self.row * output.columns.len();
        let slots = &mut output.values.as_chunks_mut::<SIZE>().0[first..];
        for (place, (slot, &column)) in slots.iter_mut().zip(output.columns).enumerate() {
            let decimal = fields.decimal(column, point).filter(|_| plain);
            let bits = decimal.and_then(|(decimal, _)| quick(decimal));
            let bits = bits.or_else(|| self.number(fields.get(column), column, kind, notation));
            if bits.is_none() {
                output.found.nulls.push((first + place) as i64);
            }
            slot.copy_from_slice(&bits.unwrap_or(0).to_le_bytes()[..SIZE]);
        }
    }

    /// The bits of any cell, or `None` for a null.
    #[inline(never)]
    fn number(
        &mut self,
        cell: &[u8],
        column: usize,
        kind: Kind,
        notation: &Notation,
    ) -> Option<u64> {
        let (point, dialect) = (notation.decimal, self.dialect);
        let long = match kind {
            _ if !self.plain => None,
            Kind::Float32 => long_float(cell, point, dialect).map(|v: f32| v.to_bits().into()),
            Kind::Float64 => long_float(cell, point, dialect).map(f64::to_bits),
            _ => None,
        };
        if long.is_some() {
            return long;
        }
        let cell = self.limited(cell, column).trim_ascii();
        if self.dialect.is_missing(cell) {
            return None;
        }
        Some(
            convert(cell, kind, notation, dialect).unwrap_or_else(|problem| {
                self.report(column, problem, cell);
                0
            }),
        )
    }

    fn texts(&mut self, fields: &Fields, output: &mut Output) {
        let found = &mut output.found;
        for &column in output.columns {
            let cell = self.limited(fields.get(column), column);
            if self.dialect.missing_text && self.dialect.is_missing(cell.trim_ascii()) {
                found.nulls.push(found.lengths.len() as i64);
            }
            found.text.extend_from_slice(cell);
            found.lengths.push(cell.len() as i64);
        }
    }

    /// The cell, cut between two characters if it is too long.
    fn limited<'c>(&mut self, cell: &'c [u8], column: usize) -> &'c [u8] {
        let limit = self.dialect.max_field_length;
        if cell.len() <= limit {
            return cell;
        }
        let problem = if self.dialect.truncate {
            Problem::Truncated
        } else {
            Problem::Length
        };
        self.report(column, problem, cell);
        let end = cell[..=limit].iter().rposition(|byte| byte & 0xc0 != 0x80);
        &cell[..end.unwrap_or(0)]
    }

    #[cold]
    fn report(&mut self, column: usize, problem: Problem, cell: &[u8]) {
        let is_bad = |fault: &Fault| fault.row == self.row && fault.problem != Problem::Truncated;
        if !self.faults.last().is_some_and(is_bad) {
            self.faults.push(Fault {
                row: self.row,
                column,
                problem,
                cell: cell[..cell.len().min(60)].to_vec(),
            });
        }
    }
}

#[inline(always)]
fn fit(value: i128, size: usize, signed: bool) -> Result<u64, Problem> {
    let span = 1i128 << (8 * size);
    let least = if signed { -span / 2 } else { 0 };
    let fits = (least..least + span).contains(&value);
    fits.then_some(value as u64).ok_or(Problem::Range)
}

fn convert(
    cell: &[u8],
    kind: Kind,
    notation: &Notation,
    dialect: &Dialect,
) -> Result<u64, Problem> {
    let text = || {
        if notation.grouped
            && let Ok(text) = str::from_utf8(cell)
            && let Some(number) = Written::read(text, notation.decimal)
        {
            return Ok(number.plain().into());
        }
        number::plain(cell, notation.decimal, dialect).ok_or(Problem::Syntax)
    };
    match kind {
        Kind::Text => Err(Problem::Syntax),
        Kind::Boolean => match cell {
            b"0" | b"1" => Ok(u64::from(cell == b"1")),
            _ => number::boolean(cell).map(u64::from).ok_or(Problem::Syntax),
        },
        Kind::Time { nanos } => {
            let moment = time::read(cell).and_then(|time| time.nanos(notation.date_order));
            match moment.ok_or(Problem::Syntax)? {
                moment if moment % nanos == 0 => fit(moment / nanos, 8, true),
                _ => Err(Problem::Range),
            }
        }
        Kind::Integer { size, signed } => {
            let text = text()?;
            let whole = match text.split_once('.') {
                Some((whole, zeros)) if zeros.bytes().all(|byte| byte == b'0') => whole,
                _ => &text,
            };
            let value = number::integer(whole, dialect.base).ok_or(Problem::Syntax)?;
            fit(value, size, signed)
        }
        Kind::Float32 | Kind::Float64 => {
            let mut text = text()?;
            if dialect.base != 10 {
                match number::integer(&text, dialect.base) {
                    Some(value) if value.abs() == i128::MAX => return Err(Problem::Range),
                    Some(value) => text = value.to_string().into(),
                    None if number::integer(&text, 10).is_some() => return Err(Problem::Syntax),
                    None => {}
                }
            }
            let parsed = match kind {
                Kind::Float32 => text
                    .parse()
                    .map(|v: f32| (v.to_bits().into(), v.is_infinite())),
                _ => text.parse().map(|v: f64| (v.to_bits(), v.is_infinite())),
            };
            match parsed.map_err(|_| Problem::Syntax)? {
                (_, true) if text.bytes().any(|byte| byte.is_ascii_digit()) => Err(Problem::Range),
                (bits, _) => Ok(bits),
            }
        }
    }
}
