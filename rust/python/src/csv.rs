//! Row splitting, type statistics and parsing for CSV.

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use stoker_text::fields::Fields;
use stoker_text::rows::{self, Rows};
use stoker_text::table::{self, Kind, Notation, Output, OutputBuffers};
use stoker_text::time::{DateOrder, NANOS_PER_SECOND};
use stoker_text::{Dialect, survey};

use crate::support::{PyBlobs, without_gil};

/// A loop over fewer rows than this takes less time than handing the GIL to another thread.
const MIN_ROWS_WITHOUT_GIL: usize = 4096;

pub type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// A `stoker.formats.text.dialect.Dialect`, which has checked its values, as an argument.
#[derive(FromPyObject)]
struct PyDialect {
    delimiter: Option<char>,
    quote: Option<char>,
    comment: Option<String>,
    quoted_newlines: bool,
    cr_ends_lines: bool,
    width: usize,
    skip_blank_lines: bool,
    trim: bool,
    max_line_length: usize,
    max_field_length: Option<usize>,
    truncate: bool,
    decimal: char,
    thousands: Option<String>,
    base: u32,
    missing: Vec<String>,
    missing_text: bool,
}

impl From<PyDialect> for Dialect {
    fn from(dialect: PyDialect) -> Self {
        Dialect {
            delimiter: dialect.delimiter.map(|mark| mark as u8),
            quote: dialect.quote.map(|mark| mark as u8),
            comment: dialect.comment.unwrap_or_default().into(),
            quoted_newlines: dialect.quoted_newlines,
            cr_ends_lines: dialect.cr_ends_lines,
            width: dialect.width,
            skip_blank_lines: dialect.skip_blank_lines,
            trim: dialect.trim,
            max_line_length: dialect.max_line_length,
            max_field_length: dialect.max_field_length.unwrap_or(usize::MAX),
            truncate: dialect.truncate,
            decimal: dialect.decimal as u8,
            thousands: dialect.thousands.unwrap_or_default().into(),
            base: dialect.base,
            missing: dialect.missing.into_iter().map(Vec::from).collect(),
            missing_text: dialect.missing_text,
        }
    }
}

/// The fields of `Rows` up to `empty_rows`, in order.
pub type PyRows<'py> = (
    Array<'py, i64>,
    Array<'py, i64>,
    Array<'py, i64>,
    usize,
    i64,
    usize,
);

pub fn rows_to_python(py: Python<'_>, rows: Rows) -> PyRows<'_> {
    let array = |values| PyArray1::from_vec(py, values);
    let (starts, lengths, lines) = (array(rows.starts), array(rows.lengths), array(rows.lines));
    (
        starts,
        lengths,
        lines,
        rows.used,
        rows.line_count,
        rows.empty_rows,
    )
}

/// Splits a buffer into rows. Returns the rows, their `kept_crs`, and the fields of their `Quotes`.
///
/// A row that is too long raises `ValueError`, whose argument is the number of lines before it.
#[pyfunction]
fn split_rows<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'py, u8>,
    dialect: PyDialect,
    last: bool,
) -> PyResult<(PyRows<'py>, usize, [usize; 4])> {
    let data = data.as_slice()?;
    let rows = without_gil(py, || rows::split(data, &dialect.into(), last))?;
    let rows = rows.map_err(|error| PyValueError::new_err(error.line))?;
    let (kept_crs, quotes) = (rows.kept_crs, rows.quotes);
    let counts = [quotes.fields, quotes.escaped, quotes.inner, quotes.broken];
    Ok((rows_to_python(py, rows), kept_crs, counts))
}

/// Returns the rows' lengths as uint32, and the indices of their `rows::jumps`.
#[pyfunction]
fn row_jumps<'py>(
    py: Python<'py>,
    starts: PyReadonlyArray1<'py, i64>,
    lengths: PyReadonlyArray1<'py, i64>,
    lines: PyReadonlyArray1<'py, i64>,
) -> PyResult<(Array<'py, u32>, Array<'py, i64>)> {
    let (starts, lengths, lines) = (starts.as_slice()?, lengths.as_slice()?, lines.as_slice()?);
    let work = || {
        let narrow: Vec<u32> = lengths.iter().map(|&length| length as u32).collect();
        (narrow, rows::jumps(starts, lengths, lines))
    };
    let (narrow, jumps) = match starts.len() < MIN_ROWS_WITHOUT_GIL {
        true => work(),
        false => without_gil(py, work)?,
    };
    Ok((
        PyArray1::from_vec(py, narrow),
        PyArray1::from_vec(py, jumps),
    ))
}

/// Fills `out` with the start of each row, given the starts of the `row_jumps`.
#[pyfunction]
fn fill_row_starts<'py>(
    py: Python<'py>,
    lengths: PyReadonlyArray1<'py, u32>,
    jumps: PyReadonlyArray1<'py, i64>,
    jump_starts: PyReadonlyArray1<'py, i64>,
    mut out: PyReadwriteArray1<'py, i64>,
) -> PyResult<()> {
    let (lengths, jumps) = (lengths.as_slice()?, jumps.as_slice()?);
    let (jump_starts, out) = (jump_starts.as_slice()?, out.as_slice_mut()?);
    let mut work = || rows::fill_starts(lengths, jumps, jump_starts, out);
    let filled = match lengths.len() < MIN_ROWS_WITHOUT_GIL {
        true => work(),
        false => without_gil(py, work)?,
    };
    filled.ok_or_else(|| PyValueError::new_err("the jumps do not match the rows"))
}

/// Splits a row into fields. Returns `None` if its quotes are malformed.
#[pyfunction]
fn split_fields<'py>(
    py: Python<'py>,
    row: &[u8],
    dialect: PyDialect,
) -> Option<Vec<Bound<'py, PyBytes>>> {
    let mut fields = Fields::default();
    fields.split(row, &dialect.into()).ok()?;
    Some(
        (0..fields.count())
            .map(|index| PyBytes::new(py, fields.get(index)))
            .collect(),
    )
}

/// Returns, for each column in turn, the count of each class, the first row of each class, and the
/// `seen` flags.
#[pyfunction]
fn survey_csv<'py>(
    py: Python<'py>,
    rows: PyBlobs<'py>,
    dialect: PyDialect,
    width: usize,
) -> PyResult<Array<'py, i64>> {
    let rows = rows.slices()?;
    let columns = without_gil(py, || survey::survey(&rows, &dialect.into(), width))?;
    let numbers = columns.into_iter().flat_map(|column| {
        column
            .counts
            .into_iter()
            .chain(column.first_rows)
            .chain([column.seen.into()])
    });
    Ok(PyArray1::from_iter(py, numbers))
}

/// Returns the indices of the rows that seem to be several rows joined by stray quotes.
#[pyfunction]
fn joined_rows(
    py: Python<'_>,
    rows: PyBlobs<'_>,
    dialect: PyDialect,
    width: usize,
) -> PyResult<Vec<usize>> {
    let (row_texts, dialect) = (rows.slices()?, dialect.into());
    let is_joined =
        |&number: &usize| rows::looks_like_joined_rows(row_texts[number], &dialect, width);
    without_gil(py, || (0..row_texts.len()).filter(is_joined).collect())
}

/// Returns the indices of the rows that equal `text`, such as repeated headers.
#[pyfunction]
fn repeated_rows(
    data: PyReadonlyArray1<'_, u8>,
    starts: PyReadonlyArray1<'_, i64>,
    lengths: PyReadonlyArray1<'_, i64>,
    text: &[u8],
) -> PyResult<Vec<usize>> {
    let (data, starts, lengths) = (data.as_slice()?, starts.as_slice()?, lengths.as_slice()?);
    let repeats = |(number, (&start, &length)): (usize, (&i64, &i64))| {
        let row = data.get(start as usize..)?.get(..length as usize)?;
        // 0xEF is the first byte of a byte-order mark.
        let may_match = row.first() == text.first() || row.first() == Some(&0xef);
        (may_match && rows::repeats(row, text)).then_some(number)
    };
    Ok(starts
        .iter()
        .zip(lengths)
        .enumerate()
        .filter_map(repeats)
        .collect())
}

/// A `stoker.formats.text.notation.Notation`.
type PyNotation = (char, bool, Option<String>);

fn notation_of((decimal, grouped, date_order): &PyNotation) -> Notation {
    Notation {
        decimal: *decimal as u8,
        grouped: *grouped,
        date_order: date_order.as_deref().map(|order| match order {
            "dmy" => DateOrder::Day,
            "mdy" => DateOrder::Month,
            _ => DateOrder::Year,
        }),
    }
}

fn kind_of(dtype: &str) -> Option<Kind> {
    let time = |nanos| Some(Kind::Time { nanos });
    match dtype {
        "string" => Some(Kind::Text),
        "bool" => Some(Kind::Boolean),
        "float32" => Some(Kind::Float32),
        "float64" => Some(Kind::Float64),
        "datetime64[D]" => time(86_400 * NANOS_PER_SECOND),
        "datetime64[s]" => time(NANOS_PER_SECOND),
        "datetime64[ms]" => time(1_000_000),
        "datetime64[us]" => time(1000),
        "datetime64[ns]" => time(1),
        _ => {
            let bits: usize = dtype
                .trim_start_matches('u')
                .strip_prefix("int")?
                .parse()
                .ok()?;
            let (size, signed) = (bits / 8, !dtype.starts_with('u'));
            matches!(bits, 8 | 16 | 32 | 64).then_some(Kind::Integer { size, signed })
        }
    }
}

type PyOutputBuffers<'py> = (Array<'py, i64>, Array<'py, u8>, Array<'py, i64>);
type PyOutput<'py> = (
    String,
    Vec<usize>,
    Option<PyNotation>,
    Option<PyReadwriteArray1<'py, u8>>,
);
type PyRowError = (usize, usize, String, String);

/// Parses rows into outputs. Each output is a tuple of a dtype, the column indices, their notation
/// (`None` for the dialect's), and the bytes of the matrix to fill (`None` for text).
///
/// Returns the null indices, text and text lengths of each output, and the row, column, problem and
/// cell of each error.
#[pyfunction]
fn parse_csv<'py>(
    py: Python<'py>,
    rows: PyBlobs<'py>,
    dialect: PyDialect,
    width: usize,
    mut outputs: Vec<PyOutput<'py>>,
) -> PyResult<(Vec<PyOutputBuffers<'py>>, Vec<PyRowError>)> {
    let (rows, dialect) = (rows.slices()?, dialect.into());
    let mut native_outputs = Vec::new();
    for (dtype, columns, notation, values) in &mut outputs {
        let values = match values {
            Some(values) => values.as_slice_mut()?,
            None => &mut [],
        };
        let kind = kind_of(dtype)
            .filter(|kind| values.len() == rows.len() * columns.len() * kind.size())
            .filter(|_| columns.iter().all(|&column| column < width))
            .ok_or_else(|| PyValueError::new_err("an output does not match the rows"))?;
        native_outputs.push(Output {
            kind,
            notation: notation
                .as_ref()
                .map_or(Notation::of(&dialect), notation_of),
            columns,
            values,
            buffers: OutputBuffers::default(),
        });
    }
    let errors = without_gil(py, || {
        table::parse(&rows, &dialect, width, &mut native_outputs)
    })?;
    let buffers = native_outputs.into_iter().map(|Output { buffers, .. }| {
        let array = |values| PyArray1::from_vec(py, values);
        (
            array(buffers.nulls),
            PyArray1::from_vec(py, buffers.text),
            array(buffers.lengths),
        )
    });
    let errors = errors.into_iter().map(|error| {
        let cell = String::from_utf8_lossy(&error.cell).into_owned();
        (
            error.row,
            error.column,
            format!("{:?}", error.problem),
            cell,
        )
    });
    Ok((buffers.collect(), errors.collect()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(split_rows, module)?)?;
    module.add_function(wrap_pyfunction!(row_jumps, module)?)?;
    module.add_function(wrap_pyfunction!(fill_row_starts, module)?)?;
    module.add_function(wrap_pyfunction!(split_fields, module)?)?;
    module.add_function(wrap_pyfunction!(survey_csv, module)?)?;
    module.add_function(wrap_pyfunction!(joined_rows, module)?)?;
    module.add_function(wrap_pyfunction!(repeated_rows, module)?)?;
    module.add_function(wrap_pyfunction!(parse_csv, module)?)
}
