//! RandAugment and TrivialAugment, which choose among the same operations and scale them differently.

use super::random::Random;
use super::{Warping, about_centre};
use crate::augment::Step;

#[derive(Clone, Copy)]
pub enum Named {
    AutoContrast,
    Equalize,
    Posterize,
    Solarize,
    Saturation,
    Contrast,
    Brightness,
    Sharpness,
    Rotate,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Invert,
    SolarizeAdd,
}
use Named::*;

impl Named {
    /// The operations in the order of their names in Python. TrivialAugment lacks the last two.
    pub const ALL: [Self; 15] = [
        AutoContrast,
        Equalize,
        Posterize,
        Solarize,
        Saturation,
        Contrast,
        Brightness,
        Sharpness,
        Rotate,
        ShearX,
        ShearY,
        TranslateX,
        TranslateY,
        Invert,
        SolarizeAdd,
    ];

    /// Returns the step for an amount in bits, levels, degrees or pixels, or for a factor.
    fn step(self, amount: f64, size: [f64; 2], warping: Warping) -> Step {
        match self {
            AutoContrast => Step::AutoContrast,
            Equalize => Step::Equalize,
            Invert => Step::Invert,
            Posterize => Step::Posterize { bits: amount as u8 },
            Solarize => Step::Solarize {
                threshold: amount as u16,
            },
            SolarizeAdd => Step::SolarizeAdd {
                add: amount as u8,
                threshold: 128,
            },
            Saturation => Step::Saturation(amount as f32),
            Contrast => Step::Contrast(amount as f32),
            Brightness => Step::Brightness(amount as f32),
            Sharpness => Step::Sharpness(amount as f32),
            Rotate => {
                let (sin, cos) = libm::sincos(amount.to_radians());
                warping.step(about_centre([[cos, -sin], [sin, cos]], size, [0.0; 2]))
            }
            ShearX => warping.step([1.0, amount, 0.0, 0.0, 1.0, 0.0]),
            ShearY => warping.step([1.0, 0.0, 0.0, amount, 1.0, 0.0]),
            TranslateX => warping.step([1.0, 0.0, amount, 0.0, 1.0, 0.0]),
            TranslateY => warping.step([1.0, 0.0, 0.0, 0.0, 1.0, amount]),
        }
    }
}

/// RandAugment with the ranges that timm uses for increasing magnitudes.
pub struct RandAugment {
    pub count: usize,
    pub magnitude: f64,
    /// The magnitude's standard deviation. Infinity means a uniform draw up to the magnitude.
    pub std: f64,
    pub probability: f64,
    pub choices: Vec<Named>,
}

impl RandAugment {
    pub(super) fn draw(
        &self,
        random: &mut Random,
        size: [f64; 2],
        warping: Warping,
        steps: &mut Vec<Step>,
    ) {
        for _ in 0..self.count {
            let named = self.choices[random.below(self.choices.len())];
            if !random.chance(self.probability) {
                continue;
            }
            let magnitude = match self.std.is_finite() {
                true => self.magnitude + self.std * random.normal(),
                false => self.magnitude * random.uniform(),
            };
            let level = magnitude.clamp(0.0, 10.0) / 10.0;
            let signed = random.signed(level);
            let amount = match named {
                AutoContrast | Equalize | Invert => 0.0,
                Posterize => 4.0 - (4.0 * level).floor(),
                Solarize => 256.0 - (256.0 * level).floor(),
                SolarizeAdd => (110.0 * level).floor(),
                Saturation | Contrast | Brightness | Sharpness => 1.0 + 0.9 * signed,
                Rotate => 30.0 * signed,
                ShearX | ShearY => 0.3 * signed,
                TranslateX => 0.45 * signed * size[0],
                TranslateY => 0.45 * signed * size[1],
            };
            steps.push(named.step(amount, size, warping));
        }
    }
}

/// Draws TrivialAugment's one step, with the 31 levels and wide ranges that torchvision uses.
pub(super) fn trivial(random: &mut Random, size: [f64; 2], warping: Warping) -> Option<Step> {
    // The fourteenth choice leaves the picture as it is.
    let named = *Named::ALL[..13].get(random.below(14))?;
    let level = random.below(31) as f64;
    let signed = random.signed(level);
    let amount = match named {
        AutoContrast | Equalize | Invert | SolarizeAdd => 0.0,
        Posterize => 8.0 - (level / 5.0).round(),
        Solarize => (255.0 - 8.5 * level).ceil(),
        Saturation | Contrast | Brightness | Sharpness => 1.0 + 0.033 * signed,
        Rotate => 4.5 * signed,
        ShearX | ShearY => 0.033 * signed,
        TranslateX | TranslateY => (32.0 * signed / 30.0).trunc(),
    };
    Some(named.step(amount, size, warping))
}
