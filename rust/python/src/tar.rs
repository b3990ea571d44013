//! Indexes tar archives, and turns the scanner's errors into messages for users.

use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use stoker_core::samples::MAX_FIELDS;
use stoker_core::tar::{Error, Scanner};

use crate::support::without_gil;

/// Reads double in size up to `MAX_READ` while headers are close together. If the next header is
/// more than this many bytes ahead, they restart at `INITIAL_READ`. This avoids reading the content
/// of large members.
const SEEK_THRESHOLD: u64 = 32 << 10;
const INITIAL_READ: u64 = 4 << 10;
const MAX_READ: u64 = 1 << 20;

fn to_value_error(error: Error) -> PyErr {
    let quote = |name: Vec<u8>| format!("'{}'", String::from_utf8_lossy(&name).escape_debug());
    let describe_position = |after: Vec<u8>| match after.is_empty() {
        true => "before any member".to_owned(),
        false => format!("after member {}", quote(after)),
    };
    PyValueError::new_err(match error {
        Error::BadHeader { offset: 0, .. } => "it does not start with a tar header. If it is \
            compressed, give it the right suffix or name the compression, as in \
            compression=\"gzip\""
            .to_owned(),
        Error::BadHeader { offset, after } => format!(
            "the header at byte {offset}, {}, is damaged or truncated. Copy the shard again",
            describe_position(after)
        ),
        Error::Truncated { name } => {
            format!(
                "the file is truncated inside member {}. Copy the shard again",
                quote(name)
            )
        }
        Error::NoEndMarker { after } => format!(
            "it ends {} with no end marker, so it is probably truncated. Copy the shard again, \
             or pass allow_missing_end=True if you know that it is complete",
            describe_position(after)
        ),
        Error::Sparse { name } => {
            format!(
                "member {} is sparse. Write the shard without tar's --sparse",
                quote(name)
            )
        }
        Error::Duplicate { name } => {
            format!(
                "member {} occurs twice, ignoring the letter case of its extension. Remove one",
                quote(name)
            )
        }
        Error::DanglingLink { name } => format!(
            "member {} is a link to a file that the shard does not hold. Write the shard with \
             tar's --dereference and --hard-dereference",
            quote(name)
        ),
        Error::TooLarge { name } => format!(
            "member {} exceeds the limits of 4 GiB per member and 2 TiB per shard. Split it",
            quote(name)
        ),
        Error::TooManyFields { name } => format!(
            "member {} exceeds the limit of {MAX_FIELDS} fields. Everything after the first dot of \
             a name is the field, so keep dots out of the keys, or pass naming=\"last_dot\"",
            quote(name)
        ),
    })
}

/// Scans an archive of `size` bytes, reading it through `read(offset, length)`. Returns a dict with
/// the contents of its `Samples`, in which the members are sorted by sample.
#[pyfunction]
#[pyo3(signature = (read, size, allow_missing_end, last_dot = false))]
fn scan_tar<'py>(
    read: &Bound<'py, PyAny>,
    size: u64,
    allow_missing_end: bool,
    last_dot: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let py = read.py();
    let mut scanner = Scanner::new(size).with_last_dot(last_dot);
    let (mut offset, mut length) = (0, INITIAL_READ.min(size));
    loop {
        py.check_signals()?;
        let chunk = read.call1((offset, length))?.cast_into::<PyBytes>()?;
        let chunk = chunk.as_bytes();
        if chunk.len() as u64 != length {
            return Err(PyValueError::new_err(
                "it shrank while it was read. Open it again",
            ));
        }
        let Some((next_offset, min_length)) =
            without_gil(py, || scanner.feed(chunk))?.map_err(to_value_error)?
        else {
            break;
        };
        let skipped_ahead = next_offset > offset + length + SEEK_THRESHOLD;
        let read_size = if skipped_ahead {
            INITIAL_READ
        } else {
            (length * 2).min(MAX_READ)
        };
        (offset, length) = (
            next_offset,
            read_size.max(min_length).min(size - next_offset),
        );
    }
    let mut samples = scanner.finish(allow_missing_end).map_err(to_value_error)?;
    samples.members.sort_by_key(|member| member.sample);
    let members = || samples.members.iter();
    let index = PyDict::new(py);
    index.set_item(
        "sample",
        PyArray1::from_iter(py, members().map(|member| member.sample)),
    )?;
    index.set_item(
        "field",
        PyArray1::from_iter(py, members().map(|member| member.field)),
    )?;
    index.set_item(
        "block",
        PyArray1::from_iter(py, members().map(|member| member.block)),
    )?;
    index.set_item(
        "size",
        PyArray1::from_iter(py, members().map(|member| member.size)),
    )?;
    index.set_item("keys", PyArray1::from_vec(py, samples.keys))?;
    index.set_item("key_lengths", PyArray1::from_vec(py, samples.key_lengths))?;
    index.set_item("fields", samples.fields)?;
    index.set_item("skipped", samples.skipped)?;
    index.set_item(
        "first_skipped",
        String::from_utf8_lossy(&samples.first_skipped),
    )?;
    Ok(index)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(scan_tar, module)?)
}
