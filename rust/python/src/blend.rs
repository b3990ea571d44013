//! The draws of a blend.

use std::num::NonZeroU64;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::blend::Blend;
use stoker_core::gather::distinct::Distinct;
use stoker_core::released_blend;

use crate::gather::{Held, NewInts, sized};

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type Passes = Vec<(usize, usize)>;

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
    let slots = unsigned(&slots)?;
    // A draw takes a step for each halving of the sources.
    let steps = slots.len() * offsets.len().ilog2() as usize;
    let draws: Vec<_> = sized(py, steps, || slots.into_iter().map(draw).collect())?;
    Ok(to_arrays(py, &draws))
}

/// Divides draws into passes. Draw `i` is `firsts[c] + draws[i]` of the source `c = choices[i]`, which
/// has `sizes[c]` rows. Returns the distinct pairs of a source and a pass, each draw's place among
/// those, and its position in the pass.
#[pyfunction]
fn split_passes<'py>(
    py: Python<'py>,
    choices: Held<i64>,
    draws: Held<i64>,
    firsts: Held<i64>,
    sizes: Held<i64>,
) -> PyResult<(Passes, NewInts<'py>, NewInts<'py>)> {
    let mut passes = Distinct::default();
    let split = |(&choice, &draw): (&i64, &i64)| {
        let choice = choice as usize;
        let draw = *firsts.get(choice)? as u64 + draw as u64;
        let size = NonZeroU64::new(*sizes.get(choice)? as u64)?;
        let place = passes.number((choice, (draw / size) as usize));
        Some((place, draw % size))
    };
    let work = || choices.iter().zip(draws.iter()).map(split).collect();
    let split: Option<Vec<_>> = sized(py, choices.len() / 8, work)?;
    let (which, positions) = to_arrays(py, &split.ok_or_else(outside)?);
    Ok((passes.keys, which, positions))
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
    module.add_function(wrap_pyfunction!(split_passes, module)?)?;
    module.add_function(wrap_pyfunction!(released_blend_draws, module)?)
}
