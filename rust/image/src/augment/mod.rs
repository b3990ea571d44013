//! Changes a picture's colours and geometry, and writes the result to the batch.
//!
//! The picture is kept as 8-bit planes. Steps that map each level to another are merged into one
//! table for each channel, which is applied only when another kind of step needs the pixels, or
//! while the output is written.

mod blur;
mod color;
mod erase;
mod lookup;
mod sharpen;
mod step;
mod tables;
mod warp;
mod words;

pub use step::{Eraser, MAX_BLUR_RADIUS, STEP_COLUMNS, Step};

use crate::simd::scratch;
use crate::{Format, Interleaved, RowSource, SampleType, Simd, Target};
use tables::Tables;

const PLANES: Format = Format {
    samples: SampleType::Bytes,
    planar: true,
};

#[derive(Clone, Copy, Default)]
struct Shape {
    width: usize,
    height: usize,
    channels: usize,
}

impl Shape {
    fn pixels(self) -> usize {
        self.width * self.height
    }

    fn samples(self) -> usize {
        self.pixels() * self.channels
    }

    /// The number of channels other than alpha.
    fn colors(self) -> usize {
        if self.channels < 3 { 1 } else { 3 }
    }
}

/// Holds a picture and the working memory, which are reused from image to image.
#[derive(Default)]
pub struct Augmenter {
    shape: Shape,
    picture: Vec<u8>,
    spare: Vec<u8>,
    blur: blur::Blur,
    warper: warp::Warper,
}

impl Augmenter {
    /// Returns the picture that `run` will work on, for the caller to fill. It has 1 to 4 channels.
    pub fn picture(&mut self, width: usize, height: usize, channels: usize) -> Target<'_> {
        self.shape = Shape {
            width,
            height,
            channels,
        };
        Target {
            bytes: scratch(&mut self.picture, self.shape.samples()),
            channels,
            format: PLANES,
        }
    }

    /// Fills the picture with pixels that are channels last.
    pub fn load(
        &mut self,
        simd: Simd,
        pixels: &[u8],
        width: usize,
        height: usize,
        channels: usize,
    ) {
        let planes = self.picture(width, height, channels).bytes;
        let width = width * height;
        if width > 0 {
            Interleaved {
                pixels,
                width,
                channels,
            }
            .read(simd, 0, 0..width, planes);
        }
    }

    /// Applies `steps` to the picture, and writes the result to `target`, which must have the
    /// picture's size and channels. The picture must be filled again before the next call.
    pub fn run(&mut self, simd: Simd, steps: &[Step], target: &mut Target) {
        let shape = self.shape;
        if shape.samples() == 0 {
            return;
        }
        let is_erase = |step: &&Step| matches!(step, Step::Erase { .. });
        let final_erases = steps.iter().rev().take_while(is_erase).count();
        let (steps, final_erases) = steps.split_at(steps.len() - final_erases);
        let mut tables = Tables::new(shape);
        for step in steps {
            self.apply(simd, step, &mut tables, target.format.samples);
        }
        self.write(simd, &tables, target);
        for step in final_erases {
            if let Step::Erase { area, with } = *step {
                erase::in_output(target, shape, area, with);
            }
        }
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.picture.len()
            + self.spare.len()
            + self.blur.memory_usage()
            + self.warper.memory_usage()
    }

    fn apply(&mut self, simd: Simd, step: &Step, tables: &mut Tables, output: SampleType) {
        let shape = self.shape;
        let colors = &mut self.picture[..shape.colors() * shape.pixels()];
        if tables.merge(simd, step, colors) {
            return;
        }
        tables.flush(simd, colors);
        match *step {
            Step::Saturation(factor) => color::saturate(simd, colors, shape, factor),
            Step::Hue(turns) => color::rotate_hue(simd, colors, shape, turns),
            Step::Grayscale => color::to_grey(simd, colors, shape),
            Step::Sharpness(factor) => {
                sharpen::sharpen(simd, colors, shape, factor, &mut self.spare)
            }
            Step::Blur { sigma, radius } => self.blur.run(simd, colors, shape, sigma, radius),
            Step::Warp {
                matrix,
                filter,
                fill,
            } => {
                let warp = warp::Warp::new(shape, matrix, filter, fill);
                let out = scratch(&mut self.spare, shape.samples());
                let planes = &self.picture[..out.len()];
                self.warper.warp(simd, &warp, planes, out);
                std::mem::swap(&mut self.picture, &mut self.spare);
            }
            Step::Erase { area, with } => erase::in_planes(colors, shape, area, with, output),
            _ => {}
        }
    }

    /// Writes the picture through the tables that are still to be applied.
    fn write(&mut self, simd: Simd, tables: &Tables, target: &mut Target) {
        let shape = self.shape;
        // A target takes rows of any length that divides the picture. Long ones cost fewer calls,
        // and short ones stay in the first-level cache.
        let most = (4096 / shape.width).max(1);
        let rows = (1..=most).rfind(|&rows| shape.height.is_multiple_of(rows));
        let length = rows.unwrap_or(1) * shape.width;
        for band in 0..shape.pixels() / length {
            let mut parts: [&[u8]; 4] = [&[]; 4];
            let planes = self.picture.chunks_exact_mut(shape.pixels());
            for (channel, plane) in planes.take(shape.channels).enumerate() {
                let part = &mut plane[band * length..][..length];
                tables.apply(simd, channel, part);
                parts[channel] = part;
            }
            target.write(simd, band, &parts[..shape.channels]);
        }
    }
}
