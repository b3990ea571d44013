//! COCO's and YOLO's outlines, and YOLO's label files.

use numpy::{PyArray1, PyReadonlyArray2, PyReadwriteArray2, PyReadwriteArray3};
use numpy::{PyUntypedArrayMethods, ToPyArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::coco::{self, Labels, Size};

use crate::support::{PyBlobs, without_gil};

/// Draws up to eight outlines on a canvas of zeros, each in one bit. Returns `None`, or the number
/// of a bad outline and the reason.
#[pyfunction]
fn draw_outlines(
    py: Python<'_>,
    outlines: PyBlobs<'_>,
    normalized: bool,
    mut canvas: PyReadwriteArray2<'_, u8>,
) -> PyResult<Option<(usize, &'static str)>> {
    let size = Size {
        width: canvas.shape()[1],
        height: canvas.shape()[0],
    };
    let (outlines, canvas) = (outlines.slices()?, canvas.as_slice_mut()?);
    if outlines.len() > 8 {
        return Err(PyValueError::new_err("a canvas holds eight outlines"));
    }
    Ok(without_gil(py, || coco::draw(&outlines, size, normalized, canvas))?.err())
}

/// Fills each plane of `out` with one bit of `packed`, from the lowest.
#[pyfunction]
fn unpack_bits(
    py: Python<'_>,
    packed: PyReadonlyArray2<'_, u8>,
    mut out: PyReadwriteArray3<'_, u8>,
) -> PyResult<()> {
    let (packed, out) = (packed.as_slice()?, out.as_slice_mut()?);
    without_gil(py, || coco::unpack(packed, out))
}

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// Returns the numbers in label files, and the other fields of `Labels` in their order.
#[pyfunction]
fn parse_labels<'py>(
    py: Python<'py>,
    files: PyBlobs<'py>,
) -> PyResult<(Array<'py, f64>, [Array<'py, i64>; 5])> {
    let (files, mut labels) = (files.slices()?, Labels::default());
    without_gil(py, || files.iter().for_each(|file| labels.add_file(file)))?;
    let integers = [
        labels.counts,
        labels.lines,
        labels.lengths,
        labels.rest_starts,
        labels.rest_lengths,
    ];
    Ok((
        PyArray1::from_vec(py, labels.numbers),
        integers.map(|values| values.to_pyarray(py)),
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(draw_outlines, module)?)?;
    module.add_function(wrap_pyfunction!(unpack_bits, module)?)?;
    module.add_function(wrap_pyfunction!(parse_labels, module)?)
}
