//! Parses CSV rows into arrays.

use crate::Dialect;
use crate::fields::{Fields, QuoteError};
use crate::floats;
use crate::number::{self, Decimal, FormattedNumber, long_float};
use crate::time::{self, DateOrder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    /// `size` is 1, 2, 4 or 8 bytes.
    Integer {
        size: usize,
        signed: bool,
    },
    Float32,
    Float64,
    /// An int64 count of units since 1970, where a unit is `nanos` nanoseconds.
    Time {
        nanos: i128,
    },
    Text,
}

impl Kind {
    /// Returns the number of bytes that one cell takes in `Output::values`.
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
    /// Whether any common thousands separator is accepted, not only the dialect's.
    pub grouped: bool,
    pub date_order: Option<DateOrder>,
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

/// The destination for some columns of one kind, which are stored as a row-major matrix.
pub struct Output<'a> {
    pub kind: Kind,
    pub notation: Notation,
    pub columns: &'a [usize],
    /// The buffer for the numbers, which are little-endian. A null or invalid cell becomes zero.
    pub values: &'a mut [u8],
    pub buffers: OutputBuffers,
}

/// The parts of an output whose size is not known in advance.
#[derive(Default)]
pub struct OutputBuffers {
    /// The flat indices of the null cells in the matrix.
    pub nulls: Vec<i64>,
    /// The text cells concatenated, and their lengths.
    pub text: Vec<u8>,
    pub lengths: Vec<i64>,
}

/// The kind of an error. Python matches on the names of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    UnclosedQuote,
    TextAfterQuote,
    /// The row has the wrong number of fields. The error's `column` holds that number.
    Width,
    Syntax,
    Range,
    Length,
    /// The cell was truncated, but the row is still valid.
    Truncated,
}

#[derive(Debug, PartialEq, Eq)]
pub struct RowError {
    pub row: usize,
    pub column: usize,
    pub problem: Problem,
    /// The first bytes of the cell.
    pub cell: Vec<u8>,
}

/// Fills the outputs, whose column indices must be less than `width`. Returns the first error of
/// each bad row.
pub fn parse(
    rows: &[&[u8]],
    dialect: &Dialect,
    width: usize,
    outputs: &mut [Output],
) -> Vec<RowError> {
    let mut parser = Parser {
        dialect,
        fast_decimals: dialect.allows_fast_decimals() && dialect.max_field_length > 16,
        row: 0,
        errors: Vec::new(),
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
            Err(QuoteError::UnclosedQuote(column)) => (column, Problem::UnclosedQuote),
            Err(QuoteError::TextAfterQuote(column)) => (column, Problem::TextAfterQuote),
        };
        parser.report(column, problem, text);
        for output in outputs.iter_mut() {
            let count = output.columns.len();
            let size = count * output.kind.size();
            output.values[row * size..][..size].fill(0);
            if output.kind == Kind::Text {
                output.buffers.lengths.resize((row + 1) * count, 0);
            }
        }
    }
    parser.errors
}

struct Parser<'a> {
    dialect: &'a Dialect,
    fast_decimals: bool,
    row: usize,
    errors: Vec<RowError>,
}

impl Parser<'_> {
    #[inline]
    fn fill(&mut self, fields: &Fields, output: &mut Output) {
        match output.kind {
            Kind::Text => self.fill_text(fields, output),
            Kind::Float32 => {
                self.fill_numbers::<4>(fields, output, |d| Some(d.to_f32()?.to_bits().into()))
            }
            Kind::Float64 => {
                self.fill_numbers::<8>(fields, output, |d| Some(d.to_f64()?.to_bits()))
            }
            Kind::Boolean => self.fill_numbers::<1>(fields, output, |_| None),
            Kind::Time { .. } => self.fill_numbers::<8>(fields, output, |_| None),
            Kind::Integer { size, signed } => {
                let fast_path =
                    |decimal: Decimal| to_integer_bits(decimal.to_i64()?.into(), size, signed).ok();
                match size {
                    1 => self.fill_numbers::<1>(fields, output, fast_path),
                    2 => self.fill_numbers::<2>(fields, output, fast_path),
                    4 => self.fill_numbers::<4>(fields, output, fast_path),
                    _ => self.fill_numbers::<8>(fields, output, fast_path),
                }
            }
        }
    }

    /// `fast_path` converts a short decimal to the output's bits, or returns `None` to fall back to
    /// the general parser.
    #[inline(always)]
    fn fill_numbers<const SIZE: usize>(
        &mut self,
        fields: &Fields,
        output: &mut Output,
        fast_path: impl Fn(Decimal) -> Option<u64>,
    ) {
        let (fast_decimals, point) = (self.fast_decimals, output.notation.decimal);
        let (kind, notation) = (output.kind, &output.notation);
        let first = self.row * output.columns.len();
        let slots = &mut output.values.as_chunks_mut::<SIZE>().0[first..];
        let (columns, mut index) = (output.columns, 0);
        let has_runs = fast_decimals && matches!(kind, Kind::Float32 | Kind::Float64);
        while index < columns.len() {
            let mut stop = columns.len();
            if has_runs {
                index += floats::parse_run(fields, &columns[index..], point, &mut slots[index..]);
                stop = stop.min(index + 4);
            }
            for (slot, &column) in slots[index..stop].iter_mut().zip(&columns[index..stop]) {
                let decimal = fields.decimal(column, point).filter(|_| fast_decimals);
                let bits = decimal.and_then(|(decimal, _)| fast_path(decimal));
                let bits =
                    bits.or_else(|| self.parse_cell(fields.get(column), column, kind, notation));
                if bits.is_none() {
                    output.buffers.nulls.push((first + index) as i64);
                }
                slot.copy_from_slice(&bits.unwrap_or(0).to_le_bytes()[..SIZE]);
                index += 1;
            }
        }
    }

    /// Parses any cell into the output's bits. Returns `None` for a null.
    #[inline(never)]
    fn parse_cell(
        &mut self,
        cell: &[u8],
        column: usize,
        kind: Kind,
        notation: &Notation,
    ) -> Option<u64> {
        let (point, dialect) = (notation.decimal, self.dialect);
        let float_bits = match kind {
            _ if !self.fast_decimals => None,
            Kind::Float32 => long_float(cell, point, dialect).map(|v: f32| v.to_bits().into()),
            Kind::Float64 => long_float(cell, point, dialect).map(f64::to_bits),
            _ => None,
        };
        if float_bits.is_some() {
            return float_bits;
        }
        let cell = self.limit_length(cell, column).trim_ascii();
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

    fn fill_text(&mut self, fields: &Fields, output: &mut Output) {
        let buffers = &mut output.buffers;
        for &column in output.columns {
            let cell = self.limit_length(fields.get(column), column);
            if self.dialect.missing_text && self.dialect.is_missing(cell.trim_ascii()) {
                buffers.nulls.push(buffers.lengths.len() as i64);
            }
            buffers.text.extend_from_slice(cell);
            buffers.lengths.push(cell.len() as i64);
        }
    }

    /// Reports a cell that is too long, and truncates it at a character boundary.
    fn limit_length<'c>(&mut self, cell: &'c [u8], column: usize) -> &'c [u8] {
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
        // Bytes of the form 0b10xxxxxx continue a UTF-8 character.
        let end = cell[..=limit].iter().rposition(|byte| byte & 0xc0 != 0x80);
        &cell[..end.unwrap_or(0)]
    }

    #[cold]
    fn report(&mut self, column: usize, problem: Problem, cell: &[u8]) {
        let is_bad =
            |error: &RowError| error.row == self.row && error.problem != Problem::Truncated;
        if !self.errors.last().is_some_and(is_bad) {
            self.errors.push(RowError {
                row: self.row,
                column,
                problem,
                cell: cell[..cell.len().min(60)].to_vec(),
            });
        }
    }
}

#[inline(always)]
fn to_integer_bits(value: i128, size: usize, signed: bool) -> Result<u64, Problem> {
    let span = 1i128 << (8 * size);
    let min = if signed { -span / 2 } else { 0 };
    let fits = (min..min + span).contains(&value);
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
            && let Some(number) = FormattedNumber::read(text, notation.decimal)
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
                moment if moment % nanos == 0 => to_integer_bits(moment / nanos, 8, true),
                _ => Err(Problem::Range),
            }
        }
        Kind::Integer { size, signed } => {
            let text = text()?;
            let integer_part = match text.split_once('.') {
                Some((integer_part, zeros)) if zeros.bytes().all(|byte| byte == b'0') => {
                    integer_part
                }
                _ => &text,
            };
            let value = number::integer(integer_part, dialect.base).ok_or(Problem::Syntax)?;
            to_integer_bits(value, size, signed)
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
