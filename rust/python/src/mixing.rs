//! Sequence packing.

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::pack;
use stoker_core::pack::fill::{Pieces, Tokens};

use crate::gather::Held;
use crate::support::without_gil;

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type NewInts<'py> = Bound<'py, PyArray1<i64>>;

/// Below this many bytes, releasing the GIL costs more than writing them.
const RELEASE_GIL_BYTES: usize = 1 << 18;

#[pyfunction]
fn best_fit<'py>(py: Python<'py>, sizes: Ints<'py>, length: i64) -> PyResult<NewInts<'py>> {
    let sizes = sizes.as_slice()?;
    let packs = without_gil(py, || pack::best_fit(sizes, length))?;
    let packs = packs.ok_or_else(|| PyValueError::new_err("a piece does not fit a pack"))?;
    Ok(PyArray1::from_vec(py, packs))
}

#[pyfunction]
fn place_pieces<'py>(
    py: Python<'py>,
    slots: Ints<'py>,
    counts: Ints<'py>,
    sizes: Ints<'py>,
    length: i64,
) -> PyResult<[NewInts<'py>; 3]> {
    let (slots, counts, sizes) = (slots.as_slice()?, counts.as_slice()?, sizes.as_slice()?);
    let placed = pack::place_pieces(slots, counts, sizes, length)
        .ok_or_else(|| PyValueError::new_err("the pieces do not make up these packs"))?;
    Ok(placed.map(|values| PyArray1::from_vec(py, values)))
}

/// Runs `work`, which writes `bytes` bytes. The GIL is released only for a large write.
fn run_write(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> Option<()> + Send,
) -> PyResult<()> {
    let outcome = if bytes < RELEASE_GIL_BYTES {
        work()
    } else {
        without_gil(py, work)?
    };
    outcome.ok_or_else(|| PyValueError::new_err("a run lies outside its buffer"))
}

/// `runs` holds the starts, sizes and destinations for `pack::copy_runs`.
#[pyfunction]
fn copy_runs<'py>(
    py: Python<'py>,
    sources: Vec<PyReadonlyArray1<'py, u8>>,
    which: Option<Ints<'py>>,
    runs: (Ints<'py>, Ints<'py>, Ints<'py>),
    width: usize,
    mut out: PyReadwriteArray1<'py, u8>,
) -> PyResult<()> {
    let sources = sources.iter().map(|source| source.as_slice());
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    let which = which.as_ref().map(|which| which.as_slice()).transpose()?;
    let runs = [runs.0.as_slice()?, runs.1.as_slice()?, runs.2.as_slice()?];
    let out = out.as_slice_mut()?;
    run_write(py, total_bytes(runs[1], width), || {
        pack::copy_runs(&sources, which, runs, width, out)
    })
}

/// A `ListViews` of one field, the bytes of its pad, separator and first token, and its output.
type Field<'py> = (
    (
        Vec<Held<u8>>,
        Bound<'py, PyAny>,
        Held<i64>,
        Held<i64>,
        Bound<'py, PyAny>,
    ),
    (Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>),
    PyReadwriteArray1<'py, u8>,
);

/// Writes the packs of a `Layout`, with their padding. Each added field is optional.
#[pyfunction]
fn write_packs<'py>(
    py: Python<'py>,
    layout: [Held<i64>; 7],
    length: i64,
    mut fields: Vec<Field<'py>>,
    mut position_ids: Option<PyReadwriteArray2<'py, i32>>,
    mut segment_ids: Option<PyReadwriteArray2<'py, i32>>,
    mut mask: Option<PyReadwriteArray2<'py, bool>>,
) -> PyResult<()> {
    let [packs, segments, targets, sizes, _, starts, lengths] = &layout;
    let pieces = Pieces {
        packs,
        segments,
        targets,
        sizes,
        starts,
        lengths,
        length,
    };
    let mut slices = Vec::new();
    for ((buffers, _, which, starts, _), tokens, out) in &mut fields {
        let buffers: Vec<&[u8]> = buffers.iter().map(|buffer| &**buffer).collect();
        slices.push((buffers, &**which, &**starts, &*tokens, out.as_slice_mut()?));
    }
    let positions = position_ids.as_mut().map(|out| out.as_slice_mut());
    let segments = segment_ids.as_mut().map(|out| out.as_slice_mut());
    let (positions, segments) = (positions.transpose()?, segments.transpose()?);
    let mask = mask.as_mut().map(|out| out.as_slice_mut()).transpose()?;
    run_write(py, total_bytes(sizes, 16), || {
        for (buffers, which, starts, (pad, separator, first), out) in slices {
            let tokens = Tokens {
                buffers: &buffers,
                which,
                starts,
                pad,
                separator: separator.as_deref(),
                first: first.as_deref(),
            };
            pieces.write_tokens(&tokens, out)?;
        }
        positions.map_or(Some(()), |out| pieces.write_positions(out))?;
        segments.map_or(Some(()), |out| pieces.write_segments(out))?;
        mask.map_or(Some(()), |out| pieces.write_mask(out))
    })
}

fn total_bytes(sizes: &[i64], width: usize) -> usize {
    let items = sizes
        .iter()
        .fold(0, |sum: i64, &size| sum.saturating_add(size));
    (items as usize).saturating_mul(width)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(best_fit, module)?)?;
    module.add_function(wrap_pyfunction!(place_pieces, module)?)?;
    module.add_function(wrap_pyfunction!(copy_runs, module)?)?;
    module.add_function(wrap_pyfunction!(write_packs, module)?)
}
