//! Converts byte strings to text and to integers, searches them and groups them.

use std::collections::HashMap;

use numpy::PyArray1;
use pyo3::exceptions::PyUnicodeDecodeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use crate::support::{PyBlobs, without_gil};

/// Decodes each value as UTF-8. One that is not valid becomes `None`, and `reject` gets its index.
#[pyfunction]
#[pyo3(signature = (values, reject = None))]
fn to_strings<'py>(
    py: Python<'py>,
    values: PyBlobs<'py>,
    reject: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyList>> {
    let decode = |(index, value)| match PyString::from_bytes(py, value) {
        Err(error) if error.is_instance_of::<PyUnicodeDecodeError>(py) => {
            if let Some(reject) = &reject {
                reject.call1((index,))?;
            }
            Ok(None)
        }
        text => text.map(Some),
    };
    let texts = values.slices()?.into_iter().enumerate().map(decode);
    PyList::new(py, texts.collect::<PyResult<Vec<_>>>()?)
}

/// Returns whether every value is valid UTF-8.
#[pyfunction]
fn is_utf8(py: Python<'_>, values: PyBlobs<'_>) -> PyResult<bool> {
    let values = values.view()?;
    let is_valid = |value: &[u8]| value.is_ascii() || str::from_utf8(value).is_ok();
    without_gil(py, || {
        (0..values.len()).all(|index| values.get(index).is_some_and(is_valid))
    })
}

/// Parses each value as a decimal integer. Also returns the indices of the invalid values.
#[pyfunction]
fn to_integers<'py>(
    py: Python<'py>,
    values: PyBlobs<'py>,
) -> PyResult<(Bound<'py, PyArray1<i64>>, Vec<usize>)> {
    let mut invalid_indices = Vec::new();
    let parse = |(index, value): (usize, &[u8])| {
        let text = str::from_utf8(value).unwrap_or_default();
        text.trim_start_matches('\u{feff}')
            .trim()
            .parse()
            .unwrap_or_else(|_| {
                invalid_indices.push(index);
                0
            })
    };
    let numbers = PyArray1::from_iter(py, values.slices()?.into_iter().enumerate().map(parse));
    Ok((numbers, invalid_indices))
}

/// Returns the offset of the last `byte` in each value, or -1 if there is none.
#[pyfunction]
fn last_offsets<'py>(
    py: Python<'py>,
    values: PyBlobs<'py>,
    byte: u8,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let last = |value: &[u8]| value.iter().rposition(|&other| other == byte);
    let offsets = values.slices()?.into_iter().map(last);
    let offsets = offsets.map(|offset| offset.map_or(-1, |offset| offset as i64));
    Ok(PyArray1::from_iter(py, offsets))
}

/// Returns, for each value, the index of the first value that equals it.
#[pyfunction]
fn first_equal<'py>(py: Python<'py>, values: PyBlobs<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let values = values.slices()?;
    let indices = without_gil(py, || {
        let mut first = HashMap::new();
        let first_of = |(index, value)| *first.entry(value).or_insert(index as i64);
        values.iter().enumerate().map(first_of).collect()
    })?;
    Ok(PyArray1::from_vec(py, indices))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(last_offsets, module)?)?;
    module.add_function(wrap_pyfunction!(first_equal, module)?)?;
    module.add_function(wrap_pyfunction!(to_strings, module)?)?;
    module.add_function(wrap_pyfunction!(is_utf8, module)?)?;
    module.add_function(wrap_pyfunction!(to_integers, module)?)
}
