//! Resampling and log-mel spectrograms.
//!
//! Results are the same bytes on every processor: sums have a fixed order, no multiplication is
//! fused with an addition, and tables come from the `libm` crate rather than the system's library.

#![forbid(unsafe_code)]

mod bands;
mod fft;
mod mel;
mod resample;
#[cfg(test)]
mod tests;

pub use fearless_simd::Level;
pub use mel::{LogMel, Settings, Style, Window};
pub use resample::Resampler;

/// The number of floats in a vector. It is the same on every processor, as the order of sums must be.
const LANES: usize = 16;
