//! Gathers items from many buffers into one.

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::gather::Runs;

use crate::support::without_gil;

/// Smaller copies keep the GIL, because reacquiring it from a busy thread would take longer than
/// the copy.
const HOLD_GIL_BYTES: usize = 1 << 16;

/// Fills `out` with runs of items of `size` bytes, each run from one of the `parts`.
#[pyfunction]
fn gather(
    py: Python<'_>,
    parts: Vec<PyReadonlyArray1<'_, u8>>,
    which: PyReadonlyArray1<'_, i64>,
    starts: PyReadonlyArray1<'_, i64>,
    counts: Option<PyReadonlyArray1<'_, i64>>,
    size: usize,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let parts = parts.iter().map(|part| part.as_slice());
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let runs = Runs {
        which: which.as_slice()?,
        starts: starts.as_slice()?,
        counts: counts.as_ref().map(|all| all.as_slice()).transpose()?,
    };
    let out = out.as_slice_mut()?;
    let hold_gil = out.len() < HOLD_GIL_BYTES;
    let mut work = || stoker_core::gather::gather(&parts, runs, size, out);
    let outcome = if hold_gil {
        work()
    } else {
        without_gil(py, work)?
    };
    outcome.ok_or_else(|| PyValueError::new_err("a run lies outside its buffer"))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(gather, module)?)
}
