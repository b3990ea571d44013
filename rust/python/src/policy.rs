//! Draws the steps of augmentation for a batch.

use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::policy::Operation;

use crate::support::without_gil;

/// A `stoker.transforms.augment.base.Description` as an argument.
#[derive(FromPyObject)]
struct Description(String, f64, Vec<f64>, Vec<Description>);

impl Description {
    fn operation(self) -> Option<Operation> {
        let Self(name, probability, numbers, parts) = self;
        let parts = parts
            .into_iter()
            .map(Self::operation)
            .collect::<Option<_>>()?;
        Operation::new(&name, probability, &numbers, parts)
    }
}

type Steps<'py> = (Bound<'py, PyArray2<f64>>, Bound<'py, PyArray1<i64>>);

/// Returns the steps for each key and (height, width), as rows, and the offset of each sample's.
#[pyfunction]
fn draw_steps<'py>(
    description: Description,
    keys: PyReadonlyArray1<'py, u64>,
    sizes: PyReadonlyArray2<'py, i64>,
) -> PyResult<Steps<'py>> {
    let (py, keys, sizes) = (keys.py(), keys.as_slice()?, sizes.as_slice()?);
    let operation = description
        .operation()
        .filter(|_| sizes.len() == 2 * keys.len())
        .ok_or_else(|| PyValueError::new_err("invalid operations, or not one size for each key"))?;
    let (rows, offsets) = without_gil(py, || {
        let (mut steps, mut offsets) = (Vec::new(), vec![0]);
        for (&key, &[height, width]) in keys.iter().zip(sizes.as_chunks().0) {
            operation.draw(key, [width as f64, height as f64], &mut steps);
            offsets.push(steps.len() as i64);
        }
        let rows: Vec<_> = steps.iter().map(|step| step.to_row()).collect();
        (rows, offsets)
    })?;
    Ok((
        Array2::from(rows).into_pyarray(py),
        offsets.into_pyarray(py),
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(draw_steps, module)?)
}
