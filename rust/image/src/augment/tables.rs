//! The steps that map each level to another, merged into one table for each channel.
//!
//! The results are the same as Pillow's.

use super::color::{blend, mean_luma};
use super::lookup::look_up;
use super::{Shape, Step};
use crate::Simd;

type Table = [u8; 256];
type Histogram = [u64; 256];

const IDENTITY: Table = {
    let (mut table, mut level) = ([0; 256], 0);
    while level < 256 {
        table[level] = level as u8;
        level += 1;
    }
    table
};

/// The tables that have yet to be applied to a picture's colour planes.
pub struct Tables {
    shape: Shape,
    tables: [Table; 3],
}

impl Tables {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            tables: [IDENTITY; 3],
        }
    }

    /// Merges `step` into the tables. Returns false if it is of another kind.
    pub fn merge(&mut self, simd: Simd, step: &Step, colors: &mut [u8]) -> bool {
        let planes = colors.chunks_exact(self.shape.pixels());
        match *step {
            Step::Invert => self.map(simd, |level| !level),
            Step::Posterize { bits } => {
                let mask = (0xff00_u16 >> bits.min(8)) as u8;
                self.map(simd, |level| level & mask)
            }
            Step::Solarize { threshold } => self.map(simd, |level| match level {
                _ if u16::from(level) < threshold => level,
                _ => !level,
            }),
            Step::SolarizeAdd { add, threshold } => self.map(simd, |level| match level {
                _ if u16::from(level) < threshold => level.saturating_add(add),
                _ => level,
            }),
            Step::Brightness(factor) => self.map(simd, |level| blend(0, level.into(), factor)),
            Step::Contrast(factor) => {
                // Each pixel's luma is rounded, so the channels' histograms do not give the mean.
                self.flush(simd, colors);
                let mean = mean_luma(simd, colors, self.shape);
                self.map(simd, |level| blend(mean, level.into(), factor));
            }
            Step::AutoContrast => {
                for (table, plane) in self.tables.iter_mut().zip(planes) {
                    look_up(simd, &stretch(extremes(simd, plane, table)), table);
                }
            }
            Step::Equalize => {
                for (table, plane) in self.tables.iter_mut().zip(planes) {
                    look_up(simd, &equalize(&histogram(plane, table)), table);
                }
            }
            _ => return false,
        }
        true
    }

    /// Applies one channel's table to some of its samples.
    pub fn apply(&self, simd: Simd, channel: usize, samples: &mut [u8]) {
        if channel < self.shape.colors() && self.tables[channel] != IDENTITY {
            look_up(simd, &self.tables[channel], samples);
        }
    }

    /// Applies the tables to the whole picture, and resets them.
    pub fn flush(&mut self, simd: Simd, colors: &mut [u8]) {
        for (channel, plane) in colors.chunks_exact_mut(self.shape.pixels()).enumerate() {
            self.apply(simd, channel, plane);
        }
        self.tables = [IDENTITY; 3];
    }

    fn map(&mut self, simd: Simd, change: impl Fn(u8) -> u8) {
        let levels = self.tables.as_flattened_mut().iter_mut();
        simd.run(
            #[inline(always)]
            || levels.for_each(|level| *level = change(*level)),
        )
    }
}

/// Returns the histogram that `plane` would have after `table`.
fn histogram(plane: &[u8], table: &Table) -> Histogram {
    let mut histogram = [0; 256];
    for part in plane.chunks(u32::MAX as usize) {
        // Neighbours often have the same level. With separate counts, none waits for the last.
        let mut counts = [[0_u32; 256]; 4];
        let (groups, rest) = part.as_chunks::<8>();
        for group in groups {
            for (index, &level) in group.iter().enumerate() {
                counts[index % 4][usize::from(level)] += 1;
            }
        }
        for &level in rest {
            counts[0][usize::from(level)] += 1;
        }
        for (&count, &level) in counts.iter().flat_map(|counts| counts.iter().zip(table)) {
            histogram[usize::from(level)] += u64::from(count);
        }
    }
    histogram
}

/// Returns the lowest and the highest level that `plane` would have after `table`.
fn extremes(simd: Simd, plane: &[u8], table: &Table) -> [u8; 2] {
    let widen = |[low, high]: [u8; 2], level: u8| [low.min(level), high.max(level)];
    if !table.is_sorted() {
        let levels = IDENTITY.into_iter().zip(histogram(plane, table));
        let present = levels.filter_map(|(level, count)| (count > 0).then_some(level));
        return present.fold([u8::MAX, 0], widen);
    }
    let extremes = simd.run_widest(
        #[inline(always)]
        || {
            let (mut low, mut high) = (u8::MAX, 0);
            for &level in plane {
                (low, high) = (low.min(level), high.max(level));
            }
            [low, high]
        },
    );
    extremes.map(|level| table[usize::from(level)])
}

fn stretch([low, high]: [u8; 2]) -> Table {
    if high <= low {
        return IDENTITY;
    }
    let scale = 255.0 / f64::from(high - low);
    IDENTITY.map(|level| (f64::from(level) * scale - f64::from(low) * scale) as u8)
}

fn equalize(histogram: &Histogram) -> Table {
    let brightest = histogram.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    let per_level = (histogram.iter().sum::<u64>() - brightest) / 255;
    if per_level == 0 {
        return IDENTITY;
    }
    let mut darker = per_level / 2;
    histogram.map(|count| {
        let level = (darker / per_level).min(255);
        darker += count;
        level as u8
    })
}
