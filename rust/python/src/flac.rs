//! FLAC decoding.

use numpy::{PyReadonlyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use stoker_core::flac::{self, StreamInfo};

use crate::support::without_gil;

/// Fills `out`, of shape (channels, samples). Returns `None`, or the first sample that could not be
/// decoded.
#[pyfunction]
fn decode_flac(
    py: Python<'_>,
    frames: PyReadonlyArray1<'_, u8>,
    depth: u32,
    block: u16,
    start: u64,
    mut out: PyReadwriteArray2<'_, f32>,
) -> PyResult<Option<u64>> {
    let stream = StreamInfo {
        channels: out.shape()[0],
        depth,
        block: block.into(),
    };
    let (frames, out) = (frames.as_slice()?, out.as_slice_mut()?);
    Ok(without_gil(py, || flac::decode(frames, stream, start, out))?.err())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(decode_flac, module)?)
}
