//! Indexes tar archives, and words the scanner's errors for users.

use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use stoker_core::samples::MAX_FIELDS;
use stoker_core::tar::{Error, Scanner};

use crate::support::without_gil;

/// While headers are close together, reads double in size up to `LONG_READ`. After a gap larger
/// than this, they start again at `SHORT_READ`, so that large members are not read.
const SEEK_THRESHOLD: u64 = 32 << 10;
const SHORT_READ: u64 = 4 << 10;
const LONG_READ: u64 = 1 << 20;

fn explain(error: Error) -> PyErr {
    let show = |name: Vec<u8>| format!("'{}'", String::from_utf8_lossy(&name).escape_debug());
    let position = |after: Vec<u8>| match after.is_empty() {
        true => "before any member".to_owned(),
        false => format!("after member {}", show(after)),
    };
    PyValueError::new_err(match error {
        Error::BadHeader { offset: 0, .. } => "it does not start with a tar header. If it is \
            compressed, give it the right suffix or pass compression=\"gzip\" or the like"
            .to_owned(),
        Error::BadHeader { offset, after } => format!(
            "the header at byte {offset}, {}, is damaged or truncated. Copy the shard again",
            position(after)
        ),
        Error::Truncated { name } => {
            format!(
                "the file is cut short inside member {}. Copy the shard again",
                show(name)
            )
        }
        Error::NoEndMarker { after } => format!(
            "it stops {} with no end marker, so it was probably cut short. Copy the shard again, \
             or pass allow_missing_end=True if it is known to be whole",
            position(after)
        ),
        Error::Sparse { name } => {
            format!(
                "member {} is sparse. Write the shard without tar's --sparse",
                show(name)
            )
        }
        Error::Duplicate { name } => {
            format!(
                "member {} occurs twice (in any letter case). Remove one",
                show(name)
            )
        }
        Error::DanglingLink { name } => format!(
            "member {} is a link to a file that the shard does not hold. Write the shard with \
             tar's --dereference and --hard-dereference",
            show(name)
        ),
        Error::TooLarge { name } => format!(
            "member {} exceeds the limits of 4 GiB a member and 2 TiB a shard. Split it",
            show(name)
        ),
        Error::TooManyFields { name } => format!(
            "member {} exceeds the limit of {MAX_FIELDS} fields. All that follows a name's first \
             dot is its field, so keep dots out of the keys, or pass naming=\"last_dot\"",
            show(name)
        ),
    })
}

/// Scans an archive of `size` bytes, reading it through `read(offset, length)`.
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
    let (mut offset, mut length) = (0, SHORT_READ.min(size));
    loop {
        py.check_signals()?;
        let chunk = read.call1((offset, length))?.cast_into::<PyBytes>()?;
        let chunk = chunk.as_bytes();
        if chunk.len() as u64 != length {
            return Err(PyValueError::new_err(
                "it shrank while it was read. Open it again",
            ));
        }
        let Some((next, min_length)) = without_gil(py, || scanner.feed(chunk))?.map_err(explain)?
        else {
            break;
        };
        let skipped_ahead = next > offset + length + SEEK_THRESHOLD;
        let read_size = if skipped_ahead {
            SHORT_READ
        } else {
            (length * 2).min(LONG_READ)
        };
        (offset, length) = (next, read_size.max(min_length).min(size - next));
    }
    let mut samples = scanner.finish(allow_missing_end).map_err(explain)?;
    samples.members.sort_by_key(|member| member.sample);
    let members = || samples.members.iter();
    let found = PyDict::new(py);
    found.set_item(
        "sample",
        PyArray1::from_iter(py, members().map(|member| member.sample)),
    )?;
    found.set_item(
        "field",
        PyArray1::from_iter(py, members().map(|member| member.field)),
    )?;
    found.set_item(
        "block",
        PyArray1::from_iter(py, members().map(|member| member.block)),
    )?;
    found.set_item(
        "size",
        PyArray1::from_iter(py, members().map(|member| member.size)),
    )?;
    found.set_item("keys", PyArray1::from_vec(py, samples.keys))?;
    found.set_item("key_lengths", PyArray1::from_vec(py, samples.key_lengths))?;
    found.set_item("fields", samples.fields)?;
    found.set_item("skipped", samples.skipped)?;
    found.set_item(
        "first_skipped",
        String::from_utf8_lossy(&samples.first_skipped),
    )?;
    Ok(found)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(scan_tar, module)?)
}
