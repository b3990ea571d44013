use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::checks::{self, BLOCK};

use crate::support::{PyBlobs, detached};

type Ints<'py> = Bound<'py, PyArray1<i64>>;

/// The checksums of these blocks of `data`.
#[pyfunction]
fn block_checksums<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'_, u8>,
    blocks: PyReadonlyArray1<'_, i64>,
) -> PyResult<Ints<'py>> {
    let (data, blocks) = (data.as_slice()?, blocks.as_slice()?);
    let checksum = |&block: &i64| Some(checks::block_checksum(data, block as usize)? as i64);
    let found: Option<Vec<_>> = detached(py, || blocks.iter().map(checksum).collect())?;
    let found = found.ok_or_else(|| PyValueError::new_err("a block lies outside the data"))?;
    Ok(found.into_pyarray(py))
}

/// The distinct blocks, in order, that are not `checked` and hold one of these items of an array.
/// The array has `count` items of `width` bytes from `offset` on. Other places are passed over.
#[pyfunction]
fn unchecked_blocks<'py>(
    py: Python<'py>,
    checked: PyReadonlyArray1<'_, bool>,
    places: PyReadonlyArray1<'_, i64>,
    offset: usize,
    count: usize,
    width: usize,
) -> PyResult<Ints<'py>> {
    let (checked, mut blocks) = (checked.as_slice()?, Vec::new());
    for &place in places.as_slice()? {
        let place = (place as usize).wrapping_add(if place < 0 { count } else { 0 });
        let block = offset.wrapping_add(place.wrapping_mul(width)) / BLOCK;
        if place < count && checked.get(block) == Some(&false) {
            blocks.push(block as i64);
        }
    }
    blocks.sort_unstable();
    blocks.dedup();
    Ok(blocks.into_pyarray(py))
}

/// `look(path)` for each path that is `prefix` and a name.
fn each_path<T: Send>(
    py: Python<'_>,
    prefix: &[u8],
    names: PyBlobs<'_>,
    look: impl Fn(&OsStr) -> T + Sync,
) -> PyResult<Vec<T>> {
    let names = names.slices()?;
    let one = |name: &&[u8]| look(OsStr::from_bytes(&[prefix, name].concat()));
    detached(py, || names.iter().map(one).collect())
}

/// One file's signature, or 0 if it cannot be found.
#[pyfunction]
fn file_signature(py: Python<'_>, path: &[u8]) -> PyResult<i64> {
    let status = detached(py, || fs::metadata(OsStr::from_bytes(path)))?;
    Ok(status.map_or(0, |now| checks::signature(&now)))
}

/// Each file's signature and change time. Both are 0 for a file that cannot be found.
#[pyfunction]
fn file_signatures<'py>(
    py: Python<'py>,
    prefix: &[u8],
    names: PyBlobs<'_>,
) -> PyResult<(Ints<'py>, Ints<'py>)> {
    let found = each_path(py, prefix, names, |path| {
        fs::metadata(path).map_or((0, 0), |now| {
            (checks::signature(&now), checks::changed_ns(&now))
        })
    })?;
    let (signatures, times): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    Ok((signatures.into_pyarray(py), times.into_pyarray(py)))
}

/// A hash of at most `most` bytes of each file. It is 0 for a file that cannot be read.
#[pyfunction]
fn file_hashes<'py>(
    py: Python<'py>,
    prefix: &[u8],
    names: PyBlobs<'_>,
    most: u64,
) -> PyResult<Ints<'py>> {
    let hash = |path: &OsStr| checks::hash_file(&File::open(path)?, most);
    let found = each_path(py, prefix, names, |path| hash(path).unwrap_or(0) as i64)?;
    Ok(found.into_pyarray(py))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CHECKSUM_BLOCK", BLOCK)?;
    module.add_function(wrap_pyfunction!(block_checksums, module)?)?;
    module.add_function(wrap_pyfunction!(unchecked_blocks, module)?)?;
    module.add_function(wrap_pyfunction!(file_signature, module)?)?;
    module.add_function(wrap_pyfunction!(file_signatures, module)?)?;
    module.add_function(wrap_pyfunction!(file_hashes, module)?)
}
