//! Blends each plane with a smoothed copy, as Pillow does.

use super::Shape;
use super::color::blend;
use crate::Simd;
use crate::simd::scratch;

/// The outermost pixels stay as they are.
pub fn sharpen(simd: Simd, colors: &mut [u8], shape: Shape, factor: f32, spare: &mut Vec<u8>) {
    let Shape { width, height, .. } = shape;
    if width < 3 || height < 3 {
        return;
    }
    let source = scratch(spare, shape.pixels());
    for plane in colors.chunks_exact_mut(shape.pixels()) {
        source.copy_from_slice(plane);
        let inner = &mut plane[width + 1..(height - 1) * width - 1];
        simd.run_widest(
            #[inline(always)]
            || sharpen_inner(source, width, factor, inner),
        );
        for start in (0..plane.len()).step_by(width) {
            plane[start] = source[start];
            plane[start + width - 1] = source[start + width - 1];
        }
    }
}

/// Treats the plane as one long row, which gives wrong values in the first and the last column.
#[inline(always)]
fn sharpen_inner(source: &[u8], width: usize, factor: f32, out: &mut [u8]) {
    let length = out.len();
    let row = |y: usize| [0, 1, 2].map(|x| &source[y * width + x..][..length]);
    let rows = [row(0), row(1), row(2)];
    for at in 0..length {
        let centre = rows[1][1][at];
        let mut sum = 4 * u16::from(centre) + 6;
        for neighbours in rows.as_flattened() {
            sum += u16::from(neighbours[at]);
        }
        out[at] = blend((sum / 13).into(), centre.into(), factor);
    }
}
