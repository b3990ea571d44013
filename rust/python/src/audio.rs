//! Resampling and log-mel spectrograms.

use numpy::{PyReadonlyArray1, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_audio::{Level, Settings, Style, Window};

use crate::support::without_gil;

#[pyclass(frozen)]
struct Resampler(stoker_audio::Resampler);

#[pymethods]
impl Resampler {
    #[new]
    fn new(py: Python<'_>, from_rate: u32, to_rate: u32) -> PyResult<Self> {
        without_gil(py, || {
            Self(stoker_audio::Resampler::new(from_rate, to_rate))
        })
    }

    /// Returns the samples that the outputs `start:stop` need, of a track of `length` samples.
    fn span(&self, start: u64, stop: u64, length: u64) -> (u64, u64) {
        let span = self.0.span(start..stop, length);
        (span.start, span.end)
    }

    /// Fills `out` with the outputs from `start` on, given the `samples` of their span.
    fn write(
        &self,
        py: Python<'_>,
        samples: PyReadonlyArray1<'_, f32>,
        length: u64,
        start: u64,
        mut out: PyReadwriteArray1<'_, f32>,
    ) -> PyResult<()> {
        let (samples, out) = (samples.as_slice()?, out.as_slice_mut()?);
        without_gil(py, || {
            self.0.write(Level::new(), samples, length, start, out)
        })
    }
}

/// The options of `stoker.LogMel`, with none left to its default.
#[derive(FromPyObject)]
struct Options {
    style: String,
    bands: usize,
    frame_length: usize,
    hop: usize,
    fft_size: usize,
    window: String,
    min_frequency: f64,
    max_frequency: f64,
    scale: f64,
    normalize: bool,
}

#[pyclass(frozen)]
struct LogMel(stoker_audio::LogMel);

#[pymethods]
impl LogMel {
    #[new]
    fn new(options: Options, rate: u32) -> PyResult<Self> {
        let invalid = || PyValueError::new_err("invalid options for a spectrogram");
        let settings = Settings {
            style: match options.style.as_str() {
                "whisper" => Style::Whisper,
                "kaldi" => Style::Kaldi,
                "nemo" => Style::Nemo,
                "librosa" => Style::Librosa,
                _ => return Err(invalid()),
            },
            window: match options.window.as_str() {
                "hann" => Window::Hann,
                "hamming" => Window::Hamming,
                "povey" => Window::Povey,
                _ => return Err(invalid()),
            },
            rate,
            bands: options.bands,
            frame_length: options.frame_length,
            hop: options.hop,
            fft_size: options.fft_size,
            min_frequency: options.min_frequency,
            max_frequency: options.max_frequency,
            scale: options.scale,
            normalize: options.normalize,
        };
        stoker_audio::LogMel::new(settings)
            .map(Self)
            .ok_or_else(invalid)
    }

    /// Returns the number of frames that are not padding, and the number of all frames.
    fn frames(&self, samples: usize, padded: usize) -> (usize, usize) {
        (self.0.own_frames(samples, padded), self.0.frames(padded))
    }

    /// Fills `out`, of shape (bands, frames). Returns false if the samples are not finite.
    fn write(
        &self,
        py: Python<'_>,
        samples: PyReadonlyArray1<'_, f32>,
        padded: usize,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<bool> {
        let (samples, out) = (samples.as_slice()?, out.as_slice_mut()?);
        without_gil(py, || self.0.write(Level::new(), samples, padded, out))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Resampler>()?;
    module.add_class::<LogMel>()
}
