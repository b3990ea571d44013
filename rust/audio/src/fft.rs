//! The power spectra of sixteen real frames at once, with one frame in each lane.
//!
//! No value ever moves between lanes, so the transform needs no shuffles, and a frame's result does
//! not depend on the others or on the width of the processor's vectors.

use std::f64::consts::TAU;
use std::ops::{Add, Mul, Sub};

use fearless_simd::{f32x16, prelude::*};

#[derive(Clone, Copy)]
pub struct Complex<S: Simd>(pub f32x16<S>, pub f32x16<S>);

/// The real and imaginary part of a point on the unit circle.
type Root = (f32, f32);

/// Returns exp(-2πi · `step` / `steps`).
fn root(step: usize, steps: usize) -> Root {
    let (sine, cosine) = libm::sincos(-TAU * step as f64 / steps as f64);
    (cosine as f32, sine as f32)
}

impl<S: Simd> Complex<S> {
    #[inline(always)]
    fn rotated(self, (re, im): Root) -> Self {
        Self(self.0 * re - self.1 * im, self.0 * im + self.1 * re)
    }

    /// Returns `self + i * other` and `self - i * other`.
    #[inline(always)]
    fn plus_minus_i(self, other: Self) -> (Self, Self) {
        (
            Self(self.0 - other.1, self.1 + other.0),
            Self(self.0 + other.1, self.1 - other.0),
        )
    }

    #[inline(always)]
    fn power(self) -> f32x16<S> {
        self.0 * self.0 + self.1 * self.1
    }
}

impl<S: Simd> Add for Complex<S> {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }
}

impl<S: Simd> Sub for Complex<S> {
    type Output = Self;
    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0, self.1 - other.1)
    }
}

impl<S: Simd> Mul<f32> for Complex<S> {
    type Output = Self;
    #[inline(always)]
    fn mul(self, factor: f32) -> Self {
        Self(self.0 * factor, self.1 * factor)
    }
}

/// One pass, which merges each `radix` neighbouring transforms of `length` points into one.
struct Stage {
    radix: usize,
    length: usize,
    /// For each point, the rotation of each of the transforms.
    twiddles: Vec<Root>,
    /// The roots of unity of order `radix`.
    roots: Vec<Root>,
}

impl Stage {
    #[inline(always)]
    fn run<S: Simd, const RADIX: usize>(&self, data: &mut [Complex<S>]) {
        let roots: [Root; RADIX] = self.roots[..].try_into().unwrap();
        let twiddles = self.twiddles.as_chunks::<RADIX>().0;
        for block in data.chunks_exact_mut(RADIX * self.length) {
            for (point, twiddles) in twiddles.iter().enumerate() {
                let mut values = [block[point]; RADIX];
                for part in 1..RADIX {
                    values[part] = block[part * self.length + point];
                    if point > 0 {
                        values[part] = values[part].rotated(twiddles[part]);
                    }
                }
                let values = butterfly(values, &roots);
                for part in 0..RADIX {
                    block[part * self.length + point] = values[part];
                }
            }
        }
    }
}

/// The Fourier transform of 2, 4 or an odd number of points.
#[inline(always)]
fn butterfly<S: Simd, const N: usize>(x: [Complex<S>; N], roots: &[Root; N]) -> [Complex<S>; N] {
    let mut out = x;
    if N == 2 {
        (out[0], out[1]) = (x[0] + x[1], x[0] - x[1]);
    } else if N == 4 {
        let (even, odd) = (x[0] + x[2], x[1] + x[3]);
        (out[0], out[2]) = (even + odd, even - odd);
        (out[3], out[1]) = (x[0] - x[2]).plus_minus_i(x[1] - x[3]);
    } else {
        // Points j and N - j share a cosine, and have opposite sines.
        for k in 1..N / 2 + 1 {
            out[0] = out[0] + (x[k] + x[N - k]);
            let mut cosines = x[0] + (x[1] + x[N - 1]) * roots[k].0;
            let mut sines = (x[1] - x[N - 1]) * roots[k].1;
            for j in 2..N / 2 + 1 {
                cosines = cosines + (x[j] + x[N - j]) * roots[j * k % N].0;
                sines = sines + (x[j] - x[N - j]) * roots[j * k % N].1;
            }
            (out[k], out[N - k]) = cosines.plus_minus_i(sines);
        }
    }
    out
}

/// A transform of real frames, computed as a complex transform of half as many points.
pub struct Fft {
    stages: Vec<Stage>,
    /// The pair of samples that each point of the first stage holds.
    order: Vec<usize>,
    /// The rotations that combine the transforms of the even and the odd samples.
    rotations: Vec<Root>,
}

impl Fft {
    /// Returns `None` unless `size` is even, and has no prime factor above 7.
    pub fn new(size: usize) -> Option<Self> {
        let (mut stages, mut order) = (Vec::new(), vec![0]);
        while 2 * order.len() != size {
            let length = order.len();
            let divides = |radix: &usize| size > 0 && size.is_multiple_of(2 * length * radix);
            let radix = [5, 7, 3, 4, 2].into_iter().find(divides)?;
            let twiddle = |n: usize| root((n / radix) * (n % radix), length * radix);
            stages.push(Stage {
                radix,
                length,
                twiddles: (0..length * radix).map(twiddle).collect(),
                roots: (0..radix).map(|n| root(n, radix)).collect(),
            });
            let pair = |n: usize| order[n % length] * radix + n / length;
            order = (0..length * radix).map(pair).collect();
        }
        let rotations = (0..=size / 4).map(|bin| root(bin, size)).collect();
        Some(Self {
            stages,
            order,
            rotations,
        })
    }

    /// Replaces the samples in `frames` with four times the power in each of the `size / 2 + 1`
    /// frequency bins. `scratch` has `size / 2` points.
    #[inline(always)]
    pub fn powers<S: Simd>(&self, frames: &mut [f32x16<S>], scratch: &mut [Complex<S>]) {
        for (point, &pair) in scratch.iter_mut().zip(&self.order) {
            *point = Complex(frames[2 * pair], frames[2 * pair + 1]);
        }
        for stage in &self.stages {
            match stage.radix {
                2 => stage.run::<S, 2>(scratch),
                3 => stage.run::<S, 3>(scratch),
                4 => stage.run::<S, 4>(scratch),
                5 => stage.run::<S, 5>(scratch),
                _ => stage.run::<S, 7>(scratch),
            }
        }
        let points = scratch.len();
        for (bin, &rotation) in self.rotations.iter().enumerate() {
            let (low, high) = (
                scratch[bin],
                scratch[if bin > 0 { points - bin } else { 0 }],
            );
            let even = Complex(low.0 + high.0, low.1 - high.1);
            let odd = Complex(low.1 + high.1, high.0 - low.0).rotated(rotation);
            frames[points - bin] = (even - odd).power();
            frames[bin] = (even + odd).power();
        }
    }
}
