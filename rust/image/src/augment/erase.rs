//! Replaces a box with a constant or with noise, in the output's units.

use std::f64::consts::{SQRT_2, TAU};
use std::sync::LazyLock;

use bytemuck::cast_slice_mut;
use half::f16;

use super::{Eraser, Shape};
use crate::{SampleType, Target};

const QUANTILES: usize = 4096;

/// Equally likely values of the standard normal distribution, from -3.67 to 3.67.
static NORMAL: LazyLock<[f32; QUANTILES]> = LazyLock::new(|| {
    std::array::from_fn(|index| {
        let (probability, mut value) = ((index as f64 + 0.5) / QUANTILES as f64, 0.0);
        // This is Newton's method. Unlike the system's functions, libm's are the same everywhere.
        for _ in 0..12 {
            let density = libm::exp(-0.5 * value * value) / TAU.sqrt();
            value += (probability - 0.5 * libm::erfc(-value / SQRT_2)) / density;
        }
        value as f32
    })
});

/// Erases a box of an output that is already written.
pub fn in_output(target: &mut Target, shape: Shape, area: [usize; 4], with: Eraser) {
    let erase = Erase::new(shape, area, with, target.format.samples);
    let (out, planar) = (&mut *target.bytes, target.format.planar);
    match target.format.samples {
        SampleType::Bytes => erase.write(out, planar, |_, value| (value + 0.5) as u8),
        SampleType::Table(tables) if is_integer(tables) => {
            erase.write(cast_slice_mut(out), planar, |_, value| (value + 0.5) as u16)
        }
        SampleType::Table(_) => {
            erase.write(cast_slice_mut(out), planar, |_, value| f16::from_f32(value))
        }
        SampleType::Float(_) => erase.write(cast_slice_mut(out), planar, |_, value| value),
    }
}

/// Erases a box of 8-bit planes, with the levels that `output` converts to the nearest values.
pub fn in_planes(out: &mut [u8], shape: Shape, area: [usize; 4], with: Eraser, output: SampleType) {
    let offset_and_scale = |channel: usize| match output {
        SampleType::Bytes => [0.0, 1.0],
        SampleType::Table(tables) if is_integer(tables) => [0.0, 1.0 / 257.0],
        SampleType::Table(tables) => {
            let [black, white] =
                [0, 255].map(|level| f16::from_bits(tables[channel][level]).to_f32());
            let scale = 255.0 / (white - black);
            [-black * scale, scale]
        }
        SampleType::Float(pairs) => pairs[channel],
    };
    let pairs = [0, 1, 2].map(|channel| offset_and_scale(channel % shape.colors()));
    Erase::new(shape, area, with, output).write(out, true, |channel, value| {
        let [offset, scale] = pairs[channel];
        (offset + scale * value + 0.5) as u8
    })
}

struct Erase {
    shape: Shape,
    area: [usize; 4],
    with: Eraser,
    /// The mean and the standard deviation of noise.
    noise: [f32; 2],
}

impl Erase {
    fn new(shape: Shape, area: [usize; 4], with: Eraser, output: SampleType) -> Self {
        let noise = match output {
            SampleType::Bytes => [128.0, 64.0],
            SampleType::Table(tables) if is_integer(tables) => [32768.0, 16384.0],
            _ => [0.0, 1.0],
        };
        Self {
            shape,
            area,
            with,
            noise,
        }
    }

    /// `convert` takes a channel and a value.
    fn write<T>(&self, out: &mut [T], planar: bool, convert: impl Fn(usize, f32) -> T) {
        let (shape, [left, top, width, height]) = (self.shape, self.area);
        let (channel_step, pixel_step) = match planar {
            true => (shape.pixels(), 1),
            false => (1, shape.channels),
        };
        let (normal, [mean, deviation]) = (&*NORMAL, self.noise);
        for y in top..top.saturating_add(height).min(shape.height) {
            for x in left..left.saturating_add(width).min(shape.width) {
                let pixel = y * shape.width + x;
                let values = match self.with {
                    Eraser::Constant(values) => values,
                    Eraser::Noise(key) => {
                        let bits = split_mix(key, pixel as u64);
                        let value = |shift| normal[(bits >> shift) as usize % QUANTILES];
                        [0, 16, 32].map(|shift: u32| mean + deviation * value(shift))
                    }
                };
                for (channel, &value) in values.iter().enumerate().take(shape.colors()) {
                    out[channel * channel_step + pixel * pixel_step] = convert(channel, value);
                }
            }
        }
    }
}

/// Returns number `index` of the SplitMix64 sequence that starts at `key`. The hash that derives
/// keys does twice this work.
fn split_mix(key: u64, index: u64) -> u64 {
    let bits = key.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Whether 16-bit tables hold integers. As a float16, their white would be NaN.
fn is_integer(tables: &[[u16; 256]]) -> bool {
    tables[0][255] == u16::MAX
}
