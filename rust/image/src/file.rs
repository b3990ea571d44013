//! Recognises an image file, and decodes the part of it that some views read.

use std::ops::Range;

use crate::jpeg::progressive;
use crate::{Axis, RowSource, Simd, View, jpeg, png, webp};

/// Why a file with a valid header was not decoded. Python reads these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// The file is unusual, and is left to a general-purpose decoder.
    Unsupported = 1,
    /// The JPEG has no end-of-image marker.
    MissingEndMarker = 2,
    /// The JPEG's data ends before the last block.
    Truncated = 3,
}

/// What a decoder must supply.
#[derive(Clone, Debug)]
pub struct Need {
    /// The pixels that will be read, in the image as stored and at its full size.
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    /// The image may be reduced by a power of two up to this one, which is at most 8.
    pub max_denom: usize,
    /// Whether colours are converted to one grey plane.
    pub grey: bool,
}

impl Need {
    /// Returns what these views of the stored image read together. There must be at least one.
    pub fn of(views: impl Iterator<Item = View> + Clone, may_reduce: bool, grey: bool) -> Self {
        let reductions = views.clone().map(|view| view.max_reduction());
        let max_denom = reductions.min().filter(|_| may_reduce).unwrap_or(1);
        // The decoder chooses the reduction, so the result covers the filter's reach at each one.
        let covered = |axis_of: fn(View) -> Axis| {
            let spans = views.clone().flat_map(|view| {
                (0..=max_denom.ilog2()).map(move |shift| {
                    let span = axis_of(view.downscaled(1 << shift)).span();
                    span.start << shift..(span.end << shift).min(axis_of(view).high)
                })
            });
            let union = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            union.unwrap_or(0..1)
        };
        Self {
            columns: covered(|view| view.x),
            rows: covered(|view| view.y),
            max_denom,
            grey,
        }
    }

    /// Returns the columns and rows that will be read if the image is reduced by `denom`.
    pub fn reduced(&self, denom: usize) -> (Range<usize>, Range<usize>) {
        let reduce = |range: &Range<usize>| range.start / denom..range.end.div_ceil(denom);
        (reduce(&self.columns), reduce(&self.rows))
    }
}

/// A file that is decoded natively, with what its header says.
pub struct File<'a> {
    /// The size as stored, before the EXIF orientation.
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    pub channels: usize,
    pub header: Header<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a thread holds one at a time")]
pub enum Header<'a> {
    Baseline(jpeg::Header<'a>),
    Progressive(progressive::Header<'a>),
    Png(png::Header<'a>),
    Webp(webp::Header<'a>),
}

impl<'a> File<'a> {
    /// Returns `None` for a file that is left to a general-purpose decoder.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        macro_rules! file {
            ($variant:ident, $header:ident) => {
                Self {
                    width: $header.width,
                    height: $header.height,
                    orientation: $header.orientation,
                    channels: $header.channels(),
                    header: Header::$variant($header),
                }
            };
        }
        (jpeg::Header::parse(bytes).map(|header| file!(Baseline, header)))
            .or_else(|| progressive::Header::parse(bytes).map(|header| file!(Progressive, header)))
            .or_else(|| png::Header::parse(bytes).map(|header| file!(Png, header)))
            .or_else(|| webp::Header::parse(bytes).map(|header| file!(Webp, header)))
    }

    /// Whether the file can be decoded to this many channels. 0 stands for the file's own.
    pub fn supports(&self, channels: usize) -> bool {
        match &self.header {
            Header::Baseline(_) | Header::Progressive(_) => true,
            // A resize before the turn can round otherwise than Pillow's path, which turns first.
            _ if self.orientation != 1 => false,
            Header::Png(header) => header.supports(channels),
            Header::Webp(header) => header.supports(channels),
        }
    }

    /// Makes a palette image decode to its indices. Returns whether the image is one.
    pub fn keep_indices(&mut self) -> bool {
        match &mut self.header {
            Header::Png(header) => header.keep_indices(),
            _ => false,
        }
    }
}

/// A decoder for each format. Their working memory is reused from image to image.
#[derive(Default)]
pub struct Decoders {
    pub baseline: jpeg::Decoder,
    progressive: progressive::Decoder,
    png: png::Decoder,
    webp: webp::Decoder,
}

impl Decoders {
    /// Decodes what is needed of a file. Returns its pixels, and the factor by which they are
    /// reduced. `points` are a baseline JPEG's packed points from the seek index, or empty.
    pub fn decode(
        &mut self,
        simd: Simd,
        file: &File,
        need: &Need,
        points: &[u64],
    ) -> Result<(&mut dyn RowSource, usize), DecodeError> {
        match &file.header {
            Header::Baseline(header) => self.baseline.decode(simd, header, need, points),
            Header::Progressive(header) => self.progressive.decode(simd, header, need),
            Header::Png(header) => self.png.decode(simd, header, need),
            Header::Webp(header) => self.webp.decode(header, need),
        }
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.baseline.memory_usage()
            + self.progressive.memory_usage()
            + self.png.memory_usage()
            + self.webp.memory_usage()
    }
}
