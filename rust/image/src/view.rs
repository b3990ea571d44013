//! The part of an image to read, and the size to which it is resized.

use std::ops::Range;

/// DCT scaling keeps at least this many decoded pixels per output pixel in each direction.
const OVERSAMPLING: f64 = 2.0;

/// How output pixels are computed from source pixels. Each filter is Pillow's of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Filter {
    #[default]
    Bilinear = 0,
    Bicubic = 1,
    Lanczos = 2,
    Nearest = 3,
}

impl Filter {
    /// Returns the filter that has this number in Python.
    pub fn from_code(code: u8) -> Option<Self> {
        let filters = [Self::Bilinear, Self::Bicubic, Self::Lanczos, Self::Nearest];
        filters.get(usize::from(code)).copied()
    }
}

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
    /// Whether the stored pixels run against the upright image's. The nearest filter breaks ties
    /// in the upright direction.
    pub mirrored: bool,
    pub filter: Filter,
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
            mirrored: false,
            filter: Filter::Bilinear,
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

    /// Returns how far the filter reaches from an output pixel's centre, in source pixels.
    pub(crate) fn radius(&self) -> f64 {
        let width = self.scale().max(1.0);
        match self.filter {
            _ if self.is_copy() => 1.0,
            Filter::Bilinear | Filter::Nearest => width,
            Filter::Bicubic => 2.0 * width,
            Filter::Lanczos => 3.0 * width,
        }
    }

    /// Returns the source pixels that contribute to the output.
    pub fn span(&self) -> Range<usize> {
        let reach = self.radius() - self.scale() / 2.0;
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

    fn mirror(self, length: usize) -> Self {
        Self {
            start: length as f64 - self.start - self.extent,
            low: length - self.high,
            high: length - self.low,
            reversed: !self.reversed,
            mirrored: !self.mirrored,
            ..self
        }
    }

    pub(crate) fn downscaled(self, factor: usize) -> Self {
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
    /// Reads a row of `stoker.transforms.geometry.Plan.table` as a view of the upright image, and
    /// the canvas on which it lies. Returns `None` if the row is invalid.
    pub fn from_plan(row: &[f64; 21]) -> Option<(Self, Canvas)> {
        let filter = Filter::from_code(row[16] as u8)?;
        // The crop, the bounds and the placement are each (left, top, width, height).
        let axis = |at: usize| Axis {
            start: row[at],
            extent: row[at + 2],
            low: row[at + 4] as usize,
            high: (row[at + 4] + row[at + 6]) as usize,
            size: row[at + 14] as usize,
            reversed: row[at + 10] != 0.0,
            mirrored: false,
            filter,
        };
        let view = Self {
            x: axis(0),
            y: axis(1),
            transposed: false,
        };
        let canvas = Canvas {
            width: row[9] as usize,
            height: row[8] as usize,
            left: row[12] as usize,
            top: row[13] as usize,
            fill: std::array::from_fn(|channel| row[17 + channel] as u8),
        };
        let inside = view.x.size <= canvas.width.checked_sub(canvas.left)?
            && view.y.size <= canvas.height.checked_sub(canvas.top)?;
        inside.then_some((view, canvas))
    }

    /// Returns the width and the height of the resized view.
    pub fn output_size(&self) -> (usize, usize) {
        match self.transposed {
            true => (self.y.size, self.x.size),
            false => (self.x.size, self.y.size),
        }
    }

    /// Returns the largest factor, 1, 2, 4 or 8, by which a decoder may scale the image down first.
    pub fn max_reduction(&self) -> usize {
        let limit = self.x.scale().min(self.y.scale()) / OVERSAMPLING;
        let allowed = |factor: &usize| self.x.filter != Filter::Nearest && *factor as f64 <= limit;
        [8, 4, 2].into_iter().find(allowed).unwrap_or(1)
    }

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
            view.x = x.mirror(width);
        }
        if matches!(orientation, 3 | 4 | 6 | 7) {
            view.y = y.mirror(height);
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

/// An output image in which a resized view starts at (`left`, `top`). The rest of it is padding.
#[derive(Clone, Copy, Debug)]
pub struct Canvas {
    pub width: usize,
    pub height: usize,
    pub left: usize,
    pub top: usize,
    /// The padding's level in each channel.
    pub fill: [u8; 4],
}
