//! Helpers that all bindings share: releasing the GIL, and columns of byte strings.

use std::panic::{AssertUnwindSafe, catch_unwind};

use numpy::PyReadonlyArray1;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// Runs `work` with the GIL released. A panic becomes an ordinary exception.
pub fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)).ok())
        .ok_or_else(|| {
            PyRuntimeError::new_err("an internal error in Stoker's native code; please report it")
        })
}

/// A `stoker.columns.Blobs` as an argument.
#[derive(FromPyObject)]
pub struct PyBlobs<'py> {
    data: PyReadonlyArray1<'py, u8>,
    starts: PyReadonlyArray1<'py, i64>,
    lengths: PyReadonlyArray1<'py, i64>,
}

impl PyBlobs<'_> {
    pub fn view(&self) -> PyResult<Blobs<'_>> {
        let (starts, lengths) = (self.starts.as_slice()?, self.lengths.as_slice()?);
        if starts.len() != lengths.len() {
            return Err(PyValueError::new_err("starts and lengths differ in number"));
        }
        Ok(Blobs {
            data: self.data.as_slice()?,
            starts,
            lengths,
        })
    }

    /// Returns every value, after checking it against the buffer's bounds.
    pub fn slices(&self) -> PyResult<Vec<&[u8]>> {
        let view = self.view()?;
        let slices: Option<_> = (0..view.starts.len())
            .map(|index| view.get(index))
            .collect();
        slices.ok_or_else(|| PyValueError::new_err("a value lies outside its buffer"))
    }
}

/// Byte strings stored at arbitrary offsets in one buffer.
#[derive(Clone, Copy)]
pub struct Blobs<'a> {
    pub data: &'a [u8],
    starts: &'a [i64],
    lengths: &'a [i64],
}

impl<'a> Blobs<'a> {
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        let start = usize::try_from(*self.starts.get(index)?).ok()?;
        let length = usize::try_from(*self.lengths.get(index)?).ok()?;
        self.data.get(start..)?.get(..length)
    }
}
