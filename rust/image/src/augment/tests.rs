//! Compares the instruction sets, of which Python can select only two.

use super::*;
use crate::Filter;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    /// Returns a multiple of 1/1000 between `-limit` and `limit`.
    fn within(&mut self, limit: usize) -> f64 {
        self.below(2000 * limit) as f64 / 1000.0 - limit as f64
    }

    fn step(&mut self) -> Step {
        let factor = self.within(2) as f32 + 1.0;
        match self.below(20) {
            0 => Step::Invert,
            1 => Step::Posterize {
                bits: self.below(9) as u8,
            },
            2 => Step::Solarize {
                threshold: self.below(257) as u16,
            },
            3 => Step::SolarizeAdd {
                add: self.below(256) as u8,
                threshold: 128,
            },
            4 => Step::AutoContrast,
            5 => Step::Equalize,
            6 => Step::Brightness(factor),
            7 => Step::Contrast(factor),
            8 => Step::Saturation(factor),
            9 => Step::Sharpness(factor),
            10 => Step::Hue(factor),
            11 => Step::Grayscale,
            12 => Step::Blur {
                sigma: factor.abs(),
                radius: self.below(12),
            },
            13 => Step::Erase {
                area: [0; 4].map(|_| self.below(30)),
                with: Eraser::Noise(self.0),
            },
            _ => Step::Warp {
                // Some entries stay those of the identity, which gives shears and translations.
                matrix: [(1, 1), (0, 1), (0, 9), (0, 1), (1, 1), (0, 9)].map(
                    |(identity, limit)| {
                        f64::from(identity) + self.below(2) as f64 * self.within(limit)
                    },
                ),
                filter: [Filter::Bilinear, Filter::Bicubic, Filter::Nearest][self.below(3)],
                fill: [1, 2, 3, 4],
            },
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bytes() {
    let (mut random, best) = (Random(0), Simd::detect());
    let mut augmenters =
        [Simd::PORTABLE, best.without_avx512(), best].map(|simd| (simd, Augmenter::default()));
    for _ in 0..600 {
        let [width, height] = [150, 20].map(|most| {
            let most = [3, most][random.below(4).min(1)];
            1 + random.below(most)
        });
        let channels = 1 + random.below(4);
        let picture: Vec<_> = (0..width * height * channels)
            .map(|_| random.below(256) as u8)
            .collect();
        let steps: Vec<_> = (0..1 + random.below(3)).map(|_| random.step()).collect();
        let [portable, avx2, best] = augmenters.each_mut().map(|(simd, augmenter)| {
            augmenter
                .picture(width, height, channels)
                .bytes
                .copy_from_slice(&picture);
            let mut out = vec![0; picture.len()];
            let format = Format {
                samples: SampleType::Bytes,
                planar: false,
            };
            augmenter.run(
                *simd,
                &steps,
                &mut Target {
                    bytes: &mut out,
                    channels,
                    format,
                },
            );
            out
        });
        assert!(
            portable == avx2 && avx2 == best,
            "{width} x {height}: {steps:?}"
        );
    }
}

#[test]
fn a_step_survives_its_row() {
    let mut random = Random(1);
    for step in (0..200).map(|_| random.step()).chain([Step::User(3)]) {
        assert_eq!(Step::from_row(&step.to_row()), Some(step));
    }
}
