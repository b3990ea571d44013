//! The draws of a blend.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::blend::Blend;
use stoker_core::released_blend;

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type NewInts<'py> = Bound<'py, PyArray1<i64>>;

fn outside() -> PyErr {
    PyValueError::new_err("a slot is outside its blend")
}

fn unsigned(values: &Ints<'_>) -> PyResult<Vec<u64>> {
    let values = values.as_slice()?.iter();
    values
        .map(|&value| u64::try_from(value).map_err(|_| outside()))
        .collect()
}

/// Checks the cumulative numbers of draws, and returns them with their total.
fn checked_offsets(offsets: &Ints<'_>, lanes: u32) -> PyResult<(Vec<u64>, u64)> {
    let offsets = unsigned(offsets)?;
    match offsets[..] {
        [0, .., total] if total > 0 && lanes > 0 && offsets.is_sorted() => Ok((offsets, total)),
        _ => Err(outside()),
    }
}

fn to_arrays<'py>(py: Python<'py>, draws: &[(usize, u64)]) -> (NewInts<'py>, NewInts<'py>) {
    (
        PyArray1::from_iter(py, draws.iter().map(|draw| draw.0 as i64)),
        PyArray1::from_iter(py, draws.iter().map(|draw| draw.1 as i64)),
    )
}

/// Returns the source number and the draw index for each slot. See `Blend::draw`.
#[pyfunction]
fn blend_draws<'py>(
    py: Python<'py>,
    slots: Ints<'py>,
    offsets: Ints<'py>,
    lanes: u32,
    first_period: u64,
    key: u64,
) -> PyResult<(NewInts<'py>, NewInts<'py>)> {
    let (offsets, _) = checked_offsets(&offsets, lanes)?;
    let blend = Blend::new(&offsets, lanes.into(), key);
    let draw = |slot| blend.draw(slot, first_period);
    let draws: Vec<_> = unsigned(&slots)?.into_iter().map(draw).collect();
    Ok(to_arrays(py, &draws))
}

/// See `Blend::counts`.
#[pyfunction]
fn blend_counts<'py>(
    py: Python<'py>,
    slots: u64,
    offsets: Ints<'py>,
    lanes: u32,
    period: u64,
    key: u64,
) -> PyResult<NewInts<'py>> {
    let (offsets, total) = checked_offsets(&offsets, lanes)?;
    if slots > total {
        return Err(outside());
    }
    let counts = Blend::new(&offsets, lanes.into(), key).counts(slots, period);
    Ok(PyArray1::from_iter(py, counts.iter().map(|&n| n as i64)))
}

/// See `released_blend::draws`.
#[pyfunction]
fn released_blend_draws<'py>(
    py: Python<'py>,
    slots: Ints<'py>,
    offsets: Ints<'py>,
    lanes: u32,
    key: u64,
) -> PyResult<(NewInts<'py>, NewInts<'py>)> {
    let ((offsets, total), slots) = (checked_offsets(&offsets, lanes)?, unsigned(&slots)?);
    if slots.iter().any(|&slot| slot >= total) {
        return Err(outside());
    }
    let draws = released_blend::draws(&slots, &offsets, lanes.into(), key);
    Ok(to_arrays(py, &draws))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(blend_draws, module)?)?;
    module.add_function(wrap_pyfunction!(blend_counts, module)?)?;
    module.add_function(wrap_pyfunction!(released_blend_draws, module)?)
}
