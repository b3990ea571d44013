//! Keyed permutations and key derivation.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::order;
use stoker_core::order::lanes::Lanes;

use crate::gather::{Held, NewInts, sized};
use crate::support::without_gil;

/// Below this many values, releasing the GIL costs more than the arithmetic.
const RELEASE_GIL_VALUES: usize = 512;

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
        let permute_index = |((&index, length), key)| order::permute_signed(index, length, key);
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
    Ok(PyArray1::from_vec(py, permuted.ok_or_else(outside)?))
}

fn outside() -> PyErr {
    PyValueError::new_err("an index is outside its permutation")
}

enum Kind {
    Permutation(i64, u64),
    Lanes(Lanes<Held<i64>>),
}

/// The row at each position of one shuffled epoch.
#[pyclass(frozen)]
struct RowOrder(Kind);

#[pymethods]
impl RowOrder {
    #[staticmethod]
    fn of_permutation(length: i64, key: u64) -> Self {
        Self(Kind::Permutation(length, key))
    }

    #[staticmethod]
    fn of_lanes(arrays: [Held<i64>; 5], window: i64, key: u64) -> Self {
        let [block_starts, order, starts, places, long_before] = arrays;
        Self(Kind::Lanes(Lanes {
            block_starts,
            order,
            starts,
            places,
            long_before,
            window,
            key,
        }))
    }
}

/// Returns the row at `positions[i]` of `orders[which[i]]`. Without an order, it is the position.
#[pyfunction]
fn rows_at<'py>(
    py: Python<'py>,
    orders: Vec<Option<Py<RowOrder>>>,
    which: Option<Held<i64>>,
    positions: Held<i64>,
) -> PyResult<NewInts<'py>> {
    let row = |(index, &position): (usize, &i64)| {
        let number = which.as_ref().map_or(Some(&0), |which| which.get(index))?;
        match orders
            .get(*number as usize)?
            .as_ref()
            .map(|order| &order.get().0)
        {
            None => Some(position),
            Some(Kind::Permutation(length, key)) => order::permute_signed(position, *length, *key),
            Some(Kind::Lanes(lanes)) => lanes.row(position),
        }
    };
    let work = || positions.iter().enumerate().map(row).collect();
    let rows: Option<_> = sized(py, positions.len(), work)?;
    Ok(PyArray1::from_vec(py, rows.ok_or_else(outside)?))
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
    module.add_class::<RowOrder>()?;
    module.add_function(wrap_pyfunction!(rows_at, module)?)?;
    module.add_function(wrap_pyfunction!(permute, module)?)?;
    module.add_function(wrap_pyfunction!(mix, module)?)
}
