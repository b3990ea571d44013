//! The triangular filters that sum a power spectrum into mel bands.

use fearless_simd::{f32x16, prelude::*};

use crate::mel::{Settings, Style};

/// A band's weights for the frequency bins from `first` on.
pub struct Band {
    first: usize,
    weights: Vec<f32>,
}

impl Band {
    #[inline(always)]
    pub fn energy<S: Simd>(&self, simd: S, powers: &[f32x16<S>]) -> f32x16<S> {
        let mut sum = f32x16::splat(simd, 0.0);
        for (&power, &weight) in powers[self.first..].iter().zip(&self.weights) {
            sum += power * weight;
        }
        sum
    }
}

/// Kaldi's triangles are straight on its mel scale, and have a height of one. The others are
/// Slaney's: straight in hertz, with an area of one.
pub fn bands(settings: &Settings) -> Vec<Band> {
    let kaldi = settings.style == Style::Kaldi;
    let to_mel = if kaldi { kaldi_mel } else { slaney_mel };
    let (low, high) = (settings.min_frequency, settings.max_frequency);
    let step = (to_mel(high) - to_mel(low)) / (settings.bands + 1) as f64;
    let corner = |number: usize| {
        let mel = to_mel(low) + step * number as f64;
        if kaldi { mel } else { slaney_hertz(mel) }
    };
    let bins: Vec<f64> = (0..=settings.fft_size / 2)
        .map(|bin| bin as f64 * f64::from(settings.rate) / settings.fft_size as f64)
        .map(|hertz| if kaldi { kaldi_mel(hertz) } else { hertz })
        .collect();
    let band = |number: usize| {
        let [left, peak, right] = [number, number + 1, number + 2].map(corner);
        let height = if kaldi { 1.0 } else { 2.0 / (right - left) };
        let first = bins.partition_point(|&at| at <= left);
        let weights = (bins[first..].iter().take_while(|&&at| at < right))
            .map(|at| ((at - left) / (peak - left)).min((right - at) / (right - peak)))
            .map(|weight| (weight * height) as f32)
            .collect();
        Band { first, weights }
    };
    (0..settings.bands).map(band).collect()
}

fn kaldi_mel(hertz: f64) -> f64 {
    1127.0 * libm::log(1.0 + hertz / 700.0)
}

/// Slaney's scale is linear up to 15 mels at 1,000 Hz. Above, 27 mels are a factor of 6.4.
fn slaney_mel(hertz: f64) -> f64 {
    if hertz < 1000.0 {
        return hertz * 15.0 / 1000.0;
    }
    15.0 + 27.0 * libm::log(hertz / 1000.0) / libm::log(6.4)
}

fn slaney_hertz(mel: f64) -> f64 {
    if mel < 15.0 {
        return mel * 1000.0 / 15.0;
    }
    1000.0 * libm::pow(6.4, (mel - 15.0) / 27.0)
}
