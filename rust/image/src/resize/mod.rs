//! Antialiased bilinear resizing, a band of output rows at a time.
//!
//! Source rows are pulled into a small ring as they are needed, so a picture passes through the
//! cache once. Levels are held as 8.8 fixed point between the vertical and the horizontal pass.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod taps;

use std::ops::Range;

use crate::simd::{dispatch, scratch};
use crate::{Simd, Target, View};
use taps::Taps;

/// Output rows in a band: one vector of 16-bit levels, once the band lies on its side.
const BAND: usize = 16;
/// Rows are padded to a multiple of this many pixels, so that kernels need no tail loop.
pub(crate) const PAD: usize = 32;
/// With more taps than this, products cut to 16 bits would add up to a visible error.
const NARROW_TAPS: usize = 64;

/// A picture that hands out its rows, split into 8-bit planes.
pub trait Rows {
    fn planes(&self) -> usize;

    /// Writes `columns` of row `y` to the start of each of `planes` equal parts of `out`. What
    /// follows them in each part, up to a multiple of 32 bytes, may be overwritten.
    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]);
}

/// Pixels in memory, channels last.
pub struct Interleaved<'a> {
    pub pixels: &'a [u8],
    pub width: usize,
    pub channels: usize,
}

impl Rows for Interleaved<'_> {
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
                        (3, 0) => pick(row, 3, 0, plane),
                        (3, 1) => pick(row, 3, 1, plane),
                        (3, 2) => pick(row, 3, 2, plane),
                        _ => pick(row, channels, channel, plane),
                    }
                }
            },
        )
    }
}

#[inline(always)]
fn pick(row: &[u8], channels: usize, channel: usize, plane: &mut [u8]) {
    for (level, pixel) in plane.iter_mut().zip(row.chunks_exact(channels)) {
        *level = pixel[channel];
    }
}

/// What a kernel needs to resize one plane of one band.
struct Band<'a> {
    /// The source rows that the band reads, from row `top` of the span on. All are equally long.
    rows: &'a [&'a [u8]],
    top: usize,
    /// The band's output rows, at most `BAND`.
    outputs: Range<usize>,
    vertical: &'a Taps,
    horizontal: &'a Taps,
}

/// Holds the working memory, which is reused from picture to picture.
#[derive(Default)]
pub struct Resizer {
    vertical: Taps,
    horizontal: Taps,
    ring: Vec<u8>,
    levels: Vec<u16>,
    band: Vec<u8>,
    unturned: Vec<u8>,
}

impl Resizer {
    /// Writes a view of `source`, which it must fit, to `target`, which must have its size.
    ///
    /// One plane fills all of three channels. A fourth channel that the source lacks is opaque.
    pub fn resize(&mut self, simd: Simd, source: &mut dyn Rows, view: &View, target: &mut Target) {
        let (planes, channels) = (source.planes(), target.channels);
        let width = if view.transposed { view.y } else { view.x }.size;
        let opaque = vec![u8::MAX; if channels == 4 { width } else { 0 }];
        let mut write = |y: usize, row: &[u8], stride: usize| {
            let row: [&[u8]; 4] = std::array::from_fn(|channel| match channel {
                3 if planes < 4 => &opaque,
                _ => &row[channel.min(planes - 1) * stride..][..width],
            });
            target.write(simd, y, &row[..channels]);
        };
        if !view.transposed {
            return self.render(simd, source, view, &mut write);
        }
        let mut buffer = std::mem::take(&mut self.unturned);
        let turned = scratch(&mut buffer, view.x.size * planes * width);
        self.render(simd, source, view, &mut |x, column, stride| {
            for (y, row) in turned.chunks_exact_mut(planes * width).enumerate() {
                for plane in 0..planes {
                    row[plane * width + x] = column[plane * stride + y];
                }
            }
        });
        for (y, row) in turned.chunks_exact(planes * width).enumerate() {
            write(y, row, width);
        }
        self.unturned = buffer;
    }

    /// The bytes of working memory held.
    pub fn memory(&self) -> usize {
        self.ring.len() + 2 * self.levels.len() + self.band.len() + self.unturned.len()
    }

    /// Calls `emit(y, row, stride)` for each output row, whose planes lie `stride` apart.
    fn render(&mut self, simd: Simd, source: &mut dyn Rows, view: &View, emit: &mut Emit) {
        let height = view.y.size;
        let mut emit = |y: usize, row: &[u8], stride: usize| {
            let y = if view.y.reversed { height - 1 - y } else { y };
            emit(y, row, stride)
        };
        if view.x.is_copy() && view.y.is_copy() {
            self.copy(simd, source, view, &mut emit)
        } else {
            self.filter(simd, source, view, &mut emit)
        }
    }

    fn copy(&mut self, simd: Simd, source: &mut dyn Rows, view: &View, emit: &mut Emit) {
        let columns = view.x.span();
        let stride = columns.len().next_multiple_of(PAD);
        let row = scratch(&mut self.ring, source.planes() * stride);
        for (index, y) in view.y.span().enumerate() {
            source.read(simd, y, columns.clone(), row);
            if view.x.reversed {
                row.chunks_mut(stride)
                    .for_each(|plane| plane[..columns.len()].reverse());
            }
            emit(index, row, stride);
        }
    }

    fn filter(&mut self, simd: Simd, source: &mut dyn Rows, view: &View, emit: &mut Emit) {
        simd.run(
            #[inline(always)]
            || {
                self.horizontal.fill(&view.x, view.x.reversed);
                self.vertical.fill(&view.y, false);
            },
        );
        let (vertical, horizontal) = (&self.vertical, &self.horizontal);
        let (columns, first_row, planes) = (view.x.span(), view.y.span().start, source.planes());
        let stride = columns.len().next_multiple_of(PAD);
        let out_stride = view.x.size.next_multiple_of(PAD);
        let bands = (0..view.y.size)
            .step_by(BAND)
            .map(|start| start..view.y.size.min(start + BAND));
        let reach = |outputs: &Range<usize>| {
            vertical.firsts[outputs.start]..vertical.firsts[outputs.end - 1] + vertical.count
        };
        let slots = bands
            .clone()
            .map(|band| reach(&band).len())
            .fold(1, Ord::max);
        let ring = scratch(&mut self.ring, slots * planes * stride);
        let levels = scratch(&mut self.levels, 2 * BAND * stride);
        let out = scratch(&mut self.band, planes * BAND * out_stride);
        let mut unread = 0;
        for outputs in bands {
            let needed = reach(&outputs);
            for y in unread.max(needed.start)..needed.end {
                let slot = &mut ring[y % slots * planes * stride..][..planes * stride];
                source.read(simd, first_row + y, columns.clone(), slot);
            }
            unread = needed.end;
            let mut rows = Vec::with_capacity(needed.len());
            for (plane, out) in out.chunks_mut(BAND * out_stride).enumerate() {
                let row = |y| &ring[(y % slots * planes + plane) * stride..][..stride];
                rows.clear();
                rows.extend(needed.clone().map(row));
                let band = Band {
                    rows: &rows,
                    top: needed.start,
                    outputs: outputs.clone(),
                    vertical,
                    horizontal,
                };
                if vertical.count.max(horizontal.count) > NARROW_TAPS {
                    portable::resize_wide(&band, levels, out);
                } else {
                    dispatch!(simd, resize(&band, levels, out));
                }
            }
            for (index, y) in outputs.enumerate() {
                emit(y, &out[index * out_stride..], BAND * out_stride);
            }
        }
    }
}

type Emit<'a> = dyn FnMut(usize, &[u8], usize) + 'a;

/// What a sum of `taps` products starts from, to make up for their being rounded down.
fn bias(taps: usize) -> u16 {
    taps as u16 / 2 + 1
}
