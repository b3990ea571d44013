//! Decoding, resizing and augmenting images.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3,
    PyReadwriteArray1, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::augment::Step;
use stoker_image::file::{DecodeError, Decoders, File, Header, Need};
use stoker_image::jpeg::{self, seek};
use stoker_image::render::{Job, Renderer};
use stoker_image::{
    Axis, Canvas, Filter, Format, Interleaved, Padded, RowSource, SampleType, Simd, Target, View,
};

use crate::support::{PyBlobs, without_gil};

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

/// Converts each row of `stoker.transforms.geometry.Plan.table`, with its steps, to a job.
pub fn jobs(plan: &PyReadonlyArray2<'_, f64>, steps: Option<&PySteps>) -> PyResult<Vec<Job>> {
    let steps = match steps {
        Some(steps) => Some((
            steps.table.as_slice()?.as_chunks().0,
            steps.offsets.as_slice()?,
        )),
        None => None,
    };
    let steps_of = |row: usize| {
        let Some((table, offsets)) = steps else {
            return Some(Vec::new());
        };
        let rows = table.get(*offsets.get(row)? as usize..*offsets.get(row + 1)? as usize)?;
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
    let rows = plan.as_slice()?.as_chunks().0.iter().enumerate();
    let jobs: Option<_> = rows.map(job).collect();
    jobs.ok_or_else(plan_mismatch)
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
    let mut work = Vec::new();
    for (image, job) in images.iter().zip(jobs(&plan, steps.as_ref())?) {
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

/// Returns a row for each file: its upright height and width, its number of channels, the
/// orientation to apply, whether it can be decoded natively to `channels`, and whether it is a
/// baseline JPEG. The row is all zeros for a file whose header is not read natively.
#[pyfunction]
#[pyo3(signature = (files, orient, channels = 3))]
fn image_headers<'py>(
    py: Python<'py>,
    files: PyBlobs<'_>,
    orient: bool,
    channels: usize,
) -> PyResult<Bound<'py, PyArray2<i64>>> {
    let files = files.slices()?;
    let describe = |file: File| {
        let orientation = if orient { file.orientation } else { 1 };
        let mut row = [
            file.height,
            file.width,
            file.channels,
            orientation.into(),
            file.supports(channels).into(),
            matches!(file.header, Header::Baseline(_)).into(),
        ];
        // EXIF orientations 5 to 8 swap the height and the width.
        if orientation >= 5 {
            row.swap(0, 1);
        }
        row.map(|number| number as i64)
    };
    let row = |bytes: &&[u8]| File::parse(bytes).map_or([0; 6], describe);
    let rows = without_gil(py, || files.iter().map(row).collect::<Vec<_>>())?;
    Ok(Array2::from(rows).into_pyarray(py))
}

/// A `stoker.features.image.seek.SeekIndex` as an argument.
#[derive(FromPyObject)]
struct PyIndex<'py> {
    keys: PyReadonlyArray1<'py, u64>,
    places: PyReadonlyArray1<'py, u64>,
    words: PyReadonlyArray1<'py, u64>,
}

impl PyIndex<'_> {
    fn view(&self) -> PyResult<seek::Index<'_>> {
        Ok(seek::Index {
            keys: self.keys.as_slice()?,
            places: self.places.as_slice()?,
            words: self.words.as_slice()?,
        })
    }
}

/// The options of a `stoker.Image` that are not in a plan or an output.
#[derive(FromPyObject)]
struct PyOptions {
    orient: bool,
    dct_scaling: bool,
    /// It is 0 if each file keeps its own channels.
    channels: usize,
}

/// One output for each file: the plan, the steps, the format, the number of channels for which each
/// file has room in the buffer, and the buffer.
#[derive(FromPyObject)]
struct PyView<'py>(
    PyReadonlyArray2<'py, f64>,
    Option<PySteps<'py>>,
    PyOutput<'py>,
    PyReadonlyArray1<'py, u8>,
    PyReadwriteArray1<'py, u8>,
);

/// Returns the jobs of each of `count` files, with the memory that each job writes.
fn jobs_by_file<'a>(
    views: &'a mut [PyView<'_>],
    count: usize,
) -> PyResult<Vec<Vec<(Job, Target<'a>)>>> {
    let mut by_file: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    for PyView(plan, steps, output, channels, out) in views {
        let (format, mut out) = (output.format()?, out.as_slice_mut()?);
        let jobs = jobs(plan, steps.as_ref())?;
        for ((list, job), &channels) in by_file.iter_mut().zip(jobs).zip(channels.as_slice()?) {
            let target = next_target(&mut out, &job.canvas, channels.into(), format);
            list.push((job, target.ok_or_else(plan_mismatch)?));
        }
    }
    Ok(by_file)
}

/// Decodes each file once, and writes its output for each of the views.
///
/// Only files whose status is 0 are decoded, and a failure sets the status to the number of the
/// `DecodeError`. Returns the number of files that used the seek index, and the number of corrupt
/// index records.
#[pyfunction]
fn decode_images(
    py: Python<'_>,
    files: PyBlobs<'_>,
    mut statuses: PyReadwriteArray1<'_, u8>,
    options: PyOptions,
    indexes: Vec<PyIndex<'_>>,
    mut views: Vec<PyView<'_>>,
) -> PyResult<(usize, usize)> {
    let (files, statuses) = (files.slices()?, statuses.as_slice_mut()?);
    let by_file = jobs_by_file(&mut views, files.len())?;
    let indexes: Vec<_> = indexes.iter().map(PyIndex::view).collect::<PyResult<_>>()?;
    let decode = |simd, decoders: &mut Decoders, renderer: &mut Renderer| {
        let (mut index_hits, mut damaged) = (0, 0);
        for ((bytes, mut jobs), status) in files.into_iter().zip(by_file).zip(statuses) {
            if *status != 0 {
                continue;
            }
            let mut file = File::parse(bytes)?;
            let is_indexed = options.channels == 0 && file.keep_indices();
            let orientation = if options.orient { file.orientation } else { 1 };
            for (Job { view, .. }, _) in &mut jobs {
                *view = view.to_stored_orientation(orientation, file.width, file.height)?;
                if is_indexed {
                    (view.x.filter, view.y.filter) = (Filter::Nearest, Filter::Nearest);
                }
            }
            // In a crop of a resized image, Pillow breaks ties between neighbours in its own way.
            let is_whole = |axis: Axis| axis.extent == (axis.high - axis.low) as f64;
            if is_indexed
                && !jobs
                    .iter()
                    .all(|(job, _)| is_whole(job.view.x) && is_whole(job.view.y))
            {
                *status = DecodeError::Unsupported as u8;
                continue;
            }
            let mut points = &[][..];
            if matches!(file.header, Header::Baseline(_)) {
                match seek::find(&indexes, bytes) {
                    seek::Lookup::Points(found) => (points, index_hits) = (found, index_hits + 1),
                    seek::Lookup::Damaged => damaged += 1,
                    seek::Lookup::Missing => {}
                }
            }
            let grey = jobs.first()?.1.channels == 1;
            let views = jobs.iter().map(|(job, _)| job.view);
            let need = Need::of(views, options.dct_scaling, grey);
            match decoders.decode(simd, &file, &need, points) {
                // Each view converts its own colours. A shared copy was measured to be no faster.
                Ok((source, denom)) => {
                    for (mut job, mut target) in jobs {
                        job.view = job.view.downscaled(denom);
                        renderer.render(simd, source, &job, &mut target);
                    }
                }
                Err(error) => *status = error as u8,
            }
        }
        Some((index_hits, damaged))
    };
    without_gil(py, || with_decoders(decode))?.ok_or_else(plan_mismatch)
}

type Words<'py> = Bound<'py, PyArray1<u64>>;

/// Builds seek index records for the files that benefit from one. Returns their keys, their lengths
/// in words, and the records concatenated.
#[pyfunction]
fn seek_records<'py>(
    py: Python<'py>,
    files: PyBlobs<'_>,
) -> PyResult<(Words<'py>, Words<'py>, Words<'py>)> {
    let files = files.slices()?;
    let (mut keys, mut lengths, mut words) = (Vec::new(), Vec::new(), Vec::new());
    let build_records = |simd, decoders: &mut Decoders, _: &mut Renderer| {
        for file in files {
            let header = jpeg::Header::parse(file);
            if let Some(points) =
                header.and_then(|header| decoders.baseline.points(simd, &header, file.len()))
            {
                let fingerprint = seek::Fingerprint::of(file);
                keys.push(fingerprint.key);
                lengths.push(1 + points.len() as u64);
                words.push(fingerprint.checksum(&points));
                words.extend(points);
            }
        }
    };
    without_gil(py, || with_decoders(build_records))?;
    Ok([keys, lengths, words]
        .map(|part| part.into_pyarray(py))
        .into())
}

/// Turns the portable image kernels on or off, so that tests can compare them with the SIMD ones.
#[pyfunction]
fn force_portable(portable: bool) {
    PORTABLE.store(portable, Ordering::Relaxed);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resize_pixels, module)?)?;
    module.add_function(wrap_pyfunction!(image_headers, module)?)?;
    module.add_function(wrap_pyfunction!(decode_images, module)?)?;
    module.add_function(wrap_pyfunction!(seek_records, module)?)?;
    module.add_function(wrap_pyfunction!(force_portable, module)?)
}
