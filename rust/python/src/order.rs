//! Keyed permutations and key derivation.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::order;

use crate::support::without_gil;

/// Below this many values, releasing the GIL costs more than the arithmetic.
const RELEASE_GIL_VALUES: usize = 2048;

/// An argument that is an array, or a scalar that is broadcast to every element.
#[derive(FromPyObject)]
enum ScalarOrArray<'py, T: numpy::Element> {
    Array(PyReadonlyArray1<'py, T>),
    Scalar(T),
}

impl<T: numpy::Element + Copy> ScalarOrArray<'_, T> {
    fn values(&self, count: usize) -> PyResult<impl Iterator<Item = T> + Send + '_> {
        let values = match self {
            ScalarOrArray::Scalar(value) => std::slice::from_ref(value),
            ScalarOrArray::Array(values) if values.len()? == count => values.as_slice()?,
            ScalarOrArray::Array(_) => {
                return Err(PyValueError::new_err("the arrays differ in length"));
            }
        };
        Ok(values.iter().copied().cycle())
    }
}

#[pyfunction]
fn permute<'py>(
    py: Python<'py>,
    indices: PyReadonlyArray1<'py, i64>,
    lengths: ScalarOrArray<'py, i64>,
    keys: ScalarOrArray<'py, u64>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let indices = indices.as_slice()?;
    let (lengths, keys) = (lengths.values(indices.len())?, keys.values(indices.len())?);
    let work = || -> Option<Vec<i64>> {
        let permute_index = |((&index, length), key)| {
            let inside = (0..length).contains(&index);
            inside.then(|| order::permute(index as u64, length as u64, key) as i64)
        };
        indices
            .iter()
            .zip(lengths)
            .zip(keys)
            .map(permute_index)
            .collect()
    };
    let permuted = if indices.len() < RELEASE_GIL_VALUES {
        work()
    } else {
        without_gil(py, work)?
    };
    let permuted =
        permuted.ok_or_else(|| PyValueError::new_err("an index is outside its permutation"))?;
    Ok(PyArray1::from_vec(py, permuted))
}

#[pyfunction]
fn mix<'py>(
    py: Python<'py>,
    keys: ScalarOrArray<'py, u64>,
    values: ScalarOrArray<'py, i64>,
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
