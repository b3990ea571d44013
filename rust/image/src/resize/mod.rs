//! Resizes, flips and pads a view of an image.
//!
//! Source rows are read into a small ring buffer as they are needed, and output rows are written as
//! soon as they are complete, so an image passes through the CPU cache once.

mod bilinear;
mod nearest;
mod signed;
mod source;

use std::array::from_fn;

use crate::simd::scratch;
use crate::{Canvas, Filter, Simd, Target, View};
use bilinear::Bilinear;
use nearest::Nearest;
use signed::Signed;
pub use source::*;

/// Rows are padded to a multiple of this many pixels, so that kernels need no tail loop.
pub(crate) const PAD: usize = 32;

/// Takes the number of an output row, its planes, and the distance between them.
type Emit<'a> = dyn FnMut(usize, &[u8], usize) + 'a;

/// Holds the working memory, which is reused from image to image.
#[derive(Default)]
pub struct Resizer {
    bilinear: Bilinear,
    signed: Signed,
    nearest: Nearest,
    row: Vec<u8>,
    transpose_buffer: Vec<u8>,
}

impl Resizer {
    /// Writes a view of `source` to `target`. The view must lie inside `source`, and `target` must
    /// have the view's output size.
    ///
    /// A grey source is replicated to three channels. A missing alpha channel is filled as opaque.
    pub fn resize(
        &mut self,
        simd: Simd,
        source: &mut dyn RowSource,
        view: &View,
        target: &mut Target,
    ) {
        let (planes, channels, width) = (source.planes(), target.channels, view.output_size().0);
        let opaque = vec![u8::MAX; if channels == 4 { width } else { 0 }];
        self.upright(simd, source, view, &mut |y, row, stride| {
            let row: [&[u8]; 4] = from_fn(|channel| match channel {
                3 if planes < 4 => &opaque,
                _ => &row[channel.min(planes - 1) * stride..][..width],
            });
            target.write(simd, y, &row[..channels]);
        });
    }

    /// Like `resize`, for a `target` of the size of `canvas`. The view must fit on the canvas.
    pub fn resize_padded(
        &mut self,
        simd: Simd,
        source: &mut dyn RowSource,
        view: &View,
        canvas: &Canvas,
        target: &mut Target,
    ) {
        let (width, height) = view.output_size();
        if (width, height) == (canvas.width, canvas.height) {
            return self.resize(simd, source, view, target);
        }
        let (planes, channels) = (source.planes(), target.channels);
        let mut padded = canvas.fill.map(|level| vec![level; canvas.width]);
        let mut write = |y, padded: &[Vec<u8>; 4]| {
            target.write(simd, y, &padded.each_ref().map(Vec::as_slice)[..channels])
        };
        for y in (0..canvas.top).chain(canvas.top + height..canvas.height) {
            write(y, &padded);
        }
        self.upright(simd, source, view, &mut |y, row, stride| {
            for (channel, padded) in padded[..channels].iter_mut().enumerate() {
                let inside = &mut padded[canvas.left..][..width];
                match channel {
                    3 if planes < 4 => inside.fill(u8::MAX),
                    _ => inside.copy_from_slice(&row[channel.min(planes - 1) * stride..][..width]),
                }
            }
            write(canvas.top + y, &padded);
        });
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.bilinear.memory_usage()
            + self.signed.memory_usage()
            + self.nearest.memory_usage()
            + self.row.len()
            + self.transpose_buffer.len()
    }

    /// Emits the rows of the output.
    fn upright(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        if !view.transposed {
            return self.render(simd, source, view, emit);
        }
        let (planes, (width, height)) = (source.planes(), view.output_size());
        let mut buffer = std::mem::take(&mut self.transpose_buffer);
        let transposed_rows = scratch(&mut buffer, height * planes * width);
        self.render(simd, source, view, &mut |x, column, stride| {
            for (y, row) in transposed_rows.chunks_exact_mut(planes * width).enumerate() {
                for plane in 0..planes {
                    row[plane * width + x] = column[plane * stride + y];
                }
            }
        });
        for (y, row) in transposed_rows.chunks_exact(planes * width).enumerate() {
            emit(y, row, width);
        }
        self.transpose_buffer = buffer;
    }

    /// Emits the rows of the resized and flipped view, before it is transposed.
    fn render(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        let height = view.y.size;
        let emit = &mut |y: usize, row: &[u8], stride: usize| {
            let y = if view.y.reversed { height - 1 - y } else { y };
            emit(y, row, stride)
        };
        match view.x.filter {
            _ if view.x.is_copy() && view.y.is_copy() => self.copy(simd, source, view, emit),
            Filter::Nearest => self.nearest.resize(simd, source, view, emit),
            Filter::Bicubic | Filter::Lanczos if Signed::suits(view) => {
                self.signed.resize(simd, source, view, emit)
            }
            _ => self.bilinear.resize(simd, source, view, emit),
        }
    }

    fn copy(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        let columns = view.x.span();
        let stride = columns.len().next_multiple_of(PAD);
        let row = scratch(&mut self.row, source.planes() * stride);
        for (index, y) in view.y.span().enumerate() {
            source.read(simd, y, columns.clone(), row);
            if view.x.reversed {
                row.chunks_mut(stride)
                    .for_each(|plane| plane[..columns.len()].reverse());
            }
            emit(index, row, stride);
        }
    }
}
