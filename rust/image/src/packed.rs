//! Converts rows whose channels are interleaved to the planes that the resizer reads.

use std::ops::Range;

use crate::{RowSource, Simd};

/// Colour pixels in memory, each followed by a fourth byte that is ignored.
#[derive(Default)]
pub struct Padded<Bytes> {
    pub pixels: Bytes,
    pub width: usize,
    /// Whether the colours are converted to one grey plane.
    pub grey: bool,
}

impl<Bytes: AsRef<[u8]>> RowSource for Padded<Bytes> {
    fn planes(&self) -> usize {
        if self.grey { 1 } else { 3 }
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let row = &self.pixels.as_ref().as_chunks::<4>().0[y * self.width..][columns];
        split(simd, row.as_flattened(), 4, self.planes(), out);
    }
}

/// Writes one or three planes of `row`, each to the start of an equal part of `out`.
///
/// A pixel has `step` bytes: one of grey or three of colour, and perhaps another that is ignored.
/// If `planes` is 1, colour is converted to grey.
pub(crate) fn split(simd: Simd, row: &[u8], step: usize, planes: usize, out: &mut [u8]) {
    simd.run(
        #[inline(always)]
        || match (step, planes) {
            (1, _) => out[..row.len()].copy_from_slice(row),
            (2, _) => map_pixels(row, out, |&[grey, _]| grey),
            (3, 1) => map_pixels(row, out, |&colour| luma(colour) as u8),
            (_, 1) => map_pixels(row, out, |&[r, g, b, _]| luma([r, g, b]) as u8),
            (3, _) => split_colours::<3>(row, out),
            _ => split_colours::<4>(row, out),
        },
    )
}

/// The luma of ITU-R 601, from 0 to 255, with Pillow's arithmetic.
#[inline(always)]
pub(crate) fn luma(pixel: [u8; 3]) -> i32 {
    let [red, green, blue] = pixel.map(i32::from);
    // The weights are 19595, 38470 and 7471. In this form, the factors fit in 16 bits.
    green + ((19595 * (red - green) + 7471 * (blue - green) + 0x8000) >> 16)
}

#[inline(always)]
fn map_pixels<const STEP: usize>(row: &[u8], out: &mut [u8], level: impl Fn(&[u8; STEP]) -> u8) {
    for (sample, pixel) in out.iter_mut().zip(row.as_chunks().0) {
        *sample = level(pixel);
    }
}

#[inline(always)]
fn split_colours<const STEP: usize>(row: &[u8], out: &mut [u8]) {
    let (red, rest) = out.split_at_mut(out.len() / 3);
    let (green, blue) = rest.split_at_mut(red.len());
    let outputs = red.iter_mut().zip(green).zip(blue);
    for (((red, green), blue), pixel) in outputs.zip(row.as_chunks::<STEP>().0) {
        (*red, *green, *blue) = (pixel[0], pixel[1], pixel[2]);
    }
}

/// Returns the first `length` bytes of a reused buffer, whose content is not kept.
///
/// New memory is not touched, so a file that overstates its size costs only address space.
pub(crate) fn picture_buffer(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        *buffer = vec![0; length];
    }
    &mut buffer[..length]
}
