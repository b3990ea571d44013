//! The resize kernels in plain Rust, shaped for the compiler to vectorise.

use super::{BAND, Band, PAD, bias};

/// Resizes a band into `out`, which has `BAND` equally long rows. `levels` is working memory.
pub fn resize(band: &Band, levels: &mut [u16], out: &mut [u8]) {
    resize_with::<u16>(band, levels, out)
}

/// The same with exact sums, for filters with very many taps.
pub fn resize_wide(band: &Band, levels: &mut [u16], out: &mut [u8]) {
    resize_with::<u32>(band, levels, out)
}

/// A weighted sum of 8.8 fixed-point levels.
trait Sum: Copy {
    fn start(taps: usize) -> Self;
    fn add(self, level: u16, weight: u16) -> Self;
    fn level(self) -> u16;
}

impl Sum for u16 {
    fn start(taps: usize) -> Self {
        bias(taps)
    }

    fn add(self, level: u16, weight: u16) -> Self {
        self.wrapping_add(((u32::from(level) * u32::from(weight)) >> 16) as u16)
    }

    fn level(self) -> u16 {
        self
    }
}

impl Sum for u32 {
    fn start(_: usize) -> Self {
        1 << 15
    }

    fn add(self, level: u16, weight: u16) -> Self {
        self.wrapping_add(u32::from(level) * u32::from(weight))
    }

    fn level(self) -> u16 {
        (self >> 16) as u16
    }
}

fn resize_with<S: Sum>(band: &Band, levels: &mut [u16], out: &mut [u8]) {
    let columns = levels.as_chunks_mut::<BAND>().0;
    for (lane, y) in band.outputs.clone().enumerate() {
        let (first, weights) = band.vertical.of(y);
        let rows = &band.rows[first - band.top..];
        let strips = columns[..rows[0].len()].as_chunks_mut::<PAD>().0;
        for (strip, columns) in strips.iter_mut().enumerate() {
            let mut sums = [S::start(weights.len()); PAD];
            for (row, &weight) in rows.iter().zip(weights) {
                for (sum, &level) in sums.iter_mut().zip(&row.as_chunks::<PAD>().0[strip]) {
                    *sum = sum.add(u16::from(level) << 8, weight);
                }
            }
            for (column, sum) in columns.iter_mut().zip(sums) {
                column[lane % BAND] = sum.level();
            }
        }
    }
    let stride = out.len() / BAND;
    for x in 0..band.horizontal.firsts.len() {
        let (first, weights) = band.horizontal.of(x);
        let mut sums = [S::start(weights.len()); BAND];
        for (column, &weight) in columns[first..].iter().zip(weights) {
            for (sum, &level) in sums.iter_mut().zip(column) {
                *sum = sum.add(level, weight);
            }
        }
        let rounded = sums.map(|sum| (sum.level().wrapping_add(128) >> 8) as u8);
        for (lane, level) in rounded.into_iter().enumerate() {
            out[lane * stride + x] = level;
        }
    }
}
