//! Reading the headers of image files, decoding them, and building the JPEG seek index.

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1,
};
use pyo3::prelude::*;
use stoker_image::file::{DecodeError, Decoders, File, Header, Need};
use stoker_image::jpeg::{self, seek};
use stoker_image::render::{Job, Renderer};
use stoker_image::{Axis, Filter, Target};

use super::{PyOutput, PySteps, jobs, next_target, plan_mismatch, with_decoders};
use crate::support::{PyBlobs, without_gil};

/// Returns a row for each file: its upright height and width, its number of channels, the
/// orientation to apply, whether it can be decoded natively to `channels`, whether it is a baseline
/// JPEG, and whether it is one that stores RGB. The row is all zeros for a file whose header is not
/// read natively.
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
            matches!(&file.header, Header::Baseline(header) if header.stores_rgb()).into(),
        ];
        // EXIF orientations 5 to 8 swap the height and the width.
        if orientation >= 5 {
            row.swap(0, 1);
        }
        row.map(|number| number as i64)
    };
    let row = |bytes: &&[u8]| File::parse(bytes).map_or([0; 7], describe);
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

type JobsByFile<'a> = Vec<Vec<(Job, Target<'a>)>>;

/// Returns a function that lists the jobs of each of `count` files, with the memory that each job
/// writes. The function does not need the GIL.
fn jobs_by_file<'a>(
    views: &'a mut [PyView<'_>],
    count: usize,
) -> PyResult<impl FnOnce() -> Option<JobsByFile<'a>> + Send + use<'a>> {
    let mut parts = Vec::new();
    for PyView(plan, steps, output, channels, out) in views {
        let jobs = jobs(plan, steps.as_ref())?;
        parts.push((
            jobs,
            output.format()?,
            channels.as_slice()?,
            out.as_slice_mut()?,
        ));
    }
    Ok(move || {
        let mut by_file: Vec<_> = (0..count).map(|_| Vec::new()).collect();
        for (jobs, format, channels, mut out) in parts {
            for ((list, job), &channels) in by_file.iter_mut().zip(jobs()?).zip(channels) {
                let target = next_target(&mut out, &job.canvas, channels.into(), format)?;
                list.push((job, target));
            }
        }
        Some(by_file)
    })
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
        for ((bytes, mut jobs), status) in files.into_iter().zip(by_file()?).zip(statuses) {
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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(image_headers, module)?)?;
    module.add_function(wrap_pyfunction!(decode_images, module)?)?;
    module.add_function(wrap_pyfunction!(seek_records, module)?)
}
