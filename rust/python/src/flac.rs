use numpy::{PyReadonlyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use stoker_core::flac::{self, Stream};

use crate::support::detached;

/// Fills `out` (channels, samples). Returns `None`, or the first sample that is damaged.
#[pyfunction]
fn decode_flac(
    py: Python<'_>,
    frames: PyReadonlyArray1<'_, u8>,
    depth: u32,
    block: u16,
    start: u64,
    mut out: PyReadwriteArray2<'_, f32>,
) -> PyResult<Option<u64>> {
    let stream = Stream {
        channels: out.shape()[0],
        depth,
        block: block.into(),
    };
    let (frames, out) = (frames.as_slice()?, out.as_slice_mut()?);
    Ok(detached(py, || flac::decode(frames, stream, start, out))?.err())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(decode_flac, module)?)
}
