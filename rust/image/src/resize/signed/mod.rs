//! Resizing with the filters that have negative weights: bicubic and Lanczos.
//!
//! Such filters overshoot, so it matters where samples are clipped. As in Pillow, the horizontal
//! pass comes first, and its results are rounded and clipped to 8 bits. Sums are exact integers, so
//! every kernel gives the same bytes.
//!
//! Both passes multiply two neighbouring samples by two weights in one instruction. For this, the
//! horizontal pass interleaves its results for each pair of rows.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod taps;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{Emit, PAD, RowSource};
use crate::simd::scratch;
use crate::{Simd, View};
use taps::Taps;

/// The number of fractional bits in a weight.
const BITS: u32 = 14;
/// The initial value of a sum, which makes the final shift round to the nearest level.
const HALF: i32 = 1 << (BITS - 1);
/// The number of outputs in a `Block`.
const LANES: usize = 16;
/// The horizontal pass filters this many rows at once, so that they share the loads of weights.
const ROWS: usize = 4;
/// The vertical pass produces this many blocks at once.
const GROUP: usize = 4;
/// A kernel may load this many bytes beyond the last tap.
const OVERRUN: usize = 64;

/// A pair of samples, or a pair of weights, for each of `LANES` outputs.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct Block([[i16; 2]; LANES]);

type Group = [Block; GROUP];

/// A pair of rows in the ring, given by its first group, and their weights.
type RowPair = (usize, [i16; 2]);

/// `ROWS` source rows, whose planes lie `stride` apart.
struct Lines<'a> {
    bytes: &'a mut [u8],
    planes: usize,
    stride: usize,
}

impl Lines<'_> {
    /// Returns one plane of each row. All are equally long, and run on into what follows them, so
    /// that a kernel can load beyond the last tap. Those bytes have no weight.
    #[inline(always)]
    fn of_plane(&self, plane: usize) -> [&[u8]; ROWS] {
        let (bytes, row) = (
            &self.bytes[plane * self.stride..],
            self.planes * self.stride,
        );
        let length = bytes.len() - 3 * row;
        [
            &bytes[..length],
            &bytes[row..][..length],
            &bytes[2 * row..][..length],
            &bytes[3 * row..][..length],
        ]
    }
}

/// The horizontal taps, arranged for the fastest kernel that can apply them.
enum Horizontal<'a> {
    Portable(portable::Filter<'a>),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Filter<'a>),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Filter<'a>),
}

impl<'a> Horizontal<'a> {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn new(simd: Simd, taps: &'a Taps) -> Self {
        #[cfg(target_arch = "x86_64")]
        if simd.avx512()
            && let Some(filter) = avx512::arrange(taps)
        {
            return Self::Avx512(filter);
        }
        #[cfg(target_arch = "x86_64")]
        if simd.avx2()
            && let Some(filter) = avx2::arrange(taps)
        {
            return Self::Avx2(filter);
        }
        Self::Portable(portable::Filter::new(taps))
    }

    /// Filters `lines` into two interleaved pairs of rows.
    fn apply(&self, lines: &Lines, out: [&mut [Block]; 2]) {
        match self {
            Self::Portable(filter) => portable::horizontal(filter, lines, out),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `new` chooses this variant only if the processor has AVX2.
            Self::Avx2(filter) => unsafe { avx2::horizontal(filter, lines, out) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `new` chooses this variant only if the processor has AVX-512.
            Self::Avx512(filter) => unsafe { avx512::horizontal(filter, lines, out) },
        }
    }
}

/// Writes the weighted sum of `rows` to `out`.
fn apply_vertical(simd: Simd, ring: &[Group], rows: &[RowPair], out: &mut [u8]) {
    let out = out.as_chunks_mut().0;
    #[cfg(target_arch = "x86_64")]
    if simd.avx512() {
        // SAFETY: `Simd` enables AVX-512 only after detecting it.
        return unsafe { avx512::vertical(ring, rows, out) };
    }
    crate::simd::dispatch!(simd, vertical(ring, rows, out))
}

#[derive(Default)]
pub struct Signed {
    vertical: Taps,
    horizontal: Taps,
    lines: Vec<Block>,
    ring: Vec<Group>,
    out: Vec<Block>,
}

impl Signed {
    /// Whether the weights can resolve the filter. Beyond this scale, each is less than one unit.
    pub fn suits(view: &View) -> bool {
        view.x.scale().max(view.y.scale()) <= f64::from(1 << BITS)
    }

    pub fn memory_usage(&self) -> usize {
        self.vertical.memory_usage()
            + self.horizontal.memory_usage()
            + size_of_val(&self.lines[..])
            + size_of_val(&self.ring[..])
            + size_of_val(&self.out[..])
    }

    pub fn resize(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        simd.run_widest(
            #[inline(always)]
            || {
                self.horizontal.fill(&view.x, view.x.reversed, 1);
                self.vertical.fill(&view.y, false, 2);
            },
        );
        let (vertical, horizontal) = (&self.vertical, Horizontal::new(simd, &self.horizontal));
        let (columns, rows, planes) = (view.x.span(), view.y.span(), source.planes());
        let stride = columns.len().next_multiple_of(PAD);
        let length = ROWS * planes * stride + 2 * self.horizontal.pairs + OVERRUN;
        let lines = Lines {
            bytes: aligned_scratch(&mut self.lines, length),
            planes,
            stride,
        };
        // A slot of the ring holds all planes of a pair of rows.
        let blocks = view.x.size.div_ceil(LANES);
        let slot = (planes * blocks).div_ceil(GROUP);
        let slots = (vertical.pairs + 1).next_multiple_of(2);
        let ring = scratch(&mut self.ring, slots * slot);
        let out = aligned_scratch(&mut self.out, slot * GROUP * LANES);
        let following = |at: usize| {
            if at + slot < slots * slot {
                at + slot
            } else {
                0
            }
        };
        let mut pairs = vec![RowPair::default(); vertical.pairs];
        let (mut next_row, mut newest, mut first_row, mut oldest) = (0, 0, 0, 0);
        for y in 0..view.y.size {
            let first = vertical.firsts[y] as usize;
            while next_row < rows.len().min(first + 2 * vertical.pairs) {
                for (index, y) in (rows.start + next_row..rows.end).take(ROWS).enumerate() {
                    let line = &mut lines.bytes[index * planes * stride..][..planes * stride];
                    source.read(simd, y, columns.clone(), line);
                }
                let (upper, lower) = ring[newest..].split_at_mut(slot);
                horizontal.apply(&lines, [upper.as_flattened_mut(), lower.as_flattened_mut()]);
                (next_row, newest) = (next_row + ROWS, following(newest + slot));
            }
            while first_row < first {
                (first_row, oldest) = (first_row + 2, following(oldest));
            }
            let mut at = oldest;
            for (pair, weights) in pairs.iter_mut().zip(vertical.blocks(y / LANES)) {
                (*pair, at) = ((at, weights.0[y % LANES]), following(at));
            }
            apply_vertical(simd, ring, &pairs, out);
            emit(y, out, blocks * LANES);
        }
    }
}

/// Returns reused bytes that start at a cache line.
fn aligned_scratch(buffer: &mut Vec<Block>, length: usize) -> &mut [u8] {
    &mut cast_slice_mut(scratch(buffer, length.div_ceil(size_of::<Block>())))[..length]
}
