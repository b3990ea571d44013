//! Numbers the distinct keys of columns.

use std::io;
use std::path::PathBuf;

use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::join;

use crate::support::{PyBlobs, without_gil};

/// The number of keys whose slots are loaded together.
const GROUP: usize = 256;

/// See `join::KeyTable`. `as_numbers` has the `as_number` of `join::append_field` for each field.
#[pyclass]
struct KeyTable {
    table: join::KeyTable,
    as_numbers: Vec<bool>,
}

impl KeyTable {
    fn number_rows(&mut self, fields: &[Vec<&[u8]>], add: bool) -> io::Result<Vec<i32>> {
        let count = fields[0].len();
        let mut numbers = Vec::with_capacity(count);
        let (mut keys, mut hashes) = (vec![Vec::new(); GROUP], [0; GROUP]);
        for first in (0..count).step_by(GROUP) {
            let size = GROUP.min(count - first);
            for (index, key) in keys[..size].iter_mut().enumerate() {
                key.clear();
                if fields.iter().all(|field| !field[first + index].is_empty()) {
                    for (place, field) in fields.iter().enumerate() {
                        let is_last = place + 1 == fields.len();
                        join::append_field(
                            key,
                            field[first + index],
                            self.as_numbers[place],
                            is_last,
                        );
                    }
                }
                hashes[index] = self.table.hash(key);
            }
            self.table.warm(&hashes[..size]);
            for (key, &hash) in keys[..size].iter().zip(&hashes) {
                let number = self.table.number(key, hash, add && !key.is_empty())?;
                numbers.push(number.map_or(-1, |number| number as i32));
            }
        }
        Ok(numbers)
    }
}

#[pymethods]
impl KeyTable {
    #[new]
    fn new(as_numbers: Vec<bool>, memory_limit: usize, path: PathBuf) -> Self {
        let table = join::KeyTable::new(memory_limit, path);
        Self { table, as_numbers }
    }

    /// Returns the number of each row's key, or -1 if it is unknown or one of its fields is empty.
    fn numbers<'py>(
        &mut self,
        py: Python<'py>,
        fields: Vec<PyBlobs<'py>>,
        add: bool,
    ) -> PyResult<Bound<'py, PyArray1<i32>>> {
        let fields: Vec<_> = fields
            .iter()
            .map(PyBlobs::slices)
            .collect::<PyResult<_>>()?;
        let is_ragged = fields.iter().any(|field| field.len() != fields[0].len());
        if fields.is_empty() || fields.len() != self.as_numbers.len() || is_ragged {
            return Err(PyValueError::new_err("the fields do not fit the table"));
        }
        let numbers = without_gil(py, || self.number_rows(&fields, add))??;
        Ok(PyArray1::from_vec(py, numbers))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<KeyTable>()
}
