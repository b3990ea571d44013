//! Augmentation of decoded pictures.

use numpy::{PyReadonlyArray2, PyReadonlyArray3, PyReadwriteArray1, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::Target;
use stoker_image::augment::{STEP_COLUMNS, Step};

use crate::image::{PyOutput, with_renderer};
use crate::support::without_gil;

/// Converts each row of `stoker.transforms.augment.Steps.table` to a step.
fn steps(table: &PyReadonlyArray2<'_, f64>) -> PyResult<Vec<Step>> {
    if table.shape()[1] != STEP_COLUMNS || !table.is_c_contiguous() {
        return Err(PyValueError::new_err(
            "steps must be contiguous rows of 12 numbers",
        ));
    }
    let step = |row| {
        Step::from_row(row).ok_or_else(|| PyValueError::new_err(format!("{row:?} is not a step")))
    };
    table.as_slice()?.as_chunks().0.iter().map(step).collect()
}

/// Applies the steps in `table` to a picture (height, width, channels), and writes it to `out`.
#[pyfunction]
fn apply_steps(
    py: Python<'_>,
    picture: PyReadonlyArray3<'_, u8>,
    table: PyReadonlyArray2<'_, f64>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let [height, width, channels] = [0, 1, 2].map(|axis| picture.shape()[axis]);
    let (steps, format, bytes) = (steps(&table)?, output.format()?, out.as_slice_mut()?);
    if !(1..=4).contains(&channels) || !picture.is_c_contiguous() {
        return Err(PyValueError::new_err(
            "the picture must be contiguous, with 1 to 4 channels",
        ));
    }
    let pixels = picture.as_slice()?;
    if bytes.len() != pixels.len() * format.sample_size() {
        return Err(PyValueError::new_err(
            "the buffer does not match the picture",
        ));
    }
    let mut target = Target {
        bytes,
        channels,
        format,
    };
    without_gil(py, || {
        with_renderer(|simd, renderer| {
            let augmenter = &mut renderer.augmenter;
            augmenter.load(simd, pixels, width, height, channels);
            augmenter.run(simd, &steps, &mut target);
        })
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(apply_steps, module)?)
}
