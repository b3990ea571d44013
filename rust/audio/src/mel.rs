//! Log-mel spectrograms, in the conventions of several speech toolkits.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG10_E};
use std::f64::consts::TAU;

use fearless_simd::{Level, dispatch, f32x16, i32x16, prelude::*};

use crate::LANES;
use crate::bands::{Band, bands};
use crate::fft::{Complex, Fft};

const PREEMPHASIS: f32 = 0.97;

/// Whose conventions to follow. `docs/reference/spectrograms.md` lists them.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Whisper,
    Kaldi,
    Nemo,
    Librosa,
}

#[derive(Clone, Copy)]
pub enum Window {
    Hann,
    Hamming,
    Povey,
}

/// Lengths are in samples, and frequencies in hertz.
#[derive(Clone)]
pub struct Settings {
    pub style: Style,
    pub rate: u32,
    pub bands: usize,
    pub frame_length: usize,
    pub hop: usize,
    pub fft_size: usize,
    pub window: Window,
    pub min_frequency: f64,
    pub max_frequency: f64,
    /// The factor by which samples are multiplied.
    pub scale: f64,
    /// Whether each band gets a mean of 0 and a standard deviation of 1.
    pub normalize: bool,
}

pub struct LogMel {
    settings: Settings,
    window: Vec<f32>,
    fft: Fft,
    bands: Vec<Band>,
}

impl LogMel {
    /// Returns `None` if the lengths are impossible.
    pub fn new(settings: Settings) -> Option<Self> {
        let length = settings.frame_length;
        if !(2..=settings.fft_size).contains(&length) || settings.hop == 0 {
            return None;
        }
        let symmetric = matches!(settings.style, Style::Kaldi | Style::Nemo);
        let weight = |index: usize| {
            let cosine = libm::cos(TAU * index as f64 / (length - usize::from(symmetric)) as f64);
            let weight = match settings.window {
                Window::Hann => 0.5 - 0.5 * cosine,
                Window::Hamming => 0.54 - 0.46 * cosine,
                Window::Povey => libm::pow(0.5 - 0.5 * cosine, 0.85),
            };
            // Halving the samples cancels the factor of four in `Fft::powers`.
            (weight * settings.scale / 2.0) as f32
        };
        Some(Self {
            window: (0..length).map(weight).collect(),
            fft: Fft::new(settings.fft_size)?,
            bands: bands(&settings),
            settings,
        })
    }

    /// Returns the number of frames that so many samples give.
    pub fn frames(&self, samples: usize) -> usize {
        let (hop, length) = (self.settings.hop, self.settings.frame_length);
        match self.settings.style {
            Style::Whisper | Style::Nemo => samples / hop,
            Style::Kaldi => (samples + hop).saturating_sub(length) / hop,
            Style::Librosa => samples / hop + 1,
        }
    }

    /// Returns how many frames are not padding, when `samples` are padded to `padded`.
    pub fn own_frames(&self, samples: usize, padded: usize) -> usize {
        if self.settings.style != Style::Whisper {
            return self.frames(samples);
        }
        samples.div_ceil(self.settings.hop).min(self.frames(padded))
    }

    /// Fills `out`, which has a row of `frames(padded)` levels for each band. Whisper's style pads
    /// the samples with silence, and the others pad the levels with zeros.
    ///
    /// Returns false if the samples are not finite, or so large that their power is not.
    pub fn write(&self, level: Level, samples: &[f32], padded: usize, out: &mut [f32]) -> bool {
        dispatch!(level, simd => self.write_levels(simd, samples, padded, out))
    }

    #[inline(always)]
    fn write_levels<S: Simd>(
        &self,
        simd: S,
        samples: &[f32],
        padded: usize,
        out: &mut [f32],
    ) -> bool {
        let (width, own) = (self.frames(padded), self.own_frames(samples.len(), padded));
        assert!(own > 0 && samples.len() <= padded && out.len() == width * self.bands.len());
        let style = self.settings.style;
        // Whisper's frames of padding are silent, unless they reach back to the samples.
        let computed = match style {
            Style::Whisper => width.min((samples.len() + self.lead()) / self.settings.hop + 1),
            _ => own,
        };
        let emphasized = (style == Style::Nemo).then(|| emphasize(samples));
        let samples = emphasized.as_deref().unwrap_or(samples);
        let Some(peak) = self.write_logs(simd, samples, padded, computed, out) else {
            return false;
        };
        // The levels are `(max(log, lowest) + offset) * unit`. 80 dB are a factor of 1e8.
        let (lowest, offset, unit) = match style {
            Style::Whisper => (peak - 8.0 / LOG10_E, 4.0 / LOG10_E, LOG10_E / 4.0),
            Style::Librosa => (peak - 8.0 / LOG10_E, 0.0, 10.0 * LOG10_E),
            Style::Kaldi | Style::Nemo => (f32::MIN, 0.0, 1.0),
        };
        let level = |log: f32| (log.max(lowest) + offset) * unit;
        let silence = level(self.log(f32x16::splat(simd, 0.0))[0]);
        for row in out.chunks_exact_mut(width) {
            for value in &mut row[..computed] {
                *value = level(*value);
            }
            if self.settings.normalize {
                normalize(&mut row[..own], style == Style::Nemo);
                row[own..].fill(0.0);
            } else {
                row[computed..].fill(if style == Style::Whisper {
                    silence
                } else {
                    0.0
                });
            }
        }
        true
    }

    /// The number of samples by which the first frame starts before the audio.
    fn lead(&self) -> usize {
        match self.settings.style {
            Style::Kaldi => 0,
            _ => self.settings.frame_length.div_ceil(2),
        }
    }

    #[inline(always)]
    fn log<S: Simd>(&self, energy: f32x16<S>) -> f32x16<S> {
        ln(match self.settings.style {
            Style::Nemo => energy + f32::EPSILON / 2.0,
            Style::Kaldi => energy.max(f32::EPSILON),
            Style::Whisper | Style::Librosa => energy.max(1e-10),
        })
    }

    /// Writes the natural logarithms of the first `count` frames' energies, and returns the
    /// largest. Returns `None` if an energy is not finite.
    #[inline(always)]
    fn write_logs<S: Simd>(
        &self,
        simd: S,
        samples: &[f32],
        padded: usize,
        count: usize,
        out: &mut [f32],
    ) -> Option<f32> {
        let (hop, length) = (self.settings.hop, self.settings.frame_length);
        let zero = f32x16::splat(simd, 0.0);
        let mut frames = vec![zero; self.settings.fft_size];
        let mut scratch = vec![Complex(zero, zero); self.settings.fft_size / 2];
        let columns = LANES + (length - 1) / hop;
        let (mut edge, mut table) = (Vec::new(), vec![0.0; hop.min(length) * columns]);
        let (mut peaks, mut checks) = (zero + f32::MIN, zero);
        let width = self.frames(padded);
        for first in (0..count).step_by(LANES) {
            let start = (first * hop) as isize - self.lead() as isize;
            let span = self.span(samples, padded, start, columns * hop, &mut edge);
            self.cut_frames(simd, span, &mut table, &mut frames);
            self.fft.powers(&mut frames, &mut scratch);
            let used = LANES.min(count - first);
            for (band, row) in self.bands.iter().zip(out.chunks_exact_mut(width)) {
                let energy = band.energy(simd, &frames);
                let mut logs = self.log(energy);
                checks += energy * 0.0; // This stays 0 unless an energy is infinite or NaN.
                if used == LANES {
                    logs.store_slice(&mut row[first..first + LANES]);
                } else {
                    row[first..count].copy_from_slice(&logs.as_mut_slice()[..used]);
                    logs.as_mut_slice()[used..].fill(f32::MIN);
                }
                peaks = peaks.max(logs);
            }
        }
        let peak = peaks.to_array().into_iter().fold(f32::MIN, f32::max);
        (checks.to_array() == [0.0; LANES]).then_some(peak)
    }

    /// Returns `length` samples from `start`. Outside the audio they are put together in `edge`.
    fn span<'a>(
        &self,
        samples: &'a [f32],
        padded: usize,
        start: isize,
        length: usize,
        edge: &'a mut Vec<f32>,
    ) -> &'a [f32] {
        if start >= 0 && start as usize + length <= samples.len() {
            return &samples[start as usize..][..length];
        }
        let (reflects, last) = (self.settings.style == Style::Whisper, padded as isize - 1);
        edge.clear();
        edge.extend((start..start + length as isize).map(|mut index| {
            if reflects && !(0..=last).contains(&index) {
                index = last - (index.rem_euclid((2 * last).max(1)) - last).abs();
            }
            samples.get(index as usize).copied().unwrap_or(0.0)
        }));
        edge
    }

    /// Fills each lane of `frames` with a windowed frame of `span`, and then zeros.
    #[inline(always)]
    fn cut_frames<S: Simd>(
        &self,
        simd: S,
        span: &[f32],
        table: &mut [f32],
        frames: &mut [f32x16<S>],
    ) {
        let hop = self.settings.hop;
        let (frames, zeros) = frames.split_at_mut(self.window.len());
        zeros.fill(f32x16::splat(simd, 0.0));
        // Each hop of samples becomes a column of the table. Sixteen neighbours in one of its rows
        // are then the same sample of sixteen frames.
        let columns = span.len() / hop;
        for (column, samples) in span.chunks_exact(hop).enumerate() {
            for (row, &sample) in table.chunks_exact_mut(columns).zip(samples) {
                row[column] = sample;
            }
        }
        for (column, part) in frames.chunks_mut(hop).enumerate() {
            for (samples, row) in part.iter_mut().zip(table.chunks_exact(columns)) {
                *samples = f32x16::from_slice(simd, &row[column..][..LANES]);
            }
        }
        if self.settings.style == Style::Kaldi {
            let mut sum = f32x16::splat(simd, 0.0);
            for &samples in frames.iter() {
                sum += samples;
            }
            let mean = sum * (1.0 / frames.len() as f32);
            let mut previous = frames[0] - mean;
            for samples in frames.iter_mut() {
                let centred = *samples - mean;
                (*samples, previous) = (centred - previous * PREEMPHASIS, centred);
            }
        }
        for (samples, &weight) in frames.iter_mut().zip(&self.window) {
            *samples *= weight;
        }
    }
}

/// The natural logarithm of positive, normal numbers, to about one part in ten million.
#[inline(always)]
fn ln<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Split the number into a power of two and a factor between √½ and √2.
    let bits: i32x16<S> = x.bitcast();
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let factor: f32x16<S> = (bits - (exponent << 23)).bitcast();
    // ln(factor) = 2 atanh(s), whose series converges quickly because |s| < 0.172.
    let s = (factor - 1.0) / (factor + 1.0);
    let z = s * s;
    let series = ((z * (2.0 / 7.0) + 2.0 / 5.0) * z + 2.0 / 3.0) * z + 2.0;
    exponent.to_float::<f32x16<S>>() * LN_2 + s * series
}

fn emphasize(samples: &[f32]) -> Vec<f32> {
    let rest = samples
        .windows(2)
        .map(|pair| pair[1] - PREEMPHASIS * pair[0]);
    samples.first().copied().into_iter().chain(rest).collect()
}

/// Gives a band a mean of 0 and a standard deviation of 1. A constant band becomes 0.
#[inline(always)]
fn normalize(levels: &mut [f32], unbiased: bool) {
    let count = levels.len();
    let mean = sum(levels, |level| level) / count as f64;
    let squares = sum(levels, |level| (level - mean) * (level - mean));
    let deviation = (squares / (count - usize::from(unbiased)).max(1) as f64).sqrt();
    let factor = 1.0 / (deviation + 1e-5);
    for level in levels {
        *level = ((f64::from(*level) - mean) * factor) as f32;
    }
}

#[inline(always)]
fn sum(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let mut sums = [0.0; LANES];
    for chunk in values.chunks(LANES) {
        for (sum, &value) in sums.iter_mut().zip(chunk) {
            *sum += term(value.into());
        }
    }
    sums.iter().sum()
}
