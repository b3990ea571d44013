//! The part of an image to read, and the size to which it is resized.

use std::ops::Range;

/// One axis of a view: the `extent` source pixels from `start` are resized to `size` pixels.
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
    /// Selects the pixels of `range` without resizing them.
    pub fn unscaled(range: Range<usize>) -> Self {
        Self {
            start: range.start as f64,
            extent: range.len() as f64,
            low: range.start,
            high: range.end,
            size: range.len(),
            reversed: false,
        }
    }

    /// Returns the number of source pixels per output pixel.
    pub(crate) fn scale(&self) -> f64 {
        self.extent / self.size as f64
    }

    /// Whether the output pixels are exactly the source pixels, so that no filter is needed.
    pub(crate) fn is_copy(&self) -> bool {
        self.extent == self.size as f64 && self.start.fract() == 0.0
    }

    /// Returns the source pixels that contribute to the output.
    pub(crate) fn span(&self) -> Range<usize> {
        let reach = self.scale().max(1.0) - self.scale() / 2.0;
        let first = (self.start - reach + 0.5) as usize;
        let end = (self.start + self.extent + reach - 0.5).ceil() as usize;
        let first = first.clamp(self.low, self.high - 1);
        first..end.clamp(first + 1, self.high)
    }

    fn fits(&self, length: usize) -> bool {
        const TOLERANCE: f64 = 1e-6;
        self.size > 0
            && self.low < self.high
            && self.high <= length
            && self.extent > TOLERANCE
            && self.start >= self.low as f64 - TOLERANCE
            && self.start + self.extent <= self.high as f64 + TOLERANCE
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

    fn downscaled(self, factor: usize) -> Self {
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
    /// Whether the view is not empty and lies inside an image of this size.
    pub fn fits(&self, width: usize, height: usize) -> bool {
        self.x.fits(width) && self.y.fits(height)
    }

    /// Converts a view of the upright image to a view of the stored image, given the stored size
    /// and the EXIF orientation. Returns `None` if the view does not fit.
    pub fn to_stored_orientation(
        self,
        orientation: u8,
        width: usize,
        height: usize,
    ) -> Option<Self> {
        // EXIF orientations 5 to 8 swap the two axes.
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

    /// Returns the same view of an image that has been scaled down by `factor`.
    pub fn downscaled(self, factor: usize) -> Self {
        Self {
            x: self.x.downscaled(factor),
            y: self.y.downscaled(factor),
            ..self
        }
    }
}
