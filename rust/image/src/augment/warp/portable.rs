//! The warp kernel without intrinsics.

use bytemuck::cast;
use wide::i16x8;

use super::{BIAS, FRACTION, Line, split};

/// Fills `out`. Pixels beyond the part of the line that shows the source get arbitrary values.
pub fn sample(line: &Line, out: &mut [[u8; 4]]) {
    let [mut x, mut y] = line.start;
    let last = line.pixels.len() - 3 * line.stride - 4;
    let taps = if line.linear { 1..3 } else { 0..4 };
    for pixel in out {
        let ((left, x_phase), (top, y_phase)) = (split(x), split(y));
        (x, y) = (x + line.step[0], y + line.step[1]);
        let corner = top.wrapping_mul(line.stride).wrapping_add(left).min(last);
        let mut sum = i16x8::ZERO;
        for half in [0, 2] {
            let pair = |pixels: &[[i16; 4]]| cast::<_, i16x8>([pixels[half], pixels[half + 1]]);
            let mut columns = i16x8::ZERO;
            for tap in taps.clone() {
                let weight = i16x8::splat(line.weights[y_phase][tap][0]);
                columns += pair(&line.pixels[corner + tap * line.stride..]).mul_scale_round(weight);
            }
            sum += columns.mul_scale_round(pair(&line.weights[x_phase]));
        }
        let sum = sum.to_array();
        *pixel =
            [0, 1, 2, 3].map(|at| ((sum[at] + sum[at + 4] + BIAS) >> FRACTION).clamp(0, 255) as u8);
    }
}
