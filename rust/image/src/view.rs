//! Which part of a picture is wanted, and at what size.

use std::ops::Range;

/// One direction of a view: `extent` source pixels from `start` become `size` output pixels.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub start: f64,
    pub extent: f64,
    /// The filter reads only the pixels `low..high`.
    pub low: usize,
    pub high: usize,
    pub size: usize,
    pub reversed: bool,
}

impl Axis {
    /// The pixels of `range`, as they are.
    pub fn exactly(range: Range<usize>) -> Self {
        Self {
            start: range.start as f64,
            extent: range.len() as f64,
            low: range.start,
            high: range.end,
            size: range.len(),
            reversed: false,
        }
    }

    /// Source pixels for each output pixel.
    pub(crate) fn scale(&self) -> f64 {
        self.extent / self.size as f64
    }

    pub(crate) fn is_copy(&self) -> bool {
        self.extent == self.size as f64 && self.start.fract() == 0.0
    }

    /// The source pixels that have a part in the output.
    pub(crate) fn span(&self) -> Range<usize> {
        let reach = self.scale().max(1.0) - self.scale() / 2.0;
        let first = (self.start - reach + 0.5) as usize;
        let end = (self.start + self.extent + reach - 0.5).ceil() as usize;
        let first = first.clamp(self.low, self.high - 1);
        first..end.clamp(first + 1, self.high)
    }

    fn fits(&self, length: usize) -> bool {
        const ROUNDING: f64 = 1e-6;
        self.size > 0
            && self.low < self.high
            && self.high <= length
            && self.extent > ROUNDING
            && self.start >= self.low as f64 - ROUNDING
            && self.start + self.extent <= self.high as f64 + ROUNDING
    }

    fn mirrored(self, length: usize) -> Self {
        Self {
            start: length as f64 - self.start - self.extent,
            low: length - self.high,
            high: length - self.low,
            reversed: !self.reversed,
            ..self
        }
    }

    fn shrunk(self, factor: usize) -> Self {
        Self {
            start: self.start / factor as f64,
            extent: self.extent / factor as f64,
            low: self.low / factor,
            high: self.high.div_ceil(factor),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct View {
    pub x: Axis,
    pub y: Axis,
    /// Whether source rows become output columns.
    pub transposed: bool,
}

impl View {
    /// Whether the view is not empty and lies inside a picture of this size.
    pub fn fits(&self, width: usize, height: usize) -> bool {
        self.x.fits(width) && self.y.fits(height)
    }

    /// A view of the upright picture as a view of the stored one, which has this size and EXIF
    /// orientation. `None` if it does not fit.
    pub fn stored(self, orientation: u8, width: usize, height: usize) -> Option<Self> {
        let transposed = orientation >= 5;
        let (x, y) = if transposed {
            (self.y, self.x)
        } else {
            (self.x, self.y)
        };
        let mut view = Self { x, y, transposed };
        if !view.fits(width, height) {
            return None;
        }
        if matches!(orientation, 2 | 3 | 7 | 8) {
            view.x = x.mirrored(width);
        }
        if matches!(orientation, 3 | 4 | 6 | 7) {
            view.y = y.mirrored(height);
        }
        Some(view)
    }

    /// The same view of a picture that has been made `factor` times smaller.
    pub fn shrunk(self, factor: usize) -> Self {
        Self {
            x: self.x.shrunk(factor),
            y: self.y.shrunk(factor),
            ..self
        }
    }
}
