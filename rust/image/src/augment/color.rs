//! The steps that mix a pixel's channels. The compiler vectorises the plain loops.

use super::Shape;
use super::words::{Words, with_words};
use crate::Simd;
use crate::packed::luma;

/// Moves from one level towards another by `factor`, with Pillow's arithmetic.
#[inline(always)]
pub fn blend(from: i32, to: i32, factor: f32) -> u8 {
    let level = from as f32 + factor * (to - from) as f32;
    let level = if level > 0.0 { level } else { 0.0 };
    let level = if level < 255.0 { level } else { 255.0 };
    // SAFETY: `level` lies between 0 and 255, even for NaN. A checked cast is not vectorised.
    unsafe { level.to_int_unchecked::<i32>() as u8 }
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
pub fn rotate_hue(simd: Simd, colors: &mut [u8], shape: Shape, turns: f32) {
    if shape.colors() == 3 {
        let sixths = ((turns - turns.round()) * 6.0 * 8192.0).round() as i16;
        with_words!(simd, rotate(colors, sixths));
    }
}

/// `sixths` is the angle in sixths of a turn, with 13 fractional bits.
///
/// A pixel's hue is measured in levels, so that a sixth of a turn is the range of its channels.
/// This needs no division, and rounds only once.
#[inline(always)]
fn rotate<W: Words>(colors: &mut [u8], sixths: i16) {
    let (reds, rest) = colors.split_at_mut(colors.len() / 3);
    let (greens, blues) = rest.split_at_mut(reds.len());
    for at in (0..reds.len()).step_by(W::LANES) {
        let red = W::load_bytes(reds, at);
        let green = W::load_bytes(greens, at);
        let blue = W::load_bytes(blues, at);
        let (low, high) = (red.min(green).min(blue), red.max(green).max(blue));
        let range = high - low;
        let (green_hue, blue_hue) = (range.shift_left(1), range.shift_left(2));
        let hue = green.if_equal(high, green_hue + blue - red, blue_hue + red - green);
        let hue = red.if_equal(high, green - blue, hue) + blue_hue.scale(W::splat(sixths));
        level(hue, low, high).store_bytes(reds, at);
        level(hue - green_hue, low, high).store_bytes(greens, at);
        level(hue - blue_hue, low, high).store_bytes(blues, at);
    }
}

/// A channel is highest up to a sixth of a turn from its own hue, and lowest from a third.
#[inline(always)]
fn level<W: Words>(angle: W, low: W, high: W) -> W {
    let range = high - low;
    let turn = range.shift_left(2) + range.shift_left(1);
    let distance = angle.abs().min((turn - angle.abs()).abs());
    (high + range - distance).min(high).max(low)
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
