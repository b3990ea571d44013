//! A decoder for ordinary PNG files. Its output matches Pillow's.
//!
//! The data is always inflated to its end and its checksum compared, so damage is found whatever
//! the crop. The filters are reversed only as far down and right as the crop reaches.

mod header;
mod unfilter;

use std::ops::Range;

use crate::file::{DecodeError, Need};
use crate::packed::{luma, picture_buffer, split};
use crate::{RowSource, Simd};
pub use header::Header;
use unfilter::{PAETH, unfilter};

/// Deflate expands a byte to at most this many.
const MAX_EXPANSION: usize = 1032;

/// Holds the working memory, which is reused from image to image.
#[derive(Default)]
pub struct Decoder {
    compressed: Vec<u8>,
    lagged_rows: Vec<u8>,
    picture: Picture,
}

impl Decoder {
    /// Returns the needed pixels, and their reduction, which is always 1. Alpha is dropped.
    ///
    /// Every failure is [`DecodeError::Unsupported`], because Pillow tolerates some damage.
    pub fn decode(
        &mut self,
        simd: Simd,
        header: &Header,
        need: &Need,
    ) -> Result<(&mut dyn RowSource, usize), DecodeError> {
        let row_bytes = |columns: usize| (columns * header.samples * header.bits).div_ceil(8);
        let (stride, step) = (1 + row_bytes(header.width), header.samples);
        let size = stride * header.height;
        self.compressed.clear();
        header.data().for_each(|part| self.compressed.extend(part));
        if size / MAX_EXPANSION > self.compressed.len() {
            return Err(DecodeError::Unsupported);
        }
        let rows = picture_buffer(&mut self.picture.rows, stride + size);
        let (zeros, filtered) = rows.split_at_mut(stride);
        zeros.fill(0);
        let inflated = libdeflater::Decompressor::new().zlib_decompress(&self.compressed, filtered);
        if inflated != Ok(size) || filtered.chunks(stride).any(|row| row[0] > PAETH) {
            return Err(DecodeError::Unsupported);
        }
        let (rows, length) = (
            &mut rows[..stride * (1 + need.rows.end)],
            row_bytes(need.columns.end),
        );
        unfilter(simd, rows, stride, length, step, &mut self.lagged_rows);
        self.picture.describe(header, stride, need.grey);
        Ok((&mut self.picture, 1))
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.compressed.capacity() + self.lagged_rows.len() + self.picture.rows.len()
    }
}

/// Rows in the file's layout.
#[derive(Default)]
struct Picture {
    /// A row of zeros, then the picture's rows. Each starts with its filter type.
    rows: Vec<u8>,
    stride: usize,
    bits: usize,
    samples: usize,
    planes: usize,
    /// Each plane's level for each stored value. It is empty if the values are the levels.
    tables: Vec<[u8; 256]>,
}

impl Picture {
    fn describe(&mut self, header: &Header, stride: usize, grey: bool) {
        let has_colour = header.samples >= 3 || header.palette.is_some();
        self.planes = if has_colour && !grey { 3 } else { 1 };
        (self.stride, self.bits, self.samples) = (stride, header.bits, header.samples);
        self.tables.clear();
        if let Some(palette) = header.palette {
            // An index beyond the palette is black.
            self.tables.resize(self.planes, [0; 256]);
            for (plane, table) in self.tables.iter_mut().enumerate() {
                for (level, &colour) in table.iter_mut().zip(palette) {
                    *level = if grey {
                        luma(colour) as u8
                    } else {
                        colour[plane]
                    };
                }
            }
        } else if header.bits < 8 {
            let scale = match header.is_indexed {
                true => 1,
                false => 255 / ((1 << header.bits) - 1),
            };
            let levels = std::array::from_fn(|value| (value * scale) as u8);
            self.tables.push(levels);
        }
    }
}

impl RowSource for Picture {
    fn planes(&self) -> usize {
        self.planes
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let (row, step) = (&self.rows[(y + 1) * self.stride + 1..], self.samples);
        if self.tables.is_empty() {
            let row = &row[columns.start * step..columns.end * step];
            return split(simd, row, step, self.planes, out);
        }
        for (plane, table) in out.chunks_mut(out.len() / self.planes).zip(&self.tables) {
            match self.bits {
                1 => look_up::<1>(row, columns.clone(), table, plane),
                2 => look_up::<2>(row, columns.clone(), table, plane),
                4 => look_up::<4>(row, columns.clone(), table, plane),
                _ => look_up::<8>(row, columns.clone(), table, plane),
            }
        }
    }
}

/// Writes the level of each value of `BITS` bits. A byte's first value is in its high bits.
fn look_up<const BITS: usize>(
    row: &[u8],
    columns: Range<usize>,
    table: &[u8; 256],
    out: &mut [u8],
) {
    for (level, x) in out.iter_mut().zip(columns) {
        let value = (row[x * BITS / 8] << (x * BITS % 8)) >> (8 - BITS);
        *level = table[usize::from(value)];
    }
}
