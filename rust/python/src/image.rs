use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3,
    PyReadwriteArray1, PyReadwriteArray2, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::jpeg::seek::{self, Fingerprint, Found, Index};
use stoker_image::jpeg::{Decoder, Header, Request};
use stoker_image::{Axis, Format, Interleaved, Samples, Simd, Target, View};

use crate::support::{PyBlobs, detached};

/// A thread keeps its working memory between calls, up to this size, to spare page faults.
const KEPT_BYTES: usize = 48 << 20;

static PORTABLE: AtomicBool = AtomicBool::new(false);

pub fn with_decoder<T>(work: impl FnOnce(Simd, &mut Decoder) -> T) -> T {
    thread_local!(static KEPT: RefCell<Option<Box<Decoder>>> = const { RefCell::new(None) });
    let simd = match PORTABLE.load(Ordering::Relaxed) {
        true => Simd::PORTABLE,
        false => Simd::detect(),
    };
    let mut decoder = KEPT.take().unwrap_or_default();
    let result = work(simd, &mut decoder);
    if decoder.memory() <= KEPT_BYTES {
        KEPT.set(Some(decoder));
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

/// The views in the rows of `stoker.transforms.geometry.Plan.table`.
pub fn views(plan: &PyReadonlyArray2<'_, f64>) -> PyResult<Vec<View>> {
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

pub fn mismatch() -> PyErr {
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
        with_decoder(|simd, decoder| {
            for (mut source, view, mut target) in jobs {
                let resizer = &mut decoder.resizer;
                resizer.resize(simd, &mut source, &view, &mut target);
            }
        })
    })
}

/// For each file: its upright height and width, its channels and the orientation that is applied.
/// All zero for a file that the native decoder does not take.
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
        if orientation >= 5 {
            row.swap(0, 1);
        }
        row.map(|number| number as i64)
    };
    let row = |file: &&[u8]| Header::parse(file).map_or([0; 4], describe);
    let rows = detached(py, || files.iter().map(row).collect::<Vec<_>>())?;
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

/// Writes a view of each file to `out`, one after another, with the number of channels in the
/// first column of `jobs`. The second holds 0 for a file that is to be decoded, and receives the
/// number of the refusal, if any. Returns how many files the index served and how many of its
/// records were damaged.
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
        let (mut served, mut damaged) = (0, 0);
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
                view: view.stored(orientation, header.width, header.height)?,
                dct_scaling: options.dct_scaling,
                points: &[],
            };
            match seek::find(&indexes, file) {
                Found::Points(points) => (request.points, served) = (points, served + 1),
                Found::Damaged => damaged += 1,
                Found::Nothing => {}
            }
            if let Err(refusal) = decoder.decode(simd, &header, request, &mut target) {
                *status = refusal as u8;
            }
        }
        Some((served, damaged))
    };
    detached(py, || with_decoder(decode))?.ok_or_else(mismatch)
}

type Words<'py> = Bound<'py, PyArray1<u64>>;

/// The key and the length of the seek index's record for each file that gets one, and the records.
#[pyfunction]
fn seek_records<'py>(
    py: Python<'py>,
    files: PyBlobs<'_>,
) -> PyResult<(Words<'py>, Words<'py>, Words<'py>)> {
    let files = files.slices()?;
    let (mut keys, mut lengths, mut words) = (Vec::new(), Vec::new(), Vec::new());
    let record = |simd, decoder: &mut Decoder| {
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
    detached(py, || with_decoder(record))?;
    Ok([keys, lengths, words]
        .map(|part| part.into_pyarray(py))
        .into())
}

/// Makes the image kernels use their portable code, or stop doing so. Tests compare the two.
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
