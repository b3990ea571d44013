use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::ranges::{self, Failure, Listed, Range};

use crate::support::{PyBlobs, detached};

/// A `stoker.storage.files.Files` as an argument.
#[derive(FromPyObject)]
struct PyFiles<'py> {
    prefix: Vec<u8>,
    names: PyBlobs<'py>,
    sizes: PyReadonlyArray1<'py, i64>,
    stamps: PyReadonlyArray1<'py, i64>,
}

/// Returns `None`, or the file that failed with its `errno`, which is 0 for a changed file.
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
    let wanted = triples
        .map(range)
        .collect::<Option<Vec<_>>>()
        .filter(|wanted| wanted.iter().map(|range| range.length).sum::<usize>() == out.len())
        .ok_or_else(|| PyValueError::new_err("the ranges do not match the files or the buffer"))?;
    let listed = |file: usize| Listed {
        path: [prefix, names.get(file).unwrap_or_default()].concat(),
        size: sizes[file] as u64,
        modified_ns: stamps[file],
        signature: signatures.get(file).copied().unwrap_or(0),
    };
    Ok(match detached(py, || ranges::read(&wanted, listed, out))? {
        Ok(()) => None,
        Err(Failure::Changed { file }) => Some((file, 0)),
        Err(Failure::Io { file, error }) => Some((file, error.raw_os_error().unwrap_or(EIO))),
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_ranges, module)?)
}
