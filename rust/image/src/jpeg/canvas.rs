//! The decoded part of a picture, as one plane for each component, and its rows in RGB or grey.

use std::ops::Range;

use super::idct::{BLOCK, Block, Input, Shape};
use super::{Header, color};
use crate::resize::PAD;
use crate::simd::scratch;
use crate::{Rows, Simd, View};

/// Where a component's samples lie, and how they map to the picture's pixels.
struct Plane {
    /// Its blocks in an MCU.
    blocks: usize,
    start: usize,
    stride: usize,
    /// The samples that the whole picture has, and the first that the plane holds.
    size: (usize, usize),
    origin: (usize, usize),
    /// Whether there is one sample for every two pixels, across and down.
    halved: (bool, bool),
    /// Whether those are interpolated. libjpeg repeats the samples of very narrow pictures.
    smooth: bool,
}

/// What becomes of one block of every MCU.
struct Slot {
    factors: Block,
    shape: Shape,
    stride: usize,
    /// Its place for the first MCU, and the step to the next MCU across and down.
    start: usize,
    steps: (usize, usize),
}

#[derive(Default)]
pub struct Canvas {
    /// The MCUs that are held.
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    /// The MCUs in a row of the whole picture.
    pub across: usize,
    ycc: bool,
    grey: bool,
    planes: Vec<Plane>,
    slots: Vec<Slot>,
    samples: Vec<u8>,
    sums: Vec<u16>,
    upsampled: [Vec<u16>; 3],
    rgb: Vec<u8>,
}

impl Canvas {
    /// Makes room for `view` of the picture made `shrink` times smaller.
    pub fn prepare(&mut self, header: &Header, view: &View, shrink: usize, grey: bool) {
        let (mcu, grid, side) = (header.mcu(), header.grid(), 8 / shrink);
        // Interpolating a subsampled component takes a neighbour on either side.
        let cover = |span: Range<usize>, blocks: usize, mcus: usize| {
            let (margin, size) = (blocks - 1, blocks * side);
            span.start.saturating_sub(margin) / size..(span.end + margin).div_ceil(size).min(mcus)
        };
        self.columns = cover(view.x.span(), mcu.0, grid.0);
        self.rows = cover(view.y.span(), mcu.1, grid.1);
        (self.across, self.ycc, self.grey) = (grid.0, header.ycc, grey);
        self.planes.clear();
        self.slots.clear();
        let mut start = 0;
        for component in &header.components {
            let (shape, halved) = match (component.across < mcu.0, component.down < mcu.1) {
                // A larger transform does the upsampling, where there is one.
                (true, true) if shrink > 1 => (Shape(2 * side), (false, false)),
                halved => (Shape(side), halved),
            };
            let extent = (component.across * shape.0, component.down * shape.0);
            let stride = self.columns.len() * extent.0;
            let size = (
                header.width.div_ceil(shrink << u8::from(halved.0)),
                header.height.div_ceil(shrink << u8::from(halved.1)),
            );
            self.planes.push(Plane {
                blocks: component.across * component.down,
                start,
                stride,
                size,
                origin: (self.columns.start * extent.0, self.rows.start * extent.1),
                halved,
                smooth: !halved.0 || size.0 > 2,
            });
            let mut factors = [0; BLOCK];
            (0..64).for_each(|at| factors[usize::from(shape.place(at))] = component.factor(at));
            self.slots
                .extend((0..component.across * component.down).map(|block| Slot {
                    factors,
                    shape,
                    stride,
                    start: start
                        + (block / component.across * stride + block % component.across) * shape.0,
                    steps: (extent.0, extent.1 * stride),
                }));
            start += self.rows.len() * extent.1 * stride;
        }
        // Rows are read in whole vectors, which can reach past the last one.
        scratch(&mut self.samples, start + 4 * PAD);
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.slots.iter().map(|slot| slot.shape).collect()
    }

    /// Draws those that are wanted of the MCUs from `first` on, and zeroes the blocks.
    #[inline(always)]
    pub fn draw(
        &mut self,
        simd: Simd,
        first: usize,
        predictors: &mut [i16; 3],
        mut blocks: &mut [Block],
    ) {
        let size = self.slots.len();
        let mut slots = 0..0;
        for (plane, predictor) in self.planes.iter().zip(predictors) {
            slots = slots.end..slots.end + plane.blocks;
            let mut sum = *predictor;
            for blocks in blocks.chunks_exact_mut(size) {
                for block in &mut blocks[slots.clone()] {
                    sum = sum.wrapping_add(block[0]);
                    block[0] = sum;
                }
            }
            *predictor = sum;
        }
        let (mut row, mut column) = (first / self.across, first % self.across);
        while !blocks.is_empty() {
            let (end, wanted) = match column {
                _ if column < self.columns.start => (self.columns.start, false),
                _ if column < self.columns.end => (self.columns.end, self.rows.contains(&row)),
                _ => (self.across, false),
            };
            let (stretch, rest) = blocks.split_at_mut(blocks.len().min((end - column) * size));
            if wanted {
                for (index, slot) in self.slots.iter().enumerate() {
                    let at = slot.start
                        + (column - self.columns.start) * slot.steps.0
                        + (row - self.rows.start) * slot.steps.1;
                    let (blocks, out) = (&mut stretch[index..], &mut self.samples[at..]);
                    match slot.shape.0 {
                        8 => slot.draw::<8>(simd, blocks, size, out),
                        4 => slot.draw::<4>(simd, blocks, size, out),
                        2 => slot.draw::<2>(simd, blocks, size, out),
                        _ => slot.draw::<1>(simd, blocks, size, out),
                    }
                }
            } else {
                stretch.iter_mut().for_each(|block| block[..64].fill(0));
            }
            (blocks, column) = (rest, end);
            if column == self.across {
                (row, column) = (row + 1, 0);
            }
        }
    }

    pub fn memory(&self) -> usize {
        self.samples.len()
    }

    #[inline(always)]
    fn convert(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let length = columns.len().next_multiple_of(PAD);
        let mut rows = [&[][..]; 3];
        for ((row, plane), buffer) in rows.iter_mut().zip(&self.planes).zip(&mut self.upsampled) {
            let samples = &self.samples[plane.start..];
            *row = &match plane.halved {
                (false, false) => plane.from(samples, columns.start, y),
                _ => plane.upsample(samples, y, &columns, &mut self.sums, buffer),
            }[..length];
        }
        match (self.planes.len(), self.ycc, self.grey) {
            (1, ..) => out.copy_from_slice(rows[0]),
            (_, true, false) => color::to_rgb(simd, rows, out),
            (_, false, false) => {
                for (out, row) in out.chunks_mut(length).zip(rows) {
                    out.copy_from_slice(row);
                }
            }
            (_, true, true) => {
                let rgb = scratch(&mut self.rgb, 3 * length);
                color::to_rgb(simd, rows, rgb);
                color::to_grey([rgb, &rgb[length..], &rgb[2 * length..]], out);
            }
            (_, false, true) => color::to_grey(rows, out),
        }
    }
}

impl Slot {
    /// Draws every `every`-th of `blocks` in a row, and zeroes them. `SIDE` is that of the shape.
    #[inline(always)]
    fn draw<const SIDE: usize>(
        &self,
        simd: Simd,
        blocks: &mut [Block],
        every: usize,
        out: &mut [u8],
    ) {
        let (mut index, mut at, factors) = (0, 0, &self.factors);
        while let Some(block) = blocks.get_mut(index) {
            Shape(SIDE).transform(simd, Input { block, factors }, &mut out[at..], self.stride);
            block[..SIDE * SIDE].fill(0);
            (index, at) = (index + every, at + self.steps.0);
        }
    }
}

impl Plane {
    /// The samples from (x, y) on.
    #[inline(always)]
    fn from<'a>(&self, samples: &'a [u8], x: usize, y: usize) -> &'a [u8] {
        &samples[(y - self.origin.1) * self.stride + x - self.origin.0..]
    }

    /// The pixels of row `y` from the first of `columns` on, by libjpeg's "fancy" upsampling.
    #[inline(always)]
    fn upsample<'a>(
        &self,
        samples: &[u8],
        y: usize,
        columns: &Range<usize>,
        sums: &mut Vec<u16>,
        out: &'a mut Vec<u16>,
    ) -> &'a [u8] {
        let near = y >> u8::from(self.halved.1);
        let far = match (self.halved.1 && self.smooth, y % 2) {
            (false, _) => near,
            (true, 0) => near.saturating_sub(1),
            (true, _) => (near + 1).min(self.size.1 - 1),
        };
        let length = columns.len().next_multiple_of(PAD);
        let (sums, out) = (
            scratch(sums, length + 2 * PAD),
            scratch(out, length / 2 + PAD),
        );
        let rows = |x: usize| (self.from(samples, x, near), self.from(samples, x, far));
        if !self.halved.0 {
            let (near, far) = rows(columns.start);
            color::blend(near, far, &mut sums[..length]);
            let out = bytemuck::cast_slice_mut::<u16, u8>(out);
            for (level, &sum) in out.iter_mut().zip(&sums[..length]) {
                *level = ((sum + 1 + y as u16 % 2) >> 2) as u8;
            }
            return out;
        }
        // `sums[1]` is sample `first`. Past what is held or exists, the edge is repeated.
        let first = columns.start / 2;
        let count = (length / 2 + 1).next_multiple_of(PAD);
        let (near, far) = rows(first);
        color::blend(near, far, &mut sums[1..=count]);
        let sum = |x: usize| {
            let (near, far) = rows(x.clamp(self.origin.0, self.size.0 - 1));
            3 * u16::from(near[0]) + u16::from(far[0])
        };
        let end = columns.end.div_ceil(2);
        (sums[0], sums[end - first + 1]) = (sum(first.saturating_sub(1)), sum(end));
        if self.smooth {
            let biases = if self.halved.1 { [8, 7] } else { [4, 8] };
            color::widen(&sums[..count + 2], biases, out);
        } else {
            for (pair, sum) in out.iter_mut().zip(&sums[1..=2]) {
                *pair = sum / 4 * 0x0101;
            }
        }
        &bytemuck::cast_slice(out)[columns.start % 2..]
    }
}

impl Rows for Canvas {
    fn planes(&self) -> usize {
        if self.grey { 1 } else { self.planes.len() }
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        simd.run(
            #[inline(always)]
            || self.convert(simd, y, columns, out),
        )
    }
}
