//! Resampling with a Kaiser-windowed sinc filter, whose parameters are FFmpeg's defaults.

use std::f64::consts::PI;
use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use crate::LANES;

/// The filter's length in periods of twice its cutoff frequency.
const FILTER_PERIODS: f64 = 32.0;
/// The cutoff, as a share of the highest frequency that the output can hold.
const CUTOFF: f64 = 0.97;
const KAISER_BETA: f64 = 9.0;
/// Where outputs lie at more positions between two inputs, filters are interpolated.
const MAX_PHASES: u64 = 1024;

#[derive(Clone)]
#[repr(align(64))]
struct Weights([f32; LANES]);

pub struct Resampler {
    /// `inputs` samples become `outputs` samples. The two have no common factor.
    inputs: u64,
    outputs: u64,
    taps: usize,
    phases: u64,
    /// A filter for each phase and one more, each padded with zeros to whole vectors.
    filters: Vec<Weights>,
}

impl Resampler {
    /// Both rates must be above zero.
    pub fn new(from_rate: u32, to_rate: u32) -> Self {
        let common = gcd(from_rate, to_rate);
        let (inputs, outputs) = (u64::from(from_rate / common), u64::from(to_rate / common));
        let cutoff = (f64::from(to_rate) * CUTOFF / f64::from(from_rate)).min(1.0);
        let taps = ((FILTER_PERIODS / cutoff).ceil() as usize).next_multiple_of(2);
        let phases = outputs.min(MAX_PHASES);
        let weight = |tap: usize, phase: u64| {
            let distance = (tap + 1) as f64 - (taps / 2) as f64 - phase as f64 / phases as f64;
            let (angle, place) = (PI * distance * cutoff, 2.0 * distance / taps as f64);
            let sinc = if angle == 0.0 {
                1.0
            } else {
                libm::sin(angle) / angle
            };
            sinc * bessel_i0(KAISER_BETA * (1.0 - place * place).max(0.0).sqrt())
        };
        let total: f64 = (0..taps).map(|tap| weight(tap, 0)).sum();
        let width = taps.div_ceil(LANES);
        let mut filters = vec![Weights([0.0; LANES]); (phases as usize + 1) * width];
        for (phase, filter) in (0..).zip(filters.chunks_exact_mut(width)) {
            for tap in 0..taps {
                filter[tap / LANES].0[tap % LANES] = (weight(tap, phase) / total) as f32;
            }
        }
        // As in FFmpeg, the extra filter is the first one moved by a sample. Its last weight wraps
        // around to the start if the taps are a multiple of 8, and is otherwise a further tap.
        if !taps.is_multiple_of(8) {
            let extra = &mut filters[phases as usize * width..];
            extra[taps / LANES].0[taps % LANES] = std::mem::take(&mut extra[0].0[0]);
        }
        Self {
            inputs,
            outputs,
            taps,
            phases,
            filters,
        }
    }

    /// Returns the samples that some outputs need, of a track of `length` samples.
    pub fn span(&self, outputs: Range<u64>, length: u64) -> Range<u64> {
        let (first, last) = (self.position(outputs.start), self.position(outputs.end));
        let reach = (self.taps / 2 + LANES) as u64;
        first.0.saturating_sub(reach)..length.min(last.0 + reach)
    }

    /// Returns the input sample at or before an output, and the rest in units of `1 / outputs`.
    fn position(&self, output: u64) -> (u64, u64) {
        let rest = output % self.outputs * self.inputs;
        let whole = output / self.outputs * self.inputs;
        (whole + rest / self.outputs, rest % self.outputs)
    }

    /// Fills `out` with the outputs from `start` on, given the `samples` of their `span`.
    pub fn write(&self, level: Level, samples: &[f32], length: u64, start: u64, out: &mut [f32]) {
        dispatch!(level, simd => self.filter(simd, samples, length, start, out));
    }

    #[inline(always)]
    fn filter<S: Simd>(&self, simd: S, samples: &[f32], length: u64, start: u64, out: &mut [f32]) {
        let span = self.span(start..start + out.len() as u64, length);
        assert!(!span.is_empty() && samples.len() as u64 == span.end - span.start);
        let width = self.taps.div_ceil(LANES);
        let (step, rest_step) = (self.inputs / self.outputs, self.inputs % self.outputs);
        let (centre, mut rest) = self.position(start);
        // The index in `samples` of the filter's first tap.
        let mut first = (centre - span.start) as isize + 1 - (self.taps / 2) as isize;
        let filter = |phase: u64| &self.filters[phase as usize * width..][..width];
        let mut edge = Vec::new();
        let mut sums = [f32x16::splat(simd, 0.0); LANES];
        let mut done = 0;
        while done < out.len() {
            if let Some(inputs) = samples.get(first as usize..) {
                // The most common conversions divide the rate by two or three.
                let count = match (self.inputs, self.outputs, width) {
                    (2, 1, 5) => decimate::<S, 2, 5>(simd, filter(0), inputs, &mut out[done..]),
                    (3, 1, 7) => decimate::<S, 3, 7>(simd, filter(0), inputs, &mut out[done..]),
                    _ => 0,
                };
                (done, first) = (done + count, first + (count * step as usize) as isize);
            }
            let used = LANES.min(out.len() - done);
            let outputs = &mut out[done..done + used];
            done += used;
            for sum in &mut sums[..outputs.len()] {
                let inputs = match samples.get(first as usize..) {
                    Some(inputs) if inputs.len() >= width * LANES => inputs,
                    _ => mirrored(samples, first, width * LANES, &mut edge),
                };
                *sum = if self.phases == self.outputs {
                    dot(simd, filter(rest), inputs)
                } else {
                    let phase = rest * MAX_PHASES / self.outputs;
                    let share = (rest * MAX_PHASES % self.outputs) as f32 / self.outputs as f32;
                    let low = dot(simd, filter(phase), inputs);
                    low + (dot(simd, filter(phase + 1), inputs) - low) * share
                };
                let carry = u64::from(rest + rest_step >= self.outputs);
                rest = rest + rest_step - carry * self.outputs;
                first += (step + carry) as isize;
            }
            outputs.copy_from_slice(&totals(sums).as_slice()[..outputs.len()]);
        }
    }
}

/// Writes an output for every `STEP` inputs, as far as whole blocks fit, and returns their number.
///
/// Outputs that are `LANES` apart need the same vectors of inputs, which are loaded only once.
#[inline(always)]
fn decimate<S: Simd, const STEP: usize, const WIDTH: usize>(
    simd: S,
    filter: &[Weights],
    inputs: &[f32],
    out: &mut [f32],
) -> usize {
    const VECTORS: usize = 4;
    let (filter, mut done) = (&filter[..WIDTH], 0);
    let mut sums = [[f32x16::splat(simd, 0.0); LANES]; VECTORS];
    for block in out.as_chunks_mut::<{ VECTORS * LANES }>().0 {
        let Some(inputs) = inputs[done * STEP..].get(..(VECTORS * STEP + WIDTH) * LANES) else {
            break;
        };
        for lane in 0..LANES {
            let inputs = &inputs[lane * STEP..][..((VECTORS - 1) * STEP + WIDTH) * LANES];
            let from = |vector: usize| &inputs[vector * STEP * LANES..];
            [sums[0][lane], sums[1][lane], sums[2][lane], sums[3][lane]] = [
                dot(simd, filter, from(0)),
                dot(simd, filter, from(1)),
                dot(simd, filter, from(2)),
                dot(simd, filter, from(3)),
            ];
        }
        for (outputs, sums) in block.chunks_exact_mut(LANES).zip(&sums) {
            totals(*sums).store_slice(outputs);
        }
        done += block.len();
    }
    done
}

#[inline(always)]
fn dot<S: Simd>(simd: S, filter: &[Weights], inputs: &[f32]) -> f32x16<S> {
    let mut sum = f32x16::splat(simd, 0.0);
    for (weights, inputs) in filter.iter().zip(inputs.as_chunks().0) {
        sum += f32x16::load_array_ref(simd, &weights.0) * f32x16::load_array_ref(simd, inputs);
    }
    sum
}

/// Adds up the lanes of each vector. Every round adds neighbouring lanes, which halves the vectors.
#[inline(always)]
fn totals<S: Simd>(mut sums: [f32x16<S>; LANES]) -> f32x16<S> {
    halve::<S, 8>(&mut sums);
    halve::<S, 4>(&mut sums);
    halve::<S, 2>(&mut sums);
    halve::<S, 1>(&mut sums);
    sums[0]
}

#[inline(always)]
fn halve<S: Simd, const COUNT: usize>(sums: &mut [f32x16<S>; LANES]) {
    for index in 0..COUNT {
        let (low, high) = (sums[2 * index], sums[2 * index + 1]);
        sums[index] = low.unzip_low(high) + low.unzip_high(high);
    }
}

/// Returns `count` samples from `first`, of a track that is mirrored at its ends. As in FFmpeg, the
/// mirror image repeats the last sample but not the first.
#[cold]
fn mirrored<'a>(samples: &[f32], first: isize, count: usize, edge: &'a mut Vec<f32>) -> &'a [f32] {
    let period = 2 * samples.len() - 1;
    edge.clear();
    edge.extend((first..first + count as isize).map(|index| {
        let index = index.unsigned_abs() % period;
        samples[index.min(period - index)]
    }));
    edge
}

/// The modified Bessel function of the first kind. The series is long enough for `KAISER_BETA`.
fn bessel_i0(x: f64) -> f64 {
    (1..=20)
        .rev()
        .fold(1.0, |rest, k| 1.0 + rest * (x * x / f64::from(4 * k * k)))
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
