//! The images that the resizer reads.

use std::ops::Range;

use crate::Simd;

/// An image whose rows can be read on demand, as 8-bit planes.
pub trait RowSource {
    fn planes(&self) -> usize;

    /// Reads `columns` of row `y`. `out` is divided into `planes` equal parts, and each plane is
    /// written to the start of its part. The padding after it, up to a multiple of 32 bytes, may be
    /// overwritten.
    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]);
}

/// Pixels in memory, channels last.
pub struct Interleaved<'a> {
    pub pixels: &'a [u8],
    pub width: usize,
    pub channels: usize,
}

impl RowSource for Interleaved<'_> {
    fn planes(&self) -> usize {
        self.channels
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let channels = self.channels;
        let row = &self.pixels[y * self.width * channels..];
        let row = &row[columns.start * channels..columns.end * channels];
        simd.run(
            #[inline(always)]
            || {
                for (channel, plane) in out.chunks_mut(out.len() / channels).enumerate() {
                    match (channels, channel) {
                        (1, _) => plane[..row.len()].copy_from_slice(row),
                        (3, 0) => extract_channel(row, 3, 0, plane),
                        (3, 1) => extract_channel(row, 3, 1, plane),
                        (3, 2) => extract_channel(row, 3, 2, plane),
                        _ => extract_channel(row, channels, channel, plane),
                    }
                }
            },
        )
    }
}

#[inline(always)]
fn extract_channel(row: &[u8], channels: usize, channel: usize, plane: &mut [u8]) {
    for (sample, pixel) in plane.iter_mut().zip(row.chunks_exact(channels)) {
        *sample = pixel[channel];
    }
}
