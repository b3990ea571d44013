//! Mixup and cutmix, in the memory of a batch.

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_image::policy::mixup::{Mixup, Shape, for_dtype};

use crate::image::simd;
use crate::support::without_gil;

/// Mixes each pair of a row of `front` and a row of `back`, as its key decides.
/// A row holds the bytes of one sample. Returns the share that each pair exchanged.
#[pyfunction]
fn mix_pairs<'py>(
    mut front: PyReadwriteArray2<'py, u8>,
    mut back: PyReadwriteArray2<'py, u8>,
    pairs: Vec<[usize; 2]>,
    keys: PyReadonlyArray1<'py, u64>,
    dtype: &str,
    shape: [usize; 4],
    options: [f64; 4],
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let py = keys.py();
    let mix_bytes = for_dtype(dtype).ok_or_else(|| PyValueError::new_err("an unknown dtype"))?;
    let ([planes, height, width, channels], [alpha, cutmix, probability, switch]) =
        (shape, options);
    let shape = Shape {
        planes,
        height,
        width,
        channels,
    };
    let mixup = Mixup {
        alpha,
        cutmix,
        probability,
        switch,
    };
    let size = front.shape()[1];
    let (front, back, keys) = (
        front.as_slice_mut()?,
        back.as_slice_mut()?,
        keys.as_slice()?,
    );
    let shares = without_gil(py, || {
        let simd = simd();
        let mix_pair = |(&[first, second], &key): (&[usize; 2], &u64)| {
            let mix = mixup.draw(key, shape);
            let first = &mut front[first * size..][..size];
            mix_bytes(&mix, simd, shape, first, &mut back[second * size..][..size]);
            mix.share(shape)
        };
        pairs.iter().zip(keys).map(mix_pair).collect()
    })?;
    Ok(PyArray1::from_vec(py, shares))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(mix_pairs, module)?)
}
