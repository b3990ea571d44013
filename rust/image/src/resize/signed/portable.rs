//! The kernels for any processor. The horizontal one also takes strong reductions on x86.

use std::array::from_fn;

use bytemuck::{cast, cast_ref, cast_slice_mut};
use wide::{i16x8, i32x4, i32x8, u8x16};

use super::{BITS, Block, GROUP, Group, HALF, LANES, Lines, ROWS, RowPair, taps::Taps};

/// Taps with each output's weights in consecutive vectors.
pub struct Filter<'a> {
    firsts: &'a [u32],
    vectors: usize,
    weights: Vec<i16x8>,
}

impl<'a> Filter<'a> {
    pub fn new(taps: &'a Taps) -> Self {
        let (firsts, vectors) = (&taps.firsts[..], taps.pairs.div_ceil(4));
        let mut weights = vec![i16x8::ZERO; firsts.len() * vectors];
        for (x, weights) in weights.chunks_mut(vectors).enumerate() {
            for (pair, block) in cast_slice_mut(weights)
                .iter_mut()
                .zip(taps.blocks(x / LANES))
            {
                *pair = block.0[x % LANES];
            }
        }
        Self {
            firsts,
            vectors,
            weights,
        }
    }
}

pub fn horizontal(filter: &Filter, lines: &Lines, [upper, lower]: [&mut [Block]; 2]) {
    let blocks = filter.firsts.len() / LANES;
    for plane in 0..lines.planes {
        let (lines, part) = (lines.of_plane(plane), plane * blocks..(plane + 1) * blocks);
        let out = [&mut upper[part.clone()], &mut lower[part]];
        match filter.vectors {
            1 => dot_products(filter, 1, lines, out),
            2 => dot_products(filter, 2, lines, out),
            3 => dot_products(filter, 3, lines, out),
            vectors => dot_products(filter, vectors, lines, out),
        }
    }
}

#[inline(always)]
fn dot_products(filter: &Filter, vectors: usize, lines: [&[u8]; ROWS], out: [&mut [Block]; 2]) {
    // Returns one output's sum for each line.
    let sums = |first: u32, weights: &[i16x8]| {
        let mut sums = [i32x4::ZERO; ROWS];
        for (sum, line) in sums.iter_mut().zip(lines) {
            let samples = line[first as usize..][..8 * vectors].as_chunks::<8>().0;
            for (&samples, &weights) in samples.iter().zip(weights) {
                *sum += i16x8::from_u8x16_low(cast([samples, [0; 8]])).dot(weights);
            }
        }
        let [a, b, c, d] = i32x4::transpose(sums);
        a + b + c + d + HALF
    };
    let [upper, lower] = out.map(cast_slice_mut::<_, [[i16; 2]; 2]>);
    let taps = (filter.firsts.as_chunks().0.iter()).zip(filter.weights.chunks_exact(2 * vectors));
    for ((upper, lower), (&[left, right], weights)) in upper.iter_mut().zip(lower).zip(taps) {
        let levels = levels([
            sums(left, &weights[..vectors]),
            sums(right, &weights[vectors..]),
        ]);
        let [a, b, c, d]: [[i16; 2]; 4] = cast(levels.max(i16x8::ZERO).min(i16x8::splat(255)));
        (*upper, *lower) = ([a, c], [b, d]);
    }
}

pub fn vertical(ring: &[Group], rows: &[RowPair], out: &mut [[u8; GROUP * LANES]]) {
    // Half of a group's sums fit in the registers.
    let halves = out.as_flattened_mut().as_chunks_mut::<{ 2 * LANES }>().0;
    for (index, out) in halves.iter_mut().enumerate() {
        let mut sums = [i32x4::splat(HALF); 8];
        for &(start, weights) in rows {
            let weights = cast(i32x4::splat(cast(weights)));
            let blocks = &ring[start + index / 2][index % 2 * 2..][..2];
            for (at, sum) in sums.iter_mut().enumerate() {
                *sum += cast_ref::<_, [i16x8; 4]>(&blocks[at / 4])[at % 4].dot(weights);
            }
        }
        let words: [i16x8; 4] = from_fn(|at| levels([sums[2 * at], sums[2 * at + 1]]));
        *out = cast([0, 2].map(|at| u8x16::narrow_i16x8(words[at], words[at + 1])));
    }
}

#[inline(always)]
fn levels([low, high]: [i32x4; 2]) -> i16x8 {
    i16x8::from_i32x8_saturate(cast::<_, i32x8>([low >> BITS, high >> BITS]))
}
