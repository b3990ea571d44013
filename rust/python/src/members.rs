//! Finds the members of samples that were read from tar files as byte ranges.

use std::collections::BTreeMap;

use numpy::PyArray1;
use pyo3::prelude::*;
use stoker_core::samples::Samples;
use stoker_core::tar::Scanner;

use crate::support::{PyBlobs, without_gil};

/// The key of each piece, and for each field a flat array of (piece, offset in the piece, length).
type PyMembers<'py> = (
    Vec<Option<Vec<u8>>>,
    BTreeMap<String, Bound<'py, PyArray1<i64>>>,
);

fn scan_single_sample(piece: &[u8]) -> Option<Samples> {
    let mut scanner = Scanner::new(piece.len() as u64);
    scanner.feed(piece).ok()?;
    let samples = scanner.finish(true).ok()?;
    (samples.key_lengths.len() == 1).then_some(samples)
}

/// Scans pieces of tar files that should each hold one sample. The key of any other piece is
/// `None`.
#[pyfunction]
fn tar_members<'py>(py: Python<'py>, pieces: PyBlobs<'_>) -> PyResult<PyMembers<'py>> {
    let pieces = pieces.slices()?;
    let mut fields = BTreeMap::<String, Vec<i64>>::new();
    let keys = without_gil(py, || {
        let read = |(piece, bytes)| {
            let sample = scan_single_sample(bytes)?;
            for member in &sample.members {
                let name = sample.fields[usize::from(member.field)].clone();
                let start = i64::from(member.block) * 512;
                let location = [piece as i64, start, member.size.into()];
                fields.entry(name).or_default().extend(location);
            }
            Some(sample.keys)
        };
        pieces.into_iter().enumerate().map(read).collect()
    })?;
    let arrays = fields
        .into_iter()
        .map(|(name, locations)| (name, PyArray1::from_vec(py, locations)));
    Ok((keys, arrays.collect()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tar_members, module)?)
}
