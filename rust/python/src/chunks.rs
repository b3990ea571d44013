//! Cached chunks of remote files.

use std::path::PathBuf;

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::chunks::{self, Checksums};
use stoker_core::ranges::Range;

use crate::support::without_gil;

/// Computes the checksums that are stored at the end of the named chunk's file.
#[pyclass]
struct ChunkChecksums(Checksums);

#[pymethods]
impl ChunkChecksums {
    #[new]
    fn new(name: &str) -> Self {
        Self(Checksums::new(name.as_bytes()))
    }

    fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn finish(&mut self) -> Vec<u8> {
        self.0.finish().to_vec()
    }
}

/// Reads ranges of cached chunks into `out`, and returns whether all were present and intact.
///
/// `files` holds the cache folder, the chunks' names concatenated, and the data size of each chunk.
/// All names have the same length.
#[pyfunction]
fn read_chunks(
    py: Python<'_>,
    files: (PathBuf, String, PyReadonlyArray1<'_, i64>),
    numbers: PyReadonlyArray1<'_, i64>,
    starts: PyReadonlyArray1<'_, i64>,
    lengths: PyReadonlyArray1<'_, i64>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<bool> {
    let (folder, names, sizes) = files;
    let (sizes, out) = (sizes.as_slice()?, out.as_slice_mut()?);
    let range = |((&file, &start), &length): ((&i64, &i64), &i64)| {
        let file = usize::try_from(file).ok()?;
        let range = Range {
            file,
            start: start.try_into().ok()?,
            length: length.try_into().ok()?,
        };
        (start.checked_add(length)? <= *sizes.get(file)?).then_some(range)
    };
    let requested = (numbers.as_slice()?.iter())
        .zip(starts.as_slice()?)
        .zip(lengths.as_slice()?)
        .map(range)
        .collect::<Option<Vec<_>>>()
        .filter(|requested| requested.iter().map(|range| range.length).sum::<usize>() == out.len())
        .ok_or_else(|| PyValueError::new_err("the ranges do not match the chunks or the buffer"))?;
    let width = names.len() / sizes.len().max(1);
    let chunk = |file: usize| {
        let name = &names[file * width..][..width];
        (folder.join(name), sizes[file] as usize)
    };
    without_gil(py, || chunks::read(&requested, chunk, out))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ChunkChecksums>()?;
    module.add_function(wrap_pyfunction!(read_chunks, module)?)
}
