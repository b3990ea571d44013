//! Reads byte ranges of local files.

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::ranges::{self, FileInfo, Range, ReadError};

use crate::support::{PyBlobs, without_gil};

/// A `stoker.storage.files.Files` as an argument.
#[derive(FromPyObject)]
struct PyFiles<'py> {
    prefix: Vec<u8>,
    names: PyBlobs<'py>,
    sizes: PyReadonlyArray1<'py, i64>,
    stamps: PyReadonlyArray1<'py, i64>,
}

/// Reads the ranges into `out`. Returns `None` on success, or the number of the file that failed
/// and its `errno`, which is 0 if the file has changed.
#[pyfunction]
#[pyo3(signature = (files, numbers, starts, lengths, out, signatures=None))]
fn read_ranges(
    py: Python<'_>,
    files: PyFiles<'_>,
    numbers: PyReadonlyArray1<'_, i64>,
    starts: PyReadonlyArray1<'_, i64>,
    lengths: PyReadonlyArray1<'_, i64>,
    mut out: PyReadwriteArray1<'_, u8>,
    signatures: Option<PyReadonlyArray1<'_, i64>>,
) -> PyResult<Option<(usize, i32)>> {
    const EIO: i32 = 5;
    let (prefix, names) = (&files.prefix, files.names.view()?);
    let (sizes, stamps) = (files.sizes.as_slice()?, files.stamps.as_slice()?);
    let signatures = signatures
        .as_ref()
        .map_or(Ok(&[][..]), |all| all.as_slice())?;
    let range = |((&file, &start), &length): ((&i64, &i64), &i64)| {
        let file = usize::try_from(file)
            .ok()
            .filter(|&file| file < sizes.len())?;
        Some(Range {
            file,
            start: start.try_into().ok()?,
            length: length.try_into().ok()?,
        })
    };
    let triples = numbers
        .as_slice()?
        .iter()
        .zip(starts.as_slice()?)
        .zip(lengths.as_slice()?);
    let out = out.as_slice_mut()?;
    let requested = triples
        .map(range)
        .collect::<Option<Vec<_>>>()
        .filter(|requested| requested.iter().map(|range| range.length).sum::<usize>() == out.len())
        .ok_or_else(|| PyValueError::new_err("the ranges do not match the files or the buffer"))?;
    let file_info = |file: usize| FileInfo {
        path: [prefix, names.get(file).unwrap_or_default()].concat(),
        size: sizes[file] as u64,
        modified_ns: stamps[file],
        signature: signatures.get(file).copied().unwrap_or(0),
    };
    Ok(
        match without_gil(py, || ranges::read(&requested, file_info, out))? {
            Ok(()) => None,
            Err(ReadError::Changed { file }) => Some((file, 0)),
            Err(ReadError::Io { file, error }) => Some((file, error.raw_os_error().unwrap_or(EIO))),
        },
    )
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_ranges, module)?)
}
