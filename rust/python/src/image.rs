//! Resizing and augmenting images, and the arguments that all image bindings share.

mod decode;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use numpy::{
    PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3, PyReadwriteArray1, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::augment::Step;
use stoker_image::file::Decoders;
use stoker_image::render::{Job, Renderer};
use stoker_image::{
    Canvas, Format, Interleaved, Padded, RowSource, SampleType, Simd, Target, View,
};

use crate::support::without_gil;

/// Each thread keeps its working memory between calls to avoid page faults, unless it exceeds this
/// size.
const MAX_CACHED_BYTES: usize = 48 << 20;

static PORTABLE: AtomicBool = AtomicBool::new(false);

/// Returns the instruction set that the image kernels use.
pub fn simd() -> Simd {
    match PORTABLE.load(Ordering::Relaxed) {
        true => Simd::PORTABLE,
        false => Simd::detect(),
    }
}

/// Calls `work` with this thread's decoders and renderer.
fn with_decoders<T>(work: impl FnOnce(Simd, &mut Decoders, &mut Renderer) -> T) -> T {
    thread_local!(static CACHED: Cell<Option<Box<(Decoders, Renderer)>>> = const { Cell::new(None) });
    let mut cached = CACHED.take().unwrap_or_default();
    let (decoders, renderer) = &mut *cached;
    let result = work(simd(), decoders, renderer);
    if decoders.memory_usage() + renderer.memory_usage() <= MAX_CACHED_BYTES {
        CACHED.set(Some(cached));
    }
    result
}

/// Calls `work` with this thread's renderer.
pub fn with_renderer<T>(work: impl FnOnce(Simd, &mut Renderer) -> T) -> T {
    with_decoders(|simd, _, renderer| work(simd, renderer))
}

/// A `stoker.features.image.pixels.Output` as an argument.
#[derive(FromPyObject)]
pub struct PyOutput<'py> {
    channels_first: bool,
    table: Option<PyReadonlyArray2<'py, u16>>,
    affine: Option<PyReadonlyArray2<'py, f32>>,
}

impl PyOutput<'_> {
    pub fn format(&self) -> PyResult<Format<'_>> {
        let samples = match (&self.table, &self.affine) {
            (Some(table), _) => SampleType::Table(table.as_slice()?.as_chunks().0),
            (_, Some(affine)) => SampleType::Float(affine.as_slice()?.as_chunks().0),
            _ => SampleType::Bytes,
        };
        Ok(Format {
            samples,
            planar: self.channels_first,
        })
    }
}

/// A `stoker.transforms.augment.Steps` as an argument.
#[derive(FromPyObject)]
pub struct PySteps<'py> {
    table: PyReadonlyArray2<'py, f64>,
    offsets: PyReadonlyArray1<'py, i64>,
}

/// Returns a function that converts each row of a `stoker.transforms.Plan`, with its steps, to a
/// job. The function does not need the GIL.
pub fn jobs<'a>(
    plan: &'a PyReadonlyArray2<'_, f64>,
    steps: Option<&'a PySteps>,
) -> PyResult<impl Fn() -> Option<Vec<Job>> + Send + use<'a>> {
    let plan = plan.as_slice()?;
    let steps = match steps {
        Some(steps) => Some((steps.table.as_slice()?, steps.offsets.as_slice()?)),
        None => None,
    };
    Ok(move || parse_jobs(plan, steps))
}

fn parse_jobs(plan: &[f64], steps: Option<(&[f64], &[i64])>) -> Option<Vec<Job>> {
    let steps_of = |row: usize| {
        let Some((table, offsets)) = steps else {
            return Some(Vec::new());
        };
        let rows = table
            .as_chunks()
            .0
            .get(*offsets.get(row)? as usize..*offsets.get(row + 1)? as usize)?;
        rows.iter().map(Step::from_row).collect()
    };
    let job = |(at, row)| {
        let ((view, canvas), steps) = (View::from_plan(row)?, steps_of(at)?);
        Some(Job {
            view,
            canvas,
            steps,
        })
    };
    plan.as_chunks().0.iter().enumerate().map(job).collect()
}

/// Splits the memory for one output image off the start of `out`.
pub fn next_target<'a>(
    out: &mut &'a mut [u8],
    canvas: &Canvas,
    channels: usize,
    format: Format<'a>,
) -> Option<Target<'a>> {
    let pixels = canvas.width.checked_mul(canvas.height)?;
    let bytes = out.split_off_mut(..pixels.checked_mul(channels * format.sample_size())?)?;
    Some(Target {
        bytes,
        channels,
        format,
    })
}

pub fn plan_mismatch() -> PyErr {
    PyValueError::new_err("the plan does not match the images or the buffer")
}

/// Applies a row of the plan and its steps to each image, and writes them to `out` in order.
///
/// With `padded`, the fourth channel of an image is left out.
#[pyfunction]
fn resize_pixels(
    py: Python<'_>,
    images: Vec<PyReadonlyArray3<'_, u8>>,
    plan: PyReadonlyArray2<'_, f64>,
    steps: Option<PySteps<'_>>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
    padded: bool,
) -> PyResult<()> {
    let (format, mut out) = (output.format()?, out.as_slice_mut()?);
    let jobs = jobs(&plan, steps.as_ref())?().ok_or_else(plan_mismatch)?;
    let mut work = Vec::new();
    for (image, job) in images.iter().zip(jobs) {
        let [height, width, channels] = [0, 1, 2].map(|axis| image.shape()[axis]);
        let pixels = image.as_slice()?;
        let source: Box<dyn RowSource + Send> = match padded && channels == 4 {
            true => Box::new(Padded {
                pixels,
                width,
                grey: false,
            }),
            false => Box::new(Interleaved {
                pixels,
                width,
                channels,
            }),
        };
        let target = next_target(&mut out, &job.canvas, source.planes(), format)
            .filter(|_| job.view.fits(width, height) && (1..=4).contains(&channels))
            .ok_or_else(plan_mismatch)?;
        work.push((source, job, target));
    }
    without_gil(py, || {
        with_renderer(|simd, renderer| {
            for (mut source, job, mut target) in work {
                renderer.render(simd, source.as_mut(), &job, &mut target);
            }
        })
    })
}

/// Turns the portable image kernels on or off, so that tests can compare them with the SIMD ones.
#[pyfunction]
fn force_portable(portable: bool) {
    PORTABLE.store(portable, Ordering::Relaxed);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resize_pixels, module)?)?;
    decode::register(module)?;
    module.add_function(wrap_pyfunction!(force_portable, module)?)
}
