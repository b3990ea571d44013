//! Type inference and parsing for JSON.
//!
//! In Python, a type is the name of a scalar type, a list that holds the item type, or a dict of
//! field types.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use stoker_text::json::columns::{self, Column, Type, Values};
use stoker_text::json::infer::TypeInference;
use stoker_text::json::{Error, array};

use crate::csv::{PyRows, rows_to_python};
use crate::support::{PyBlobs, without_gil};

const SCALARS: [(&str, Type); 7] = [
    ("bool", Type::Boolean),
    ("int64", Type::Int64),
    ("uint64", Type::UInt64),
    ("float64", Type::Float64),
    ("string", Type::Text),
    ("json", Type::Json),
    ("mixed", Type::Mixed),
];

fn type_to_python<'py>(py: Python<'py>, kind: &Type) -> PyResult<Bound<'py, PyAny>> {
    match kind {
        Type::List(item) => [type_to_python(py, item)?].into_bound_py_any(py),
        Type::Record(fields) => {
            let dict = PyDict::new(py);
            for (name, kind) in fields {
                dict.set_item(String::from_utf8(name.clone())?, type_to_python(py, kind)?)?;
            }
            Ok(dict.into_any())
        }
        _ => {
            let entry = SCALARS.into_iter().find(|(_, scalar)| scalar == kind);
            entry.map(|(name, _)| name).into_bound_py_any(py)
        }
    }
}

fn type_of(description: &Bound<'_, PyAny>) -> PyResult<Type> {
    if let Ok(fields) = description.cast::<PyDict>() {
        let field = |(name, kind): (Bound<PyAny>, Bound<PyAny>)| {
            Ok((name.extract::<String>()?.into(), type_of(&kind)?))
        };
        return fields
            .iter()
            .map(field)
            .collect::<PyResult<_>>()
            .map(Type::Record);
    }
    if let Ok(list) = description.cast::<PyList>() {
        return Ok(Type::List(Box::new(type_of(&list.get_item(0)?)?)));
    }
    let name: String = description.extract()?;
    let entry = SCALARS.into_iter().find(|(scalar, _)| *scalar == name);
    entry
        .map(|(_, kind)| kind)
        .ok_or_else(|| PyValueError::new_err("unknown JSON type"))
}

/// The row's index, the offset in the row, and the reason.
type PyRowError = (usize, usize, &'static str);

fn error_to_python((row, error): (usize, Error)) -> PyRowError {
    (row, error.at, error.reason)
}

/// Infers the type of JSON rows incrementally.
#[pyclass]
#[derive(Default)]
struct JsonShape(TypeInference);

#[pymethods]
impl JsonShape {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Updates the type with these rows. Returns the errors of those that are not valid JSON.
    fn add(&mut self, py: Python<'_>, rows: PyBlobs<'_>) -> PyResult<Vec<PyRowError>> {
        let rows = rows.slices()?;
        without_gil(py, || {
            let add = |(row, text): (usize, &&[u8])| Some((row, self.0.add(text).err()?));
            rows.iter()
                .enumerate()
                .filter_map(add)
                .map(error_to_python)
                .collect()
        })
    }

    /// Returns what has been seen, for `merge`.
    fn state<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<u8>> {
        PyArray1::from_vec(py, self.0.to_bytes())
    }

    /// Updates the type with the `state` of later rows.
    fn merge(&mut self, state: PyReadonlyArray1<'_, u8>) -> PyResult<()> {
        let merged = self.0.merge(state.as_slice()?);
        merged.ok_or_else(|| PyValueError::new_err("the state is malformed"))
    }

    /// Returns the type of the rows, the number that are objects, and the number that are other
    /// values. A key that is not UTF-8 raises `UnicodeDecodeError`.
    fn result<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, usize, usize)> {
        let kind = type_to_python(py, &self.0.row_type())?;
        Ok((kind, self.0.record_count, self.0.other_count))
    }
}

/// Converts a column to a pair of validity flags and values. The values are an array for numbers,
/// (bytes, offsets) for text, (column, offsets) for lists, and a list of columns for records.
fn column_to_python(py: Python<'_>, column: Column) -> PyResult<Bound<'_, PyAny>> {
    let values = match column.values {
        Values::Booleans(values) => PyArray1::from_vec(py, values).into_any(),
        Values::Int64(values) => PyArray1::from_vec(py, values).into_any(),
        Values::UInt64(values) => PyArray1::from_vec(py, values).into_any(),
        Values::Float64(values) => PyArray1::from_vec(py, values).into_any(),
        Values::Text(text, offsets) | Values::Json(text, offsets) => (
            PyArray1::from_vec(py, text),
            PyArray1::from_vec(py, offsets),
        )
            .into_bound_py_any(py)?,
        Values::Lists(items, offsets) => (
            column_to_python(py, *items)?,
            PyArray1::from_vec(py, offsets),
        )
            .into_bound_py_any(py)?,
        Values::Records(fields, _) => {
            let fields = fields.into_iter().map(|field| column_to_python(py, field));
            fields
                .collect::<PyResult<Vec<_>>>()?
                .into_bound_py_any(py)?
        }
    };
    (PyArray1::from_vec(py, column.valid), values).into_bound_py_any(py)
}

/// Parses rows of type `kind`. Returns their column and the errors of the bad rows.
#[pyfunction]
fn parse_json<'py>(
    rows: PyBlobs<'py>,
    kind: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Vec<PyRowError>)> {
    let (py, rows, kind) = (kind.py(), rows.slices()?, type_of(kind)?);
    let (column, errors) = without_gil(py, || columns::parse(&rows, &kind))?;
    let errors = errors.into_iter().map(error_to_python).collect();
    Ok((column_to_python(py, column)?, errors))
}

#[pyfunction]
fn split_json_array<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'py, u8>,
) -> PyResult<(PyRows<'py>, bool)> {
    let data = data.as_slice()?;
    let (rows, closed) = without_gil(py, || array::split(data))?;
    Ok((rows_to_python(py, rows), closed))
}

#[pyfunction]
fn split_json_values<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'py, u8>,
) -> PyResult<(PyRows<'py>, bool)> {
    let data = data.as_slice()?;
    let (rows, closed) = without_gil(py, || array::split_values(data))?;
    Ok((rows_to_python(py, rows), closed))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<JsonShape>()?;
    module.add_function(wrap_pyfunction!(parse_json, module)?)?;
    module.add_function(wrap_pyfunction!(split_json_values, module)?)?;
    module.add_function(wrap_pyfunction!(split_json_array, module)?)
}
