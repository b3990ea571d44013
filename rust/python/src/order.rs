use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::order;

use crate::support::detached;

/// Below this many values, handing the GIL over costs more than the arithmetic.
const WORTH_DETACHING: usize = 2048;

/// One number for every element, or a number each.
#[derive(FromPyObject)]
enum Each<'py, T: numpy::Element> {
    Many(PyReadonlyArray1<'py, T>),
    One(T),
}

impl<T: numpy::Element + Copy> Each<'_, T> {
    fn values(&self, count: usize) -> PyResult<impl Iterator<Item = T> + Send + '_> {
        let values = match self {
            Each::One(value) => std::slice::from_ref(value),
            Each::Many(values) if values.len()? == count => values.as_slice()?,
            Each::Many(_) => return Err(PyValueError::new_err("the arrays differ in length")),
        };
        Ok(values.iter().copied().cycle())
    }
}

#[pyfunction]
fn permute<'py>(
    py: Python<'py>,
    indices: PyReadonlyArray1<'py, i64>,
    lengths: Each<'py, i64>,
    keys: Each<'py, u64>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let indices = indices.as_slice()?;
    let (lengths, keys) = (lengths.values(indices.len())?, keys.values(indices.len())?);
    let work = || -> Option<Vec<i64>> {
        let one = |((&index, length), key)| {
            let inside = (0..length).contains(&index);
            inside.then(|| order::permute(index as u64, length as u64, key) as i64)
        };
        indices.iter().zip(lengths).zip(keys).map(one).collect()
    };
    let rows = if indices.len() < WORTH_DETACHING {
        work()
    } else {
        detached(py, work)?
    };
    let rows = rows.ok_or_else(|| PyValueError::new_err("an index is outside its permutation"))?;
    Ok(PyArray1::from_vec(py, rows))
}

#[pyfunction]
fn mix<'py>(
    py: Python<'py>,
    keys: Each<'py, u64>,
    values: Each<'py, i64>,
    count: usize,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    let pairs = keys.values(count)?.zip(values.values(count)?).take(count);
    Ok(PyArray1::from_iter(
        py,
        pairs.map(|(key, value)| order::mix(key, value as u64)),
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(permute, module)?)?;
    module.add_function(wrap_pyfunction!(mix, module)?)
}
