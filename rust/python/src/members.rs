use std::collections::BTreeMap;

use numpy::PyArray1;
use pyo3::prelude::*;
use stoker_core::samples::Samples;
use stoker_core::tar::Scanner;

use crate::support::{PyBlobs, detached};

/// The keys, and for each field its members as flat (piece, offset in the piece, length).
type Found<'py> = (
    Vec<Option<Vec<u8>>>,
    BTreeMap<String, Bound<'py, PyArray1<i64>>>,
);

fn one_sample(piece: &[u8]) -> Option<Samples> {
    let mut scanner = Scanner::new(piece.len() as u64);
    scanner.feed(piece).ok()?;
    let samples = scanner.finish(true).ok()?;
    (samples.key_lengths.len() == 1).then_some(samples)
}

/// Reads pieces of tar files that each hold one sample. Any other piece has no key.
#[pyfunction]
fn tar_members<'py>(py: Python<'py>, pieces: PyBlobs<'_>) -> PyResult<Found<'py>> {
    let pieces = pieces.slices()?;
    let mut fields = BTreeMap::<String, Vec<i64>>::new();
    let keys = detached(py, || {
        let read = |(piece, bytes)| {
            let sample = one_sample(bytes)?;
            for member in &sample.members {
                let name = sample.fields[usize::from(member.field)].clone();
                let start = i64::from(member.block) * 512;
                let place = [piece as i64, start, member.size.into()];
                fields.entry(name).or_default().extend(place);
            }
            Some(sample.keys)
        };
        pieces.into_iter().enumerate().map(read).collect()
    })?;
    let arrays = fields
        .into_iter()
        .map(|(name, places)| (name, PyArray1::from_vec(py, places)));
    Ok((keys, arrays.collect()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tar_members, module)?)
}
