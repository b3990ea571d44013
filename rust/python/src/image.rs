//! JPEG decoding and image resizing.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3,
    PyReadwriteArray1, PyReadwriteArray2, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::jpeg::seek::{self, Fingerprint, Index, Lookup};
use stoker_image::jpeg::{Decoder, Header, Request};
use stoker_image::{Axis, Format, Interleaved, SampleType, Simd, Target, View};

use crate::support::{PyBlobs, without_gil};

/// Each thread keeps its decoder between calls to avoid page faults, unless its working memory
/// exceeds this size.
const MAX_CACHED_BYTES: usize = 48 << 20;

static PORTABLE: AtomicBool = AtomicBool::new(false);

/// Calls `work` with this thread's decoder.
pub fn with_decoder<T>(work: impl FnOnce(Simd, &mut Decoder) -> T) -> T {
    thread_local!(static DECODER: RefCell<Option<Box<Decoder>>> = const { RefCell::new(None) });
    let simd = match PORTABLE.load(Ordering::Relaxed) {
        true => Simd::PORTABLE,
        false => Simd::detect(),
    };
    let mut decoder = DECODER.take().unwrap_or_default();
    let result = work(simd, &mut decoder);
    if decoder.memory_usage() <= MAX_CACHED_BYTES {
        DECODER.set(Some(decoder));
    }
    result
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

/// Converts each row of `stoker.transforms.geometry.Plan.table` to a view.
pub fn views(plan: &PyReadonlyArray2<'_, f64>) -> PyResult<Vec<View>> {
    let view = |row: &[f64; 11]| {
        // A row holds x and y pairs of the start, the extent, the lower bound and the length of the
        // bounds. The output height, the output width and the flip follow.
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

/// Splits the memory for one output image off the start of `out`.
pub fn next_target<'a>(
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

pub fn plan_mismatch() -> PyErr {
    PyValueError::new_err("the plan does not match the images or the buffer")
}

/// Writes a view of each image to `out`, one after another.
#[pyfunction]
fn resize_pixels(
    py: Python<'_>,
    images: Vec<PyReadonlyArray3<'_, u8>>,
    plan: PyReadonlyArray2<'_, f64>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let (format, mut out) = (output.format()?, out.as_slice_mut()?);
    let mut jobs = Vec::new();
    for (image, view) in images.iter().zip(views(&plan)?) {
        let [height, width, channels] = [0, 1, 2].map(|axis| image.shape()[axis]);
        let target = next_target(&mut out, &view, channels, format)
            .filter(|_| view.fits(width, height) && (1..=4).contains(&channels))
            .ok_or_else(plan_mismatch)?;
        let source = Interleaved {
            pixels: image.as_slice()?,
            width,
            channels,
        };
        jobs.push((source, view, target));
    }
    without_gil(py, || {
        with_decoder(|simd, decoder| {
            for (mut source, view, mut target) in jobs {
                let resizer = &mut decoder.resizer;
                resizer.resize(simd, &mut source, &view, &mut target);
            }
        })
    })
}

/// Returns each file's upright height and width, its number of channels, and the orientation to
/// apply. All four are zero for a file that the native decoder does not support.
#[pyfunction]
fn jpeg_headers<'py>(
    py: Python<'py>,
    files: PyBlobs<'_>,
    orient: bool,
) -> PyResult<Bound<'py, PyArray2<i64>>> {
    let files = files.slices()?;
    let describe = |header: Header| {
        let orientation = if orient { header.orientation } else { 1 };
        let mut row = [
            header.height,
            header.width,
            header.channels(),
            orientation.into(),
        ];
        // EXIF orientations 5 to 8 swap the height and the width.
        if orientation >= 5 {
            row.swap(0, 1);
        }
        row.map(|number| number as i64)
    };
    let row = |file: &&[u8]| Header::parse(file).map_or([0; 4], describe);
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
    fn view(&self) -> PyResult<Index<'_>> {
        Ok(Index {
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
}

/// Decodes a view of each file into `out`, one after another.
///
/// `jobs` has a row for each file, with its number of output channels and a status. Only files
/// whose status is 0 are decoded, and a failure sets the status to the number of the `DecodeError`.
/// Returns the number of files that used the seek index, and the number of corrupt index records.
#[pyfunction]
#[expect(clippy::too_many_arguments)]
fn decode_jpegs(
    py: Python<'_>,
    files: PyBlobs<'_>,
    plan: PyReadonlyArray2<'_, f64>,
    mut jobs: PyReadwriteArray2<'_, u8>,
    options: PyOptions,
    indexes: Vec<PyIndex<'_>>,
    output: PyOutput<'_>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<(usize, usize)> {
    let (files, views) = (files.slices()?, views(&plan)?);
    let (format, mut out) = (output.format()?, out.as_slice_mut()?);
    let jobs = jobs.as_slice_mut()?.as_chunks_mut().0;
    let indexes: Vec<_> = indexes.iter().map(PyIndex::view).collect::<PyResult<_>>()?;
    let decode = |simd, decoder: &mut Decoder| {
        let (mut index_hits, mut damaged) = (0, 0);
        for ((file, view), [channels, status]) in files.into_iter().zip(views).zip(jobs) {
            let mut target = next_target(&mut out, &view, usize::from(*channels), format)?;
            if *status != 0 {
                continue;
            }
            let header = Header::parse(file)?;
            let orientation = if options.orient {
                header.orientation
            } else {
                1
            };
            let mut request = Request {
                view: view.to_stored_orientation(orientation, header.width, header.height)?,
                dct_scaling: options.dct_scaling,
                points: &[],
            };
            match seek::find(&indexes, file) {
                Lookup::Points(points) => (request.points, index_hits) = (points, index_hits + 1),
                Lookup::Damaged => damaged += 1,
                Lookup::Missing => {}
            }
            if let Err(error) = decoder.decode(simd, &header, request, &mut target) {
                *status = error as u8;
            }
        }
        Some((index_hits, damaged))
    };
    without_gil(py, || with_decoder(decode))?.ok_or_else(plan_mismatch)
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
    let build_records = |simd, decoder: &mut Decoder| {
        for file in files {
            let header = Header::parse(file);
            if let Some(points) =
                header.and_then(|header| decoder.points(simd, &header, file.len()))
            {
                let fingerprint = Fingerprint::of(file);
                keys.push(fingerprint.key);
                lengths.push(1 + points.len() as u64);
                words.push(fingerprint.checksum(&points));
                words.extend(points);
            }
        }
    };
    without_gil(py, || with_decoder(build_records))?;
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
    module.add_function(wrap_pyfunction!(jpeg_headers, module)?)?;
    module.add_function(wrap_pyfunction!(decode_jpegs, module)?)?;
    module.add_function(wrap_pyfunction!(seek_records, module)?)?;
    module.add_function(wrap_pyfunction!(force_portable, module)?)
}
