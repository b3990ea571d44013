//! Resizes YUV video frames and converts them to RGB.
//!
//! The planes are resized first and converted afterwards. Both steps are linear, so their order
//! affects only rounding, and this order never creates a full-size RGB image.

use std::ops::Range;

use crate::render::{Job, Renderer};
use crate::{Axis, Format, RowSource, SampleType, Simd, Target, View};

/// The number of fractional bits in the conversion's coefficients.
const BITS: u32 = 14;

/// Rows of 8-bit samples that are `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Plane<'a> {
    pub samples: &'a [u8],
    pub stride: usize,
}

impl RowSource for Plane<'_> {
    fn planes(&self) -> usize {
        1
    }

    fn read(&mut self, _: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        out[..columns.len()].copy_from_slice(&self.samples[y * self.stride..][columns]);
    }
}

/// The fixed-point coefficients that convert YUV to RGB.
#[derive(Clone, Copy)]
pub struct Matrix {
    black: i32,
    luma: i32,
    red_v: i32,
    green_u: i32,
    green_v: i32,
    blue_u: i32,
}

impl Matrix {
    /// `red` and `blue` are the luma coefficients Kr and Kb. `full_range` is whether samples span 0
    /// to 255.
    pub fn new(red: f64, blue: f64, full_range: bool) -> Self {
        // In limited range, luma spans 219 levels from 16, and chroma spans 224 levels.
        let (black, luma, chroma) = match full_range {
            true => (0, 1.0, 2.0),
            false => (16, 255.0 / 219.0, 510.0 / 224.0),
        };
        let (red_v, blue_u) = (chroma * (1.0 - red), chroma * (1.0 - blue));
        let green = 1.0 - red - blue;
        let to_fixed_point = |factor: f64| (factor * f64::from(1 << BITS)).round() as i16 as i32;
        Self {
            black,
            luma: to_fixed_point(luma),
            red_v: to_fixed_point(red_v),
            green_u: to_fixed_point(blue_u * blue / green),
            green_v: to_fixed_point(red_v * red / green),
            blue_u: 2 * to_fixed_point(blue_u / 2.0),
        }
    }

    #[inline(always)]
    fn convert(&self, [y, u, v]: [&[u8]; 3], [red, green, blue]: [&mut [u8]; 3]) {
        let sample = |sum: i32| (sum >> BITS).clamp(0, 255) as u8;
        let colours = red.iter_mut().zip(green).zip(blue);
        for (((red, green), blue), ((&y, &u), &v)) in colours.zip(y.iter().zip(u).zip(v)) {
            let luma = (i32::from(y) - self.black) * self.luma + (1 << (BITS - 1));
            let (u, v) = (i32::from(u) - 128, i32::from(v) - 128);
            *red = sample(luma + v * self.red_v);
            *green = sample(luma - u * self.green_u - v * self.green_v);
            *blue = sample(luma + u * self.blue_u);
        }
    }
}

pub struct Frame<'a> {
    pub planes: [Plane<'a>; 3],
    /// The chroma subsampling factors, horizontal and vertical.
    pub subsampling: [usize; 2],
    pub matrix: Matrix,
}

impl Frame<'_> {
    /// Writes a job's output to `target`. The view must lie inside the frame, and `target` must
    /// have three channels and the size of the canvas.
    pub fn render(&self, renderer: &mut Renderer, simd: Simd, job: Job, target: &mut Target) {
        let (luma, (width, height)) = (job.view, job.view.output_size());
        let chroma = View {
            x: luma.x.downscaled(self.subsampling[0]),
            y: luma.y.downscaled(self.subsampling[1]),
            ..luma
        };
        let mut scaled = Scaled {
            planes: [(); 3].map(|()| vec![0; width * height]),
            width,
            matrix: self.matrix,
        };
        let planes = scaled.planes.iter_mut().zip(self.planes);
        for ((bytes, mut plane), view) in planes.zip([luma, chroma, chroma]) {
            let format = Format {
                samples: SampleType::Bytes,
                planar: true,
            };
            let mut target = Target {
                bytes,
                channels: 1,
                format,
            };
            renderer
                .resizer
                .resize(simd, &mut plane, &view, &mut target);
        }
        let view = View {
            x: Axis::unscaled(0..width),
            y: Axis::unscaled(0..height),
            transposed: false,
        };
        renderer.render(simd, &mut scaled, &Job { view, ..job }, target);
    }
}

/// Resized YUV planes, whose rows are read as RGB.
struct Scaled {
    planes: [Vec<u8>; 3],
    width: usize,
    matrix: Matrix,
}

impl RowSource for Scaled {
    fn planes(&self) -> usize {
        3
    }

    fn read(&mut self, simd: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let yuv = [0, 1, 2].map(|plane| &self.planes[plane][y * self.width..][columns.clone()]);
        let (red, rest) = out.split_at_mut(out.len() / 3);
        let (green, blue) = rest.split_at_mut(red.len());
        simd.run(
            #[inline(always)]
            || self.matrix.convert(yuv, [red, green, blue]),
        );
    }
}
