//! TFRecord and RecordIO framing, and parsing of their protobuf messages.

use std::ops::Range;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyBytes;
use stoker_records::column::{Column, KINDS, Kind, ParseError};
use stoker_records::frames::{self, FrameError, FrameSize, Framing, Payload};
use stoker_records::message::{Group, Message};
use stoker_records::parse::{FieldSpec, parse};
use stoker_records::survey::{MAX_FIELDS, survey};

use crate::support::{PyBlobs, without_gil};

type Ints<'py> = Bound<'py, PyArray1<i64>>;
type Object<'py> = Bound<'py, PyAny>;

const KIND_NAMES: [&str; KINDS.len()] = ["bytes", "float32", "float64", "int32", "int64"];
const GROUP_NAMES: [&str; 5] = ["context", "feature_lists", "features", "labels", "strings"];

fn unknown_name_error(name: &str) -> PyErr {
    PyValueError::new_err(format!("unknown name {name:?}"))
}

fn framing_named(name: &str) -> PyResult<Framing> {
    match name {
        "tfrecord" => Ok(Framing::TfRecord),
        "recordio" => Ok(Framing::RecordIo),
        _ => Err(unknown_name_error(name)),
    }
}

fn message_named(name: &str) -> PyResult<Message> {
    match name {
        "example" => Ok(Message::Example),
        "sagemaker" => Ok(Message::SageMaker),
        _ => Err(unknown_name_error(name)),
    }
}

fn groups_named(name: &str) -> PyResult<&'static [Group]> {
    Ok(match name {
        "context" => &[Group::Context],
        "feature_lists" => &[Group::FeatureLists],
        "either" => &[Group::Context, Group::FeatureLists],
        "features" => &[Group::Features],
        "labels" => &[Group::Labels],
        "strings" => &[Group::Strings],
        _ => return Err(unknown_name_error(name)),
    })
}

fn kind_named(name: &str) -> PyResult<Kind> {
    let index = KIND_NAMES.iter().position(|known| *known == name);
    index
        .map(|index| KINDS[index])
        .ok_or_else(|| unknown_name_error(name))
}

fn error_message(error: FrameError) -> &'static str {
    match error {
        FrameError::LengthCrc => "its length fails the CRC check",
        FrameError::PayloadCrc => "its content fails the CRC check",
        FrameError::Magic => "RecordIO's magic number is missing",
        FrameError::PartOrder => "its parts are not flagged first, middle and last in that order",
        FrameError::Size => "its length is not what it was when the file was indexed",
    }
}

/// Returns the buffer of `blobs`, and the range of each value in it.
fn ranges<'a>(blobs: &'a PyBlobs) -> PyResult<(&'a [u8], Vec<Range<usize>>)> {
    let buffer = blobs.view()?.data;
    let range = |slice: &[u8]| {
        let start = slice.as_ptr().addr() - buffer.as_ptr().addr();
        start..start + slice.len()
    };
    Ok((buffer, blobs.slices()?.into_iter().map(range).collect()))
}

/// Returns the sizes of the complete frames in `data`. The other results describe the next frame:
/// its size, whether that is exact or a minimum, and its error if it has one.
#[pyfunction]
fn scan_frames<'py>(
    py: Python<'py>,
    framing: &str,
    data: PyReadonlyArray1<'py, u8>,
) -> PyResult<(Ints<'py>, u64, bool, Option<&'static str>)> {
    let (framing, data) = (framing_named(framing)?, data.as_slice()?);
    let (sizes, next) = without_gil(py, || frames::scan(framing, data))?;
    let sizes = PyArray1::from_vec(py, sizes);
    Ok(match next {
        Ok(FrameSize::Exactly(size)) => (sizes, size, true, None),
        Ok(FrameSize::AtLeast(size)) => (sizes, size, false, None),
        Err(error) => (sizes, 0, false, Some(error_message(error))),
    })
}

/// Returns the starts and lengths of the payloads, a buffer of joined multi-part payloads, and the
/// errors. A start beyond the frames' buffer refers to the joined buffer, as if it were appended.
#[pyfunction]
fn unframe<'py>(
    py: Python<'py>,
    framing: &str,
    frames: PyBlobs<'py>,
    check_crc: bool,
) -> PyResult<Object<'py>> {
    let (framing, (buffer, frames)) = (framing_named(framing)?, ranges(&frames)?);
    let (mut joined, mut errors) = (Vec::new(), Vec::new());
    let locate = |(index, frame): (usize, Range<usize>)| {
        let (start, length) = match frames::payload(framing, &buffer[frame.clone()], check_crc) {
            Ok(Payload::Within(range)) => (frame.start + range.start, range.len()),
            Ok(Payload::Joined(bytes)) => {
                joined.extend_from_slice(&bytes);
                (buffer.len() + joined.len() - bytes.len(), bytes.len())
            }
            Err(error) => {
                errors.push((index, error_message(error)));
                (0, 0)
            }
        };
        (start as i64, length as i64)
    };
    let (starts, lengths) = without_gil(py, || frames.into_iter().enumerate().map(locate).unzip())?;
    let [starts, lengths] = [starts, lengths].map(|ints| PyArray1::<i64>::from_vec(py, ints));
    (starts, lengths, PyArray1::from_vec(py, joined), errors).into_bound_py_any(py)
}

/// Converts a column to its values and its counts.
fn column_to_python(py: Python<'_>, column: Column) -> PyResult<(Object<'_>, Object<'_>)> {
    let ints = |ints| PyArray1::<i64>::from_vec(py, ints).into_any();
    let values = match column.kind {
        Some(Kind::Bytes) => (ints(column.ints), ints(column.lengths)).into_bound_py_any(py)?,
        Some(Kind::Float32) => PyArray1::from_vec(py, column.floats).into_any(),
        Some(Kind::Float64) => PyArray1::from_vec(py, column.doubles).into_any(),
        Some(Kind::Int32) => {
            PyArray1::from_iter(py, column.ints.iter().map(|&int| int as i32)).into_any()
        }
        Some(Kind::Int64) | None => ints(column.ints),
    };
    let counts = match column.counts.into_uniform() {
        Ok(count) => count.into_bound_py_any(py)?,
        Err(counts) => ints(counts),
    };
    Ok((values, counts))
}

/// Parses the fields named by `keys`, each of which is (group, name, dtype). Returns their columns
/// and the bad records.
#[pyfunction]
fn parse_messages<'py>(
    py: Python<'py>,
    message: &str,
    records: PyBlobs<'py>,
    keys: Vec<(PyBackedStr, PyBackedBytes, PyBackedStr)>,
) -> PyResult<Object<'py>> {
    let (message, (buffer, records)) = (message_named(message)?, ranges(&records)?);
    let mut specs = Vec::with_capacity(keys.len());
    for (group, name, kind) in &keys {
        let (groups, kind) = (groups_named(group)?, kind_named(kind)?);
        specs.push(FieldSpec { name, groups, kind });
    }
    let (fields, bad) = without_gil(py, || parse(message, buffer, &records, &specs))?;
    let convert_if_used =
        |column: Column| (column.record_count() > 0).then(|| column_to_python(py, column));
    let mut columns = Vec::with_capacity(fields.len());
    for field in fields {
        let (values, counts) = column_to_python(py, field.values)?;
        let (sizes, keys) = (convert_if_used(field.sizes), convert_if_used(field.keys));
        columns.push((values, counts, sizes.transpose()?, keys.transpose()?));
    }
    let bad = bad.iter().map(|bad| match bad.error {
        ParseError::Malformed => (bad.record, bad.field, None),
        ParseError::WrongKind(kind) => (bad.record, bad.field, Some(KIND_NAMES[kind as usize])),
    });
    (columns, bad.collect::<Vec<_>>()).into_bound_py_any(py)
}

/// Returns the number of valid records and each field's statistics, or `None` if there are too many
/// fields.
#[pyfunction]
fn survey_messages<'py>(
    py: Python<'py>,
    message: &str,
    records: PyBlobs<'py>,
) -> PyResult<Object<'py>> {
    let (message, records) = (message_named(message)?, records.slices()?);
    let Ok(survey) = without_gil(py, || survey(message, &records))? else {
        return py.None().into_bound_py_any(py);
    };
    let fields = survey.fields.into_iter().map(|stats| {
        let key = (
            GROUP_NAMES[stats.group as usize],
            PyBytes::new(py, stats.name),
        );
        let kinds: Vec<_> = KIND_NAMES.into_iter().zip(stats.kinds).collect();
        (
            key,
            stats.records,
            kinds,
            stats.counts,
            stats.sparse,
            stats.shape,
        )
    });
    (survey.records, fields.collect::<Vec<_>>()).into_bound_py_any(py)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_MESSAGE_FIELDS", MAX_FIELDS)?;
    module.add_function(wrap_pyfunction!(scan_frames, module)?)?;
    module.add_function(wrap_pyfunction!(unframe, module)?)?;
    module.add_function(wrap_pyfunction!(parse_messages, module)?)?;
    module.add_function(wrap_pyfunction!(survey_messages, module)?)
}
