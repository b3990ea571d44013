//! Gathers items from many buffers into one, and finds rows in the blocks that are in memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use numpy::{PyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::gather::Runs;

use crate::support::without_gil;

mod blocks;
mod find;
mod held;

pub use held::Held;

pub type NewInts<'py> = Bound<'py, PyArray1<i64>>;

/// Work on fewer rows keeps the GIL, because reacquiring it from a busy thread would take longer.
const HOLD_GIL_ROWS: usize = 200;
/// Copying this many bytes takes about as long as finding a row.
pub const ROW_BYTES: usize = 512;

/// Runs `work` on this many rows, and releases the GIL unless they are few.
pub fn sized<T: Send>(py: Python<'_>, rows: usize, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    if rows >= HOLD_GIL_ROWS {
        return without_gil(py, work);
    }
    // `without_gil` turns a panic into the usual exception.
    catch_unwind(AssertUnwindSafe(work))
        .or_else(|panic| without_gil(py, || std::panic::resume_unwind(panic)))
}

/// Fills `out` with runs of items of `size` bytes, each run from one of the `parts`.
#[pyfunction]
fn gather(
    py: Python<'_>,
    parts: Vec<Held<u8>>,
    which: Held<i64>,
    starts: Held<i64>,
    counts: Option<Held<i64>>,
    size: usize,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let parts: Vec<&[u8]> = parts.iter().map(|part| &**part).collect();
    let runs = Runs {
        which: &which,
        starts: &starts,
        counts: counts.as_deref(),
    };
    let out = out.as_slice_mut()?;
    let rows = out.len() / ROW_BYTES + which.len() / 32;
    sized(py, rows, || {
        stoker_core::gather::gather(&parts, runs, size, out)
    })?
    .ok_or_else(|| PyValueError::new_err("a run lies outside its buffer"))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<blocks::Block>()?;
    module.add_class::<blocks::BlockTable>()?;
    module.add_function(wrap_pyfunction!(blocks::count_lookup, module)?)?;
    module.add_function(wrap_pyfunction!(find::find_rows, module)?)?;
    module.add_function(wrap_pyfunction!(find::find_lists, module)?)?;
    module.add_function(wrap_pyfunction!(gather, module)?)
}
