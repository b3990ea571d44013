//! Checks that every instruction set gives the same bytes. The Python tests check the values.

use crate::{Level, LogMel, Resampler, Settings, Style, Window};

fn noise() -> Vec<f32> {
    let hash = |n: u32| (n * n).wrapping_mul(2_654_435_761) as i32;
    (0..9000).map(|n| hash(n) as f32 / 4e9).collect()
}

fn assert_same_bytes(length: usize, write: impl Fn(Level, &mut [f32])) {
    let bits = |level: Level| {
        let mut out = vec![f32::NAN; length];
        write(level, &mut out);
        assert!(out.iter().all(|value| value.is_finite()));
        out.into_iter().map(f32::to_bits).collect::<Vec<_>>()
    };
    let expected = bits(Level::baseline());
    assert!(bits(Level::new()) == expected);
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = Level::new().as_avx2() {
        assert!(bits(Level::Avx2(avx2)) == expected);
    }
}

#[test]
fn resampling_is_the_same_on_every_instruction_set() {
    for (from, to) in [(48000, 16000), (44100, 16000), (8000, 8001)] {
        let (resampler, samples) = (Resampler::new(from, to), noise());
        let length = (9000 * to).div_ceil(from) as usize;
        assert_same_bytes(length, |level, out| {
            resampler.write(level, &samples, 9000, 0, out)
        });
    }
}

#[test]
fn spectrograms_are_the_same_on_every_instruction_set() {
    for (style, fft_size) in [
        (Style::Whisper, 400),
        (Style::Kaldi, 512),
        (Style::Nemo, 420),
        (Style::Librosa, 486),
    ] {
        let settings = Settings {
            style,
            rate: 16000,
            bands: 80,
            frame_length: 400,
            hop: 160,
            fft_size,
            window: Window::Hann,
            min_frequency: 0.0,
            max_frequency: 8000.0,
            scale: 1.0,
            normalize: style == Style::Nemo,
        };
        let mel = LogMel::new(settings).unwrap();
        assert_same_bytes(80 * mel.frames(12000), |level, out| {
            assert!(mel.write(level, &noise(), 12000, out));
        });
    }
}
