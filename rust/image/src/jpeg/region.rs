//! The decoded region of an image. It stores one plane of samples for each component, and converts
//! rows to RGB or grey on demand.

use std::ops::Range;

use super::idct::{BLOCK_LEN, Block, IdctInput, IdctSize};
use super::{Header, color};
use crate::file::Need;
use crate::resize::PAD;
use crate::simd::scratch;
use crate::{RowSource, Simd};

/// The location of one component's samples in the buffer, and their mapping to the image's pixels.
struct Plane {
    /// The number of blocks that this component has in an MCU.
    blocks: usize,
    idct_size: IdctSize,
    start: usize,
    stride: usize,
    /// The component's width and height in the whole image, in samples.
    size: (usize, usize),
    /// The coordinates of the first sample that the plane holds.
    origin: (usize, usize),
    /// Whether the component has half the resolution, horizontally and vertically.
    subsampled: (bool, bool),
    /// Whether upsampling interpolates. libjpeg replicates samples instead in very narrow images.
    fancy_upsampling: bool,
}

/// How one block of each MCU is dequantised and transformed, and where its samples are stored.
struct BlockLayout {
    quant_table: Block,
    idct_size: IdctSize,
    stride: usize,
    /// The block's offset in the sample buffer for the region's first MCU.
    start: usize,
    /// The change in that offset from one MCU to the next, horizontally and vertically.
    steps: (usize, usize),
}

#[derive(Default)]
pub struct Region {
    /// The columns and rows of MCUs that the region covers.
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    /// The number of MCUs in a row of the whole image.
    pub across: usize,
    is_ycbcr: bool,
    grey: bool,
    planes: Vec<Plane>,
    block_layouts: Vec<BlockLayout>,
    samples: Vec<u8>,
    sums: Vec<u16>,
    upsampled: [Vec<u16>; 3],
    rgb: Vec<u8>,
}

impl Region {
    /// Sets the region up to cover `need`, and returns the factor by which it is scaled down.
    pub fn prepare(&mut self, header: &Header, need: &Need) -> usize {
        let (scale_denom, grey) = (need.max_denom, need.grey);
        let (columns, rows) = need.reduced(scale_denom);
        let (mcu_blocks, mcu_counts, side) =
            (header.mcu_blocks(), header.mcu_counts(), 8 / scale_denom);
        // Interpolating a subsampled component needs one neighbour on each side.
        let cover = |span: Range<usize>, blocks: usize, mcus: usize| {
            let (margin, size) = (blocks - 1, blocks * side);
            span.start.saturating_sub(margin) / size..(span.end + margin).div_ceil(size).min(mcus)
        };
        self.columns = cover(columns, mcu_blocks.0, mcu_counts.0);
        self.rows = cover(rows, mcu_blocks.1, mcu_counts.1);
        (self.across, self.is_ycbcr, self.grey) = (mcu_counts.0, header.is_ycbcr, grey);
        self.planes.clear();
        self.block_layouts.clear();
        let mut start = 0;
        for component in &header.components {
            let (idct_size, subsampled) = match (
                component.across < mcu_blocks.0,
                component.down < mcu_blocks.1,
            ) {
                // When the image is scaled down, an inverse DCT of twice the size does the
                // upsampling.
                (true, true) if scale_denom > 1 => (IdctSize(2 * side), (false, false)),
                subsampled => (IdctSize(side), subsampled),
            };
            let extent = (component.across * idct_size.0, component.down * idct_size.0);
            let stride = self.columns.len() * extent.0;
            let size = (
                header.width.div_ceil(scale_denom << u8::from(subsampled.0)),
                header
                    .height
                    .div_ceil(scale_denom << u8::from(subsampled.1)),
            );
            self.planes.push(Plane {
                blocks: component.across * component.down,
                idct_size,
                start,
                stride,
                size,
                origin: (self.columns.start * extent.0, self.rows.start * extent.1),
                subsampled,
                fancy_upsampling: !subsampled.0 || size.0 > 2,
            });
            let mut quant_table = [0; BLOCK_LEN];
            (0..64).for_each(|at| {
                quant_table[usize::from(idct_size.storage_index(at))] = component.quant_value(at)
            });
            self.block_layouts
                .extend(
                    (0..component.across * component.down).map(|block| BlockLayout {
                        quant_table,
                        idct_size,
                        stride,
                        start: start
                            + (block / component.across * stride + block % component.across)
                                * idct_size.0,
                        steps: (extent.0, extent.1 * stride),
                    }),
                );
            start += self.rows.len() * extent.1 * stride;
        }
        // Rows are read in whole vectors, which can extend past the end of the last row.
        scratch(&mut self.samples, start + 4 * PAD);
        scale_denom
    }

    /// Returns the transform size for each component.
    pub fn plane_idct_sizes(&self) -> impl Iterator<Item = IdctSize> {
        self.planes.iter().map(|plane| plane.idct_size)
    }

    /// Returns the transform size for each block of an MCU.
    pub fn idct_sizes(&self) -> Vec<IdctSize> {
        self.block_layouts
            .iter()
            .map(|layout| layout.idct_size)
            .collect()
    }

    /// Takes consecutive MCUs, starting at MCU `first`, and stores the samples of those inside the
    /// region. Updates the DC predictors and zeroes all the blocks.
    #[inline(always)]
    pub fn write_blocks(
        &mut self,
        simd: Simd,
        first: usize,
        predictors: &mut [i16; 3],
        mut blocks: &mut [Block],
    ) {
        let blocks_per_mcu = self.block_layouts.len();
        // Turn the DC differences into DC values.
        let mut plane_blocks = 0..0;
        for (plane, predictor) in self.planes.iter().zip(predictors) {
            plane_blocks = plane_blocks.end..plane_blocks.end + plane.blocks;
            let mut sum = *predictor;
            for blocks in blocks.chunks_exact_mut(blocks_per_mcu) {
                for block in &mut blocks[plane_blocks.clone()] {
                    sum = sum.wrapping_add(block[0]);
                    block[0] = sum;
                }
            }
            *predictor = sum;
        }
        let (mut row, mut column) = (first / self.across, first % self.across);
        while !blocks.is_empty() {
            let (end_column, needed) = match column {
                _ if column < self.columns.start => (self.columns.start, false),
                _ if column < self.columns.end => (self.columns.end, self.rows.contains(&row)),
                _ => (self.across, false),
            };
            let (segment, rest) =
                blocks.split_at_mut(blocks.len().min((end_column - column) * blocks_per_mcu));
            if needed {
                for (index, layout) in self.block_layouts.iter().enumerate() {
                    let at = layout.start
                        + (column - self.columns.start) * layout.steps.0
                        + (row - self.rows.start) * layout.steps.1;
                    let (blocks, out) = (&mut segment[index..], &mut self.samples[at..]);
                    layout.write(simd, blocks, blocks_per_mcu, out);
                }
            } else {
                segment.iter_mut().for_each(|block| block[..64].fill(0));
            }
            (blocks, column) = (rest, end_column);
            if column == self.across {
                (row, column) = (row + 1, 0);
            }
        }
    }

    /// Takes one component's blocks in one row across the region, stores their samples and zeroes
    /// them. `in_mcu` gives the blocks of an MCU that lie in that row, and `row` is a row of MCUs.
    #[inline(always)]
    pub fn write_row(
        &mut self,
        simd: Simd,
        row: usize,
        in_mcu: Range<usize>,
        blocks: &mut [Block],
    ) {
        let step = in_mcu.len();
        for (index, layout) in self.block_layouts[in_mcu].iter().enumerate() {
            let at = layout.start + (row - self.rows.start) * layout.steps.1;
            layout.write(simd, &mut blocks[index..], step, &mut self.samples[at..]);
        }
    }

    pub fn memory_usage(&self) -> usize {
        self.samples.len()
    }

    #[inline(always)]
    fn convert_row(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let length = columns.len().next_multiple_of(PAD);
        let mut rows = [&[][..]; 3];
        for ((row, plane), buffer) in rows.iter_mut().zip(&self.planes).zip(&mut self.upsampled) {
            let samples = &self.samples[plane.start..];
            *row = &match plane.subsampled {
                (false, false) => plane.samples_at(samples, columns.start, y),
                _ => plane.upsample(samples, y, &columns, &mut self.sums, buffer),
            }[..length];
        }
        match (self.planes.len(), self.is_ycbcr, self.grey) {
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

impl BlockLayout {
    /// Transforms every `step`-th block into a row of blocks in `out`, and zeroes those blocks.
    #[inline(always)]
    fn write(&self, simd: Simd, blocks: &mut [Block], step: usize, out: &mut [u8]) {
        match self.idct_size.0 {
            8 => self.write_blocks::<8>(simd, blocks, step, out),
            4 => self.write_blocks::<4>(simd, blocks, step, out),
            2 => self.write_blocks::<2>(simd, blocks, step, out),
            _ => self.write_blocks::<1>(simd, blocks, step, out),
        }
    }

    /// `SIDE` must equal `idct_size`.
    #[inline(always)]
    fn write_blocks<const SIDE: usize>(
        &self,
        simd: Simd,
        blocks: &mut [Block],
        step: usize,
        out: &mut [u8],
    ) {
        let (mut index, mut at, quant_table) = (0, 0, &self.quant_table);
        while let Some(block) = blocks.get_mut(index) {
            IdctSize(SIDE).transform(
                simd,
                IdctInput { block, quant_table },
                &mut out[at..],
                self.stride,
            );
            block[..SIDE * SIDE].fill(0);
            (index, at) = (index + step, at + self.steps.0);
        }
    }
}

impl Plane {
    /// Returns the samples starting at (x, y).
    #[inline(always)]
    fn samples_at<'a>(&self, samples: &'a [u8], x: usize, y: usize) -> &'a [u8] {
        &samples[(y - self.origin.1) * self.stride + x - self.origin.0..]
    }

    /// Upsamples `columns` of row `y` with libjpeg's "fancy" (triangle filter) upsampling.
    #[inline(always)]
    fn upsample<'a>(
        &self,
        samples: &[u8],
        y: usize,
        columns: &Range<usize>,
        sums: &mut Vec<u16>,
        out: &'a mut Vec<u16>,
    ) -> &'a [u8] {
        // `near` and `far` are the two rows of the plane that are closest to row `y` of the image.
        let near = y >> u8::from(self.subsampled.1);
        let far = match (self.subsampled.1 && self.fancy_upsampling, y % 2) {
            (false, _) => near,
            (true, 0) => near.saturating_sub(1),
            (true, _) => (near + 1).min(self.size.1 - 1),
        };
        let length = columns.len().next_multiple_of(PAD);
        let (sums, out) = (
            scratch(sums, length + 2 * PAD),
            scratch(out, length / 2 + PAD),
        );
        let rows = |x: usize| {
            (
                self.samples_at(samples, x, near),
                self.samples_at(samples, x, far),
            )
        };
        if !self.subsampled.0 {
            let (near, far) = rows(columns.start);
            color::blend_rows(near, far, &mut sums[..length]);
            let out = bytemuck::cast_slice_mut::<u16, u8>(out);
            for (level, &sum) in out.iter_mut().zip(&sums[..length]) {
                *level = ((sum + 1 + y as u16 % 2) >> 2) as u8;
            }
            return out;
        }
        // `sums[1]` belongs to sample `first`. The edge sample is replicated beyond the region or
        // the image.
        let first = columns.start / 2;
        let count = (length / 2 + 1).next_multiple_of(PAD);
        let (near, far) = rows(first);
        color::blend_rows(near, far, &mut sums[1..=count]);
        let sum = |x: usize| {
            let (near, far) = rows(x.clamp(self.origin.0, self.size.0 - 1));
            3 * u16::from(near[0]) + u16::from(far[0])
        };
        let end = columns.end.div_ceil(2);
        (sums[0], sums[end - first + 1]) = (sum(first.saturating_sub(1)), sum(end));
        if self.fancy_upsampling {
            let biases = if self.subsampled.1 { [8, 7] } else { [4, 8] };
            color::upsample_horizontal(&sums[..count + 2], biases, out);
        } else {
            for (pair, sum) in out.iter_mut().zip(&sums[1..=2]) {
                // Multiplying by 0x0101 copies the sample into both bytes.
                *pair = sum / 4 * 0x0101;
            }
        }
        &bytemuck::cast_slice(out)[columns.start % 2..]
    }
}

impl RowSource for Region {
    fn planes(&self) -> usize {
        if self.grey { 1 } else { self.planes.len() }
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        simd.run(
            #[inline(always)]
            || self.convert_row(simd, y, columns, out),
        )
    }
}
