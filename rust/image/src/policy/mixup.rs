//! Mixup and cutmix: drawing how two samples are mixed, and mixing them in place.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::random::Random;
use crate::Simd;

/// The options of `Dataset.mixup`. At least one of `alpha` and `cutmix` is above 0.
pub struct Mixup {
    pub alpha: f64,
    pub cutmix: f64,
    pub probability: f64,
    pub switch: f64,
}

/// The layout of one sample: `planes` pictures of `height` rows, with `channels` numbers a pixel.
#[derive(Clone, Copy)]
pub struct Shape {
    pub planes: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// What two samples exchange.
#[derive(Clone, Debug, PartialEq)]
pub enum Mix {
    /// Each takes this share of the other.
    Blend(f64),
    /// They swap a box.
    Cut {
        rows: Range<usize>,
        columns: Range<usize>,
    },
}

impl Mixup {
    pub fn draw(&self, key: u64, shape: Shape) -> Mix {
        let mut random = Random::new(key);
        if !random.chance(self.probability) {
            return Mix::Blend(0.0);
        }
        let switches = random.chance(self.switch);
        if self.alpha > 0.0 && !(switches && self.cutmix > 0.0) {
            return Mix::Blend(random.beta(self.alpha));
        }
        // The box has the picture's shape and a uniform centre, and is then clipped.
        let side = random.beta(self.cutmix).sqrt();
        let [rows, columns] = [shape.height, shape.width].map(|size| {
            let (extent, centre) = ((size as f64 * side) as usize, random.below(size));
            centre.saturating_sub(extent / 2)..size.min(centre + extent.div_ceil(2))
        });
        Mix::Cut { rows, columns }
    }
}

impl Mix {
    /// Returns the share of each sample that comes from the other.
    pub fn share(&self, shape: Shape) -> f64 {
        match self {
            Mix::Blend(share) => *share,
            Mix::Cut { rows, columns } => {
                (rows.len() * columns.len()) as f64 / (shape.height * shape.width) as f64
            }
        }
    }

    /// Mixes two samples of the shape that this was drawn for.
    pub fn apply<T: Blend>(&self, simd: Simd, shape: Shape, first: &mut [T], second: &mut [T]) {
        match self {
            Mix::Blend(0.0) => {}
            Mix::Blend(share) => simd.run(
                #[inline(always)]
                || T::blend(simd, first, second, *share),
            ),
            Mix::Cut { rows, columns } => {
                for plane in 0..shape.planes {
                    for row in rows.clone() {
                        let pixel = (plane * shape.height + row) * shape.width + columns.start;
                        let run = pixel * shape.channels..(pixel + columns.len()) * shape.channels;
                        first[run.clone()].swap_with_slice(&mut second[run]);
                    }
                }
            }
        }
    }
}

/// A type of number that samples can hold.
pub trait Blend: Sized {
    /// Moves each number by `share` of the way towards the one in the other slice.
    fn blend(simd: Simd, first: &mut [Self], second: &mut [Self], share: f64);
}

macro_rules! blend_integers {
    ($($type:ty),*) => {$(
        impl Blend for $type {
            #[inline(always)]
            fn blend(_: Simd, first: &mut [Self], second: &mut [Self], share: f64) {
                // With a weight of 15 bits, the product of a 16-bit difference fits an `i32`.
                let weight = (share * 32768.0).round() as i32;
                for (a, b) in first.iter_mut().zip(second) {
                    let (x, y) = (i32::from(*a), i32::from(*b));
                    let step = ((y - x) * weight + 16384) >> 15;
                    (*a, *b) = ((x + step) as Self, (y - step) as Self);
                }
            }
        }
    )*};
}
blend_integers!(u8, u16);

macro_rules! blend_floats {
    ($($type:ty),*) => {$(
        impl Blend for $type {
            #[inline(always)]
            fn blend(_: Simd, first: &mut [Self], second: &mut [Self], share: f64) {
                let (own, other) = ((1.0 - share) as Self, share as Self);
                for (a, b) in first.iter_mut().zip(second) {
                    (*a, *b) = (*a * own + *b * other, *b * own + *a * other);
                }
            }
        }
    )*};
}
blend_floats!(f32, f64);

impl Blend for f16 {
    #[inline(always)]
    fn blend(simd: Simd, first: &mut [Self], second: &mut [Self], share: f64) {
        const CHUNK: usize = 1024;
        let done = match simd.avx2() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `Simd` has detected AVX2, and the guard has detected F16C.
            true if is_x86_feature_detected!("f16c") => unsafe { blend_f16c(first, second, share) },
            _ => 0,
        };
        let (first, second) = (&mut first[done..], &mut second[done..]);
        let (mut x, mut y) = ([0.0; CHUNK], [0.0; CHUNK]);
        for (a, b) in first.chunks_mut(CHUNK).zip(second.chunks_mut(CHUNK)) {
            let (x, y) = (&mut x[..a.len()], &mut y[..b.len()]);
            a.convert_to_f32_slice(x);
            b.convert_to_f32_slice(y);
            f32::blend(simd, x, y, share);
            a.convert_from_f32_slice(x);
            b.convert_from_f32_slice(y);
        }
    }
}

/// Blends whole vectors of eight numbers, and returns how many numbers that covers. It is several
/// times as fast as `half`'s conversions, which cannot be inlined.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn blend_f16c(first: &mut [f16], second: &mut [f16], share: f64) -> usize {
    use std::arch::x86_64::*;

    let (own, other) = (
        _mm256_set1_ps((1.0 - share) as f32),
        _mm256_set1_ps(share as f32),
    );
    let blend = |x, y| {
        let sum = _mm256_add_ps(_mm256_mul_ps(x, own), _mm256_mul_ps(y, other));
        bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(sum))
    };
    for (a, b) in first
        .as_chunks_mut::<8>()
        .0
        .iter_mut()
        .zip(second.as_chunks_mut::<8>().0)
    {
        let (x, y) = (
            _mm256_cvtph_ps(bytemuck::cast(*a)),
            _mm256_cvtph_ps(bytemuck::cast(*b)),
        );
        (*a, *b) = (blend(x, y), blend(y, x));
    }
    first.len() / 8 * 8
}

/// Mixes two samples that are given as bytes, aligned for their type.
pub type MixBytes = fn(&Mix, Simd, Shape, &mut [u8], &mut [u8]);

/// Returns the function that mixes samples of the NumPy dtype of this name.
pub fn for_dtype(name: &str) -> Option<MixBytes> {
    fn mix<T: Blend + bytemuck::Pod>(
        mix: &Mix,
        simd: Simd,
        shape: Shape,
        a: &mut [u8],
        b: &mut [u8],
    ) {
        let [a, b] = [a, b].map(bytemuck::cast_slice_mut);
        mix.apply::<T>(simd, shape, a, b);
    }
    Some(match name {
        "uint8" => mix::<u8>,
        "uint16" => mix::<u16>,
        "float16" => mix::<f16>,
        "float32" => mix::<f32>,
        "float64" => mix::<f64>,
        _ => return None,
    })
}
