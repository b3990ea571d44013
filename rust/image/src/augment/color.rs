//! The steps that mix a pixel's channels. The loops are written for the compiler to vectorise.

use super::Shape;
use crate::Simd;

/// Moves from one level towards another by `factor`, with Pillow's arithmetic.
#[inline(always)]
pub fn blend(from: i32, to: i32, factor: f32) -> u8 {
    let level = from as f32 + factor * (to - from) as f32;
    let level = if level > 0.0 { level } else { 0.0 };
    let level = if level < 255.0 { level } else { 255.0 };
    // SAFETY: `level` lies between 0 and 255, even for NaN. A checked cast is not vectorised.
    unsafe { level.to_int_unchecked::<i32>() as u8 }
}

/// The luma of ITU-R 601, with Pillow's arithmetic.
#[inline(always)]
fn luma(pixel: [u8; 3]) -> i32 {
    let [red, green, blue] = pixel.map(i32::from);
    // The weights are 19595, 38470 and 7471. In this form, the factors fit in 16 bits.
    green + ((19595 * (red - green) + 7471 * (blue - green) + 0x8000) >> 16)
}

/// Returns the mean luma, rounded.
pub fn mean_luma(simd: Simd, colors: &[u8], shape: Shape) -> i32 {
    /// The number of levels whose sum fits in 32 bits.
    const PART: usize = 1 << 22;
    let pixels = shape.pixels();
    let [red, green, blue] = [0, 1, 2].map(|at| &colors[at % shape.colors() * pixels..][..pixels]);
    let mut total = 0;
    for ((red, green), blue) in (red.chunks(PART).zip(green.chunks(PART))).zip(blue.chunks(PART)) {
        total += simd.run_widest(
            #[inline(always)]
            || {
                let mut sum = 0;
                for ((&red, &green), &blue) in red.iter().zip(green).zip(blue) {
                    sum += luma([red, green, blue]);
                }
                sum as usize
            },
        );
    }
    ((total + pixels / 2) / pixels) as i32
}

pub fn to_grey(simd: Simd, colors: &mut [u8], shape: Shape) {
    map_pixels(
        simd,
        colors,
        shape,
        #[inline(always)]
        |pixel| [luma(pixel) as u8; 3],
    )
}

pub fn saturate(simd: Simd, colors: &mut [u8], shape: Shape, factor: f32) {
    map_pixels(
        simd,
        colors,
        shape,
        #[inline(always)]
        move |pixel @ [red, green, blue]| {
            let grey = luma(pixel);
            let change = |level: u8| blend(grey, level.into(), factor);
            [change(red), change(green), change(blue)]
        },
    )
}

/// Rotates the hue of HSV, which keeps each pixel's highest and lowest level.
///
/// The hue is measured in levels, so that a full turn is six times the difference of those two.
/// This needs no division, and rounds only once.
pub fn rotate_hue(simd: Simd, colors: &mut [u8], shape: Shape, turns: f32) {
    let sixths = (turns.rem_euclid(1.0) * 6.0 * 8192.0).round() as u16;
    map_pixels(
        simd,
        colors,
        shape,
        #[inline(always)]
        move |[red, green, blue]| {
            let [red, green, blue] = [red as i16, green as i16, blue as i16];
            let high = red.max(green).max(blue);
            let range = high - red.min(green).min(blue);
            let hue = if red == high {
                green - blue
            } else if green == high {
                2 * range + blue - red
            } else {
                4 * range + red - green
            };
            let hue = hue + ((high_product(range as u16 * 16, sixths) + 1) / 2) as i16;
            let hue = if hue < 5 * range {
                hue
            } else {
                hue - 6 * range
            };
            // A channel is highest within a sixth of a turn of its own hue, and lowest from a third.
            let level = |own_hue: i16| {
                let distance = (hue - own_hue).abs();
                let distance = distance.min(6 * range - distance);
                (high - (distance - range).max(0).min(range)) as u8
            };
            [level(0), level(2 * range), level(4 * range)]
        },
    )
}

/// The upper half of a product, which is one instruction on vectors.
#[inline(always)]
pub fn high_product(a: u16, b: u16) -> u16 {
    ((u32::from(a) * u32::from(b)) >> 16) as u16
}

/// Changes each pixel of a colour picture, and leaves a grey picture as it is.
#[inline(always)]
fn map_pixels(simd: Simd, colors: &mut [u8], shape: Shape, change: impl Fn([u8; 3]) -> [u8; 3]) {
    if shape.colors() < 3 {
        return;
    }
    let (red, rest) = colors.split_at_mut(shape.pixels());
    let (green, blue) = rest.split_at_mut(shape.pixels());
    simd.run_widest(
        #[inline(always)]
        move || {
            for ((red, green), blue) in red.iter_mut().zip(green).zip(blue) {
                [*red, *green, *blue] = change([*red, *green, *blue]);
            }
        },
    )
}
