//! The shuffle of packs within a window.

use std::collections::HashMap;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::pack_windows::{self, Cuts};

use crate::support::without_gil;

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type NewInts<'py> = Bound<'py, PyArray1<i64>>;

/// Cuts range `i` out of `windows[numbers[i]]`. Returns the counts and the pieces of `Cuts`.
#[pyfunction]
fn cut_windows<'py>(
    py: Python<'py>,
    windows: HashMap<i64, Ints<'py>>,
    width: usize,
    numbers: Ints<'py>,
    starts: Ints<'py>,
    stops: Ints<'py>,
) -> PyResult<(NewInts<'py>, NewInts<'py>)> {
    let mut cuts = Cuts::default();
    let ranges = starts.as_slice()?.iter().zip(stops.as_slice()?);
    for (number, (&start, &stop)) in numbers.as_slice()?.iter().zip(ranges) {
        let window = windows.get(number).filter(|_| width > 0);
        let window = window.ok_or_else(|| PyValueError::new_err("a window is missing"))?;
        cuts.add(window.as_slice()?, width, start, stop);
    }
    Ok((
        PyArray1::from_vec(py, cuts.counts),
        PyArray1::from_vec(py, cuts.pieces),
    ))
}

#[pyfunction]
fn remix_packs<'py>(
    py: Python<'py>,
    sizes: Ints<'py>,
    counts: Ints<'py>,
    length: i64,
    key: u64,
) -> PyResult<(NewInts<'py>, NewInts<'py>)> {
    let (sizes, counts) = (sizes.as_slice()?, counts.as_slice()?);
    let (order, counts) = without_gil(py, || pack_windows::remix(sizes, counts, length, key))?
        .ok_or_else(|| PyValueError::new_err("the pieces do not make up these packs"))?;
    Ok((
        PyArray1::from_vec(py, order),
        PyArray1::from_vec(py, counts),
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(cut_windows, module)?)?;
    module.add_function(wrap_pyfunction!(remix_packs, module)?)
}
