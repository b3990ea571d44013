//! Resizes video frames and converts them to RGB.

use numpy::{PyReadonlyArray2, PyReadwriteArray1, PyUntypedArrayMethods};
use pyo3::prelude::*;
use stoker_image::yuv::{Frame, Matrix, Plane};

use crate::image::{PyOutput, PySteps, jobs, next_target, plan_mismatch, with_renderer};
use crate::support::without_gil;

/// A `stoker.features.video.convert.Yuv` as an argument. Rows of planes include their padding.
#[derive(FromPyObject)]
struct PyFrame<'py> {
    planes: [PyReadonlyArray2<'py, u8>; 3],
    size: [usize; 2],
    subsampling: [usize; 2],
    /// The luma coefficients of red and blue (Kr and Kb).
    shares: [f64; 2],
    full_range: bool,
}

impl PyFrame<'_> {
    fn view(&self) -> PyResult<Frame<'_>> {
        let plane = |index: usize, [across, down]: [usize; 2]| {
            let (array, [width, height]) = (&self.planes[index], self.size);
            let (rows, stride) = (array.shape()[0], array.shape()[1]);
            if width > stride.saturating_mul(across) || height > rows.saturating_mul(down) {
                return Err(plan_mismatch());
            }
            let samples = array.as_slice()?;
            Ok(Plane { samples, stride })
        };
        let subsampling = self.subsampling;
        Ok(Frame {
            planes: [
                plane(0, [1, 1])?,
                plane(1, subsampling)?,
                plane(2, subsampling)?,
            ],
            subsampling,
            matrix: Matrix::new(self.shares[0], self.shares[1], self.full_range),
        })
    }
}

/// Applies an EXIF orientation to a frame, then the plan and its steps, and writes RGB to `out`.
#[pyfunction]
fn resize_frame(
    py: Python<'_>,
    frame: PyFrame<'_>,
    orientation: u8,
    plan: PyReadonlyArray2<'_, f64>,
    steps: Option<PySteps<'_>>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let (format, mut out) = (output.format()?, out.as_slice_mut()?);
    let ([width, height], frame) = (frame.size, frame.view()?);
    let mut job = jobs(&plan, steps.as_ref())?()
        .and_then(|mut jobs| jobs.pop())
        .ok_or_else(plan_mismatch)?;
    job.view =
        (job.view.to_stored_orientation(orientation, width, height)).ok_or_else(plan_mismatch)?;
    let mut target = next_target(&mut out, &job.canvas, 3, format).ok_or_else(plan_mismatch)?;
    without_gil(py, || {
        with_renderer(|simd, renderer| frame.render(renderer, simd, job, &mut target))
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resize_frame, module)?)
}
