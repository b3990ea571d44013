//! Reverses PNG's row filters, 15 rows at a time.
//!
//! A filter predicts each byte from the pixels to its left, above it and above its left, so a row
//! cannot be restored in parallel. Several rows can, if each lags one pixel behind the row above
//! it. The rows are copied with that lag and transposed, so that each has one lane of a vector.
//! Lane 0 holds the row above them, which is already restored.

use std::array::from_fn;

use wide::u8x16;

use crate::Simd;
use crate::simd::scratch;

const LANES: usize = 16;

// The filter types. A row starts with one.
const NONE: u8 = 0;
const SUB: u8 = 1;
const UP: u8 = 2;
const AVERAGE: u8 = 3;
pub const PAETH: u8 = 4;

/// Restores, in place, the first `length` bytes after the filter type of each row.
///
/// Rows lie `stride` apart, and a pixel has `step` bytes, from 1 to 4. The first row is not
/// restored: it must hold the zeros that PNG assumes above the picture.
pub fn unfilter(
    simd: Simd,
    rows: &mut [u8],
    stride: usize,
    length: usize,
    step: usize,
    buffer: &mut Vec<u8>,
) {
    for top in (0..rows.len() - stride).step_by((LANES - 1) * stride) {
        let end = rows.len().min(top + LANES * stride);
        let band = &mut rows[top..end];
        let mut filters = [NONE; LANES];
        for (filter, row) in filters.iter_mut().zip(band.chunks(stride)).skip(1) {
            *filter = row[0];
        }
        let is_vertical = filters.iter().all(|&filter| matches!(filter, NONE | UP));
        simd.run(
            #[inline(always)]
            || match step {
                _ if is_vertical => restore_vertical(band, stride, length),
                1 => restore::<1>(band, stride, length, filters, buffer),
                2 => restore::<2>(band, stride, length, filters, buffer),
                3 => restore::<3>(band, stride, length, filters, buffer),
                _ => restore::<4>(band, stride, length, filters, buffer),
            },
        );
    }
}

/// Restores rows that do not depend on the pixel to the left, as is usual in masks.
#[inline(always)]
fn restore_vertical(band: &mut [u8], stride: usize, length: usize) {
    let (mut above, rest) = band.split_at_mut(stride);
    for row in rest.chunks_mut(stride) {
        if row[0] == UP {
            for (byte, above) in row[1..=length].iter_mut().zip(&above[1..]) {
                *byte = byte.wrapping_add(*above);
            }
        }
        above = row;
    }
}

#[inline(always)]
fn restore<const STEP: usize>(
    band: &mut [u8],
    stride: usize,
    length: usize,
    filters: [u8; LANES],
    buffer: &mut Vec<u8>,
) {
    let span = (length + (LANES - 1) * STEP).next_multiple_of(LANES * STEP);
    let lagged = scratch(buffer, LANES * span);
    // What lies after a row, or in an unused lane, affects no byte of the picture.
    for (lane, (copy, row)) in lagged.chunks_mut(span).zip(band.chunks(stride)).enumerate() {
        copy[..lane * STEP].fill(0);
        copy[lane * STEP..][..length].copy_from_slice(&row[1..=length]);
    }
    let predictor = Predictor::new(filters);
    let (mut left, mut corner) = ([u8x16::ZERO; STEP], [u8x16::ZERO; STEP]);
    let (vectors, across) = (lagged.as_chunks_mut::<LANES>().0, span / LANES);
    let mut tiles = [[u8x16::ZERO; LANES]; STEP];
    for start in (0..across).step_by(STEP) {
        for (column, tile) in (start..).zip(&mut tiles) {
            for (lane, vector) in tile.iter_mut().enumerate() {
                *vector = u8x16::new(vectors[lane * across + column]);
            }
            *tile = transpose(*tile);
        }
        for pixel in tiles.as_flattened_mut().as_chunks_mut::<STEP>().0 {
            for channel in 0..STEP {
                let above = to_next_lane(left[channel]);
                pixel[channel] += predictor.predict(left[channel], above, corner[channel]);
                (left[channel], corner[channel]) = (pixel[channel], above);
            }
        }
        for (column, tile) in (start..).zip(&tiles) {
            for (lane, vector) in transpose(*tile).iter().enumerate() {
                vectors[lane * across + column] = vector.to_array();
            }
        }
    }
    let copies = lagged.chunks(span).zip(band.chunks_mut(stride));
    for (lane, (copy, row)) in copies.enumerate().skip(1) {
        row[1..=length].copy_from_slice(&copy[lane * STEP..][..length]);
    }
}

/// Masks that say which neighbours each lane's filter reads.
struct Predictor {
    left: u8x16,
    above: u8x16,
    corner: u8x16,
    average: u8x16,
}

impl Predictor {
    #[inline(always)]
    fn new(filters: [u8; LANES]) -> Self {
        let is = |filter| u8x16::new(filters).simd_eq(u8x16::splat(filter));
        Self {
            left: is(SUB) | is(PAETH),
            above: is(UP) | is(PAETH),
            corner: is(PAETH),
            average: is(AVERAGE),
        }
    }

    /// None, Sub and Up equal Paeth with zeros in place of the neighbours that they do not read.
    #[inline(always)]
    fn predict(&self, left: u8x16, above: u8x16, corner: u8x16) -> u8x16 {
        let average = (left & above) + ((left ^ above) >> 1);
        (average & self.average) + paeth(left & self.left, above & self.above, corner & self.corner)
    }
}

/// Returns the neighbour nearest to `left + above - corner`, without leaving 8 bits.
///
/// That is the lower of `left` and `above` if `corner` is at least twice as far above it as below
/// the higher one. It is the higher one in the opposite case, and otherwise `corner`.
#[inline(always)]
fn paeth(left: u8x16, above: u8x16, corner: u8x16) -> u8x16 {
    let down = corner.saturating_sub(left.min(above));
    let up = left.max(above).saturating_sub(corner);
    let if_twice = |far: u8x16, near: u8x16| far & far.max(near.saturating_add(near)).simd_eq(far);
    corner - if_twice(down, up) + if_twice(up, down)
}

#[inline(always)]
fn to_next_lane(vector: u8x16) -> u8x16 {
    let lanes = vector.to_array();
    u8x16::new(from_fn(|lane| if lane == 0 { 0 } else { lanes[lane - 1] }))
}

/// `wide`'s own transposition moves one byte at a time.
#[inline(always)]
fn transpose(mut tile: [u8x16; LANES]) -> [u8x16; LANES] {
    for _ in 0..LANES.ilog2() {
        let before = tile;
        for index in 0..LANES / 2 {
            let (first, second) = (before[index], before[index + LANES / 2]);
            tile[2 * index] = u8x16::unpack_low(first, second);
            tile[2 * index + 1] = u8x16::unpack_high(first, second);
        }
    }
    tile
}
