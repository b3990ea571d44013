//! Linear prediction of several subframes at once.

use fearless_simd::{Level, dispatch, i64x8, prelude::*};

/// The number of subframes that are predicted together. A frame has at most this many.
pub const LANES: usize = 8;
const MAX_ORDER: usize = 32;

/// One value from each of several subframes.
pub type Row = [i32; LANES];

/// How a subframe's samples follow from its residuals.
#[derive(Default)]
pub struct Subframe {
    pub order: usize,
    /// The first weight is that of the newest sample.
    pub weights: [i32; MAX_ORDER],
    pub shift: u32,
    pub wasted_bits: u32,
}

/// Up to `LANES` subframes. Lanes hold arbitrary values outside their subframes.
#[derive(Default)]
pub struct Table {
    /// The samples follow `MAX_ORDER` rows of zeros, so that every sample has a past.
    rows: Vec<Row>,
    pub subframes: Vec<Subframe>,
    longest: usize,
}

impl Table {
    /// Returns the rows and the lane for the next subframe, which has `length` samples.
    pub fn next_lane(&mut self, length: usize) -> (&mut [Row], usize) {
        let lane = self.subframes.len();
        self.longest = if lane == 0 {
            length
        } else {
            self.longest.max(length)
        };
        self.rows.resize(MAX_ORDER + self.longest, [0; LANES]);
        (&mut self.rows[MAX_ORDER..][..length], lane)
    }

    pub fn copy_lane(&self, lane: usize, samples: &mut [i32]) {
        let wasted_bits = self.subframes[lane].wasted_bits;
        for (sample, row) in samples.iter_mut().zip(&self.rows[MAX_ORDER..]) {
            *sample = row[lane] << wasted_bits;
        }
    }

    /// Replaces the residuals with samples.
    pub fn predict(&mut self) {
        dispatch!(Level::new(), simd => self.predict_lanes(simd));
    }

    #[inline(always)]
    fn predict_lanes<S: Simd>(&mut self, simd: S) {
        // The weights are in the order of the rows, oldest first.
        let mut weights = [[0; LANES]; MAX_ORDER];
        let (mut orders, mut shifts) = ([0; LANES], [0; LANES]);
        for (lane, subframe) in self.subframes.iter().enumerate() {
            (orders[lane], shifts[lane]) = (subframe.order, i64::from(subframe.shift));
            for (row, &weight) in weights.iter_mut().rev().zip(&subframe.weights) {
                row[lane] = weight;
            }
        }
        let order = orders.into_iter().fold(1, usize::max);
        let (newest_weights, weights) = (
            weights[MAX_ORDER - 1],
            &weights[MAX_ORDER - order..MAX_ORDER - 1],
        );
        let (mut newest, shifts) = ([0; LANES], i64x8::load_array_ref(simd, &shifts));
        for index in 0..self.longest {
            let (past, rest) = self.rows[index..].split_at_mut(MAX_ORDER);
            let mut sums = i64x8::splat(simd, 0);
            for (weights, samples) in weights.iter().zip(&past[MAX_ORDER - order..]) {
                sums += products(simd, weights, samples);
            }
            // The newest samples come last, so that the other terms need not wait for them.
            sums += products(simd, &newest_weights, &newest);
            // A subframe's first samples are stored as they are.
            if index < order {
                sums &= widen(simd, &orders.map(|order| -i32::from(index >= order)));
            }
            let samples = widen(simd, &rest[0]) + (sums >> shifts);
            newest = samples.to_array().map(|sample| sample as i32);
            rest[0] = newest;
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, row: &Row) -> i64x8<S> {
    i64x8::load_array_ref(simd, &row.map(i64::from))
}

/// The compiler uses a widening multiplication here. Multiplying 64-bit lanes is often slow.
#[inline(always)]
fn products<S: Simd>(simd: S, a: &Row, b: &Row) -> i64x8<S> {
    let products = std::array::from_fn(|lane| i64::from(a[lane]) * i64::from(b[lane]));
    i64x8::load_array_ref(simd, &products)
}
