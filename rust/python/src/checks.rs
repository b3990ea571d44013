//! Checksums of cached indexes, and change detection for local files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::checks::{self, BLOCK};

use crate::support::{PyBlobs, without_gil};

type Ints<'py> = Bound<'py, PyArray1<i64>>;

/// Returns the checksums of the given blocks of `data`.
#[pyfunction]
fn block_checksums<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'_, u8>,
    blocks: PyReadonlyArray1<'_, i64>,
) -> PyResult<Ints<'py>> {
    let (data, blocks) = (data.as_slice()?, blocks.as_slice()?);
    let checksum = |&block: &i64| Some(checks::block_checksum(data, block as usize)? as i64);
    let checksums: Option<Vec<_>> = without_gil(py, || blocks.iter().map(checksum).collect())?;
    let checksums =
        checksums.ok_or_else(|| PyValueError::new_err("a block lies outside the data"))?;
    Ok(checksums.into_pyarray(py))
}

/// Returns the sorted, distinct blocks that hold the given items of an array and are not yet
/// `checked`.
///
/// The array has `count` items of `width` bytes, starting at byte `offset`. Negative indices count
/// from the end, and indices out of range are ignored.
#[pyfunction]
fn unchecked_blocks<'py>(
    py: Python<'py>,
    checked: PyReadonlyArray1<'_, bool>,
    indices: PyReadonlyArray1<'_, i64>,
    offset: usize,
    count: usize,
    width: usize,
) -> PyResult<Ints<'py>> {
    let (checked, mut blocks) = (checked.as_slice()?, Vec::new());
    for &index in indices.as_slice()? {
        let index = (index as usize).wrapping_add(if index < 0 { count } else { 0 });
        let block = offset.wrapping_add(index.wrapping_mul(width)) / BLOCK;
        if index < count && checked.get(block) == Some(&false) {
            blocks.push(block as i64);
        }
    }
    blocks.sort_unstable();
    blocks.dedup();
    Ok(blocks.into_pyarray(py))
}

/// Calls `inspect` on `prefix` joined with each name, with the GIL released.
fn map_paths<T: Send>(
    py: Python<'_>,
    prefix: &[u8],
    names: PyBlobs<'_>,
    inspect: impl Fn(&OsStr) -> T + Sync,
) -> PyResult<Vec<T>> {
    let names = names.slices()?;
    let inspect_name = |name: &&[u8]| inspect(OsStr::from_bytes(&[prefix, name].concat()));
    without_gil(py, || names.iter().map(inspect_name).collect())
}

/// Returns a file's signature, or 0 if the file cannot be found.
#[pyfunction]
fn file_signature(py: Python<'_>, path: &[u8]) -> PyResult<i64> {
    let status = without_gil(py, || fs::metadata(OsStr::from_bytes(path)))?;
    Ok(status.map_or(0, |metadata| checks::signature(&metadata)))
}

/// Returns each file's signature and change time. Both are 0 for a file that cannot be found.
#[pyfunction]
fn file_signatures<'py>(
    py: Python<'py>,
    prefix: &[u8],
    names: PyBlobs<'_>,
) -> PyResult<(Ints<'py>, Ints<'py>)> {
    let pairs = map_paths(py, prefix, names, |path| {
        fs::metadata(path).map_or((0, 0), |metadata| {
            (checks::signature(&metadata), checks::changed_ns(&metadata))
        })
    })?;
    let (signatures, times): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    Ok((signatures.into_pyarray(py), times.into_pyarray(py)))
}

/// Returns a hash of at most `max_bytes` of each file. It is 0 for a file that cannot be read.
#[pyfunction]
fn file_hashes<'py>(
    py: Python<'py>,
    prefix: &[u8],
    names: PyBlobs<'_>,
    max_bytes: u64,
) -> PyResult<Ints<'py>> {
    let hash = |path: &OsStr| checks::hash_file(&File::open(path)?, max_bytes);
    let hashes = map_paths(py, prefix, names, |path| hash(path).unwrap_or(0) as i64)?;
    Ok(hashes.into_pyarray(py))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CHECKSUM_BLOCK", BLOCK)?;
    module.add_function(wrap_pyfunction!(block_checksums, module)?)?;
    module.add_function(wrap_pyfunction!(unchecked_blocks, module)?)?;
    module.add_function(wrap_pyfunction!(file_signature, module)?)?;
    module.add_function(wrap_pyfunction!(file_signatures, module)?)?;
    module.add_function(wrap_pyfunction!(file_hashes, module)?)
}
