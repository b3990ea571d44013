use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};

use numpy::{PyReadonlyArray2, PyReadonlyArray3, PyReadwriteArray1, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::{Axis, Format, Interleaved, Resizer, Samples, Simd, Target, View};

use crate::support::detached;

/// A thread keeps its working memory between calls, up to this size, to spare page faults.
const KEPT_BYTES: usize = 48 << 20;

static PORTABLE: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Workspace {
    resizer: Resizer,
}

fn with_workspace<T>(work: impl FnOnce(Simd, &mut Workspace) -> T) -> T {
    thread_local!(static KEPT: RefCell<Option<Box<Workspace>>> = const { RefCell::new(None) });
    let simd = match PORTABLE.load(Ordering::Relaxed) {
        true => Simd::PORTABLE,
        false => Simd::detect(),
    };
    let mut workspace = KEPT.take().unwrap_or_default();
    let result = work(simd, &mut workspace);
    if workspace.resizer.memory() <= KEPT_BYTES {
        KEPT.set(Some(workspace));
    }
    result
}

/// A `stoker.features.image.pixels.Output` as an argument.
#[derive(FromPyObject)]
struct PyOutput<'py> {
    channels_first: bool,
    table: Option<PyReadonlyArray2<'py, u16>>,
    affine: Option<PyReadonlyArray2<'py, f32>>,
}

impl PyOutput<'_> {
    fn format(&self) -> PyResult<Format<'_>> {
        let samples = match (&self.table, &self.affine) {
            (Some(table), _) => Samples::Table(table.as_slice()?.as_chunks().0),
            (_, Some(affine)) => Samples::Float(affine.as_slice()?.as_chunks().0),
            _ => Samples::Bytes,
        };
        Ok(Format {
            samples,
            planar: self.channels_first,
        })
    }
}

/// The views in the rows of `stoker.features.image.geometry.Plan.table`.
fn views(plan: &PyReadonlyArray2<'_, f64>) -> PyResult<Vec<View>> {
    let view = |row: &[f64; 11]| {
        let axis = |at: usize, size: f64, reversed| Axis {
            start: row[at],
            extent: row[at + 2],
            low: row[at + 4] as usize,
            high: (row[at + 4] + row[at + 6]) as usize,
            size: size as usize,
            reversed,
        };
        View {
            x: axis(0, row[9], row[10] != 0.0),
            y: axis(1, row[8], false),
            transposed: false,
        }
    };
    Ok(plan.as_slice()?.as_chunks().0.iter().map(view).collect())
}

/// Cuts the memory for a view's picture off the front of `out`.
fn next_target<'a>(
    out: &mut &'a mut [u8],
    view: &View,
    channels: usize,
    format: Format<'a>,
) -> Option<Target<'a>> {
    let pixels = view.x.size.checked_mul(view.y.size)?;
    let bytes = out.split_off_mut(..pixels.checked_mul(channels * format.sample_size())?)?;
    Some(Target {
        bytes,
        channels,
        format,
    })
}

fn mismatch() -> PyErr {
    PyValueError::new_err("the plan does not match the pictures or the buffer")
}

/// Writes a view of each picture to `out`, one after another.
#[pyfunction]
fn resize_pixels(
    py: Python<'_>,
    pictures: Vec<PyReadonlyArray3<'_, u8>>,
    plan: PyReadonlyArray2<'_, f64>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let (format, mut out) = (output.format()?, out.as_slice_mut()?);
    let mut jobs = Vec::new();
    for (picture, view) in pictures.iter().zip(views(&plan)?) {
        let [height, width, channels] = [0, 1, 2].map(|axis| picture.shape()[axis]);
        let target = next_target(&mut out, &view, channels, format)
            .filter(|_| view.fits(width, height) && (1..=4).contains(&channels))
            .ok_or_else(mismatch)?;
        let source = Interleaved {
            pixels: picture.as_slice()?,
            width,
            channels,
        };
        jobs.push((source, view, target));
    }
    detached(py, || {
        with_workspace(|simd, workspace| {
            for (mut source, view, mut target) in jobs {
                let resizer = &mut workspace.resizer;
                resizer.resize(simd, &mut source, &view, &mut target);
            }
        })
    })
}

/// Makes the image kernels use their portable code, or stop doing so. Tests compare the two.
#[pyfunction]
fn force_portable(portable: bool) {
    PORTABLE.store(portable, Ordering::Relaxed);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resize_pixels, module)?)?;
    module.add_function(wrap_pyfunction!(force_portable, module)?)
}
