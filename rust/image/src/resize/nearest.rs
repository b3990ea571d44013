//! Resizing that copies the nearest source pixel, and so creates no new values.

use super::{Emit, PAD, RowSource};
use crate::simd::scratch;
use crate::{Axis, Simd, View};

/// No more than this many output pixels before a crop are stepped through.
const MAX_SKIPPED: f64 = 65536.0;

#[derive(Default)]
pub struct Nearest {
    row: Vec<u8>,
    out: Vec<u8>,
}

impl Nearest {
    pub fn memory_usage(&self) -> usize {
        self.row.len() + self.out.len()
    }

    pub fn resize(&mut self, simd: Simd, source: &mut dyn RowSource, view: &View, emit: &mut Emit) {
        let (span, planes, width) = (view.x.span(), source.planes(), view.x.size);
        let mut columns = nearest_pixels(&view.x);
        if view.x.reversed {
            columns.reverse();
        }
        columns.iter_mut().for_each(|x| *x -= span.start);
        let stride = span.len().next_multiple_of(PAD);
        let row = scratch(&mut self.row, planes * stride);
        let out = scratch(&mut self.out, planes * width);
        let mut previous = None;
        for (index, y) in nearest_pixels(&view.y).into_iter().enumerate() {
            if previous.replace(y) != Some(y) {
                source.read(simd, y, span.clone(), row);
                for (out, plane) in out.chunks_mut(width).zip(row.chunks(stride)) {
                    for (sample, &x) in out.iter_mut().zip(&columns) {
                        *sample = plane[x];
                    }
                }
            }
            emit(index, out, width);
        }
    }
}

/// Returns the source pixel under the centre of each output pixel, in ascending order.
///
/// Many centres lie exactly between two pixels. Pillow adds up the steps from the upright image's
/// edge, and its rounding errors decide those cases, so the same sums are formed here.
fn nearest_pixels(axis: &Axis) -> Vec<usize> {
    let (span, length, scale) = (axis.span(), (axis.high - axis.low) as f64, axis.scale());
    let offset = match axis.mirrored {
        true => axis.high as f64 - axis.start - axis.extent,
        false => axis.start - axis.low as f64,
    };
    let (whole, before) = (length / scale, offset / scale);
    let is_integer = |number: f64| (number - number.round()).abs() < 1e-6;
    let crop_follows_resize = is_integer(whole) && is_integer(before) && before < MAX_SKIPPED;
    let (origin, step, skipped) = match crop_follows_resize {
        true => (0.0, length / whole.round(), before.round() as usize),
        false => (offset, scale, 0),
    };
    let centres = std::iter::successors(Some(origin + step / 2.0), |centre| Some(centre + step));
    let pixel = |centre: f64| match axis.mirrored {
        true => (axis.high - 1).saturating_sub(centre as usize),
        false => axis.low + centre as usize,
    };
    let mut pixels: Vec<_> = (centres.skip(skipped).take(axis.size))
        .map(|centre| pixel(centre).clamp(span.start, span.end - 1))
        .collect();
    if axis.mirrored {
        pixels.reverse();
    }
    pixels
}
