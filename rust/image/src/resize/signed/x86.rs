//! The kernels for AVX2 and AVX-512, which differ only in their vectors.
//!
//! The horizontal pass loads a window of source bytes for several neighbouring outputs. A shuffle
//! then moves each output's pair of samples under its pair of weights.

use super::taps::Taps;

/// Taps, with the windows and shuffles that gather their samples.
pub struct Filter<'a> {
    pub taps: &'a Taps,
    /// The first source pixel of each window.
    pub starts: Vec<u32>,
    /// The shuffle indices of each output's first pair. They extend two bytes to two words.
    pub indices: Vec<u32>,
    /// The number of pairs that a window covers before it must move on.
    pub pairs_per_window: usize,
}

impl<'a> Filter<'a> {
    /// Arranges taps for windows of `bytes` bytes, if these can each hold a pair for `OUTPUTS` outputs.
    #[inline(always)]
    pub fn new<const OUTPUTS: usize>(taps: &'a Taps, bytes: usize) -> Option<Self> {
        let groups = taps.firsts.as_chunks::<OUTPUTS>().0;
        let spread = |firsts: &[u32; OUTPUTS]| firsts[0].abs_diff(firsts[OUTPUTS - 1]) as usize;
        let pairs_per_window = bytes.saturating_sub(groups.iter().map(spread).max()?) / 2;
        if pairs_per_window == 0 {
            return None;
        }
        let (mut starts, mut indices) = (vec![0; groups.len()], taps.firsts.clone());
        for (start, indices) in starts.iter_mut().zip(indices.as_chunks_mut::<OUTPUTS>().0) {
            *start = indices[0].min(indices[OUTPUTS - 1]);
            for index in indices {
                *index = (*index - *start) * 0x0001_0001 + 0x8001_8000;
            }
        }
        Some(Self {
            taps,
            starts,
            indices,
            pairs_per_window,
        })
    }
}

/// Defines `arrange`, `horizontal` and `vertical` from a module's `Vector` and its operations.
macro_rules! kernels {
    ($features:literal) => {
        /// The number of outputs in a vector, and the number of windows that it holds.
        const OUTPUTS: usize = size_of::<Vector>() / 4;
        const WINDOWS: usize = size_of::<Vector>() / WINDOW_BYTES;

        #[target_feature(enable = $features)]
        pub fn arrange(taps: &Taps) -> Option<Filter<'_>> {
            Filter::new::<{ OUTPUTS / WINDOWS }>(taps, WINDOW_BYTES)
        }

        #[target_feature(enable = $features)]
        pub fn horizontal(filter: &Filter, lines: Lines, out: [&mut [Block]; 2]) {
            match filter.taps.pairs {
                pairs if pairs > filter.pairs_per_window => filter_lines::<0>(filter, lines, out),
                2 => filter_lines::<2>(filter, lines, out),
                3 => filter_lines::<3>(filter, lines, out),
                4 => filter_lines::<4>(filter, lines, out),
                5 => filter_lines::<5>(filter, lines, out),
                6 => filter_lines::<6>(filter, lines, out),
                _ => filter_lines::<0>(filter, lines, out),
            }
        }

        /// `PAIRS` is the number of pairs of taps if one window covers them, or 0 for any number.
        #[target_feature(enable = $features)]
        fn filter_lines<const PAIRS: usize>(filter: &Filter, lines: Lines, out: [&mut [Block]; 2]) {
            let (pairs, pairs_per_window) = match PAIRS {
                0 => (filter.taps.pairs, filter.pairs_per_window),
                _ => (PAIRS, PAIRS),
            };
            let length = lines[0].len();
            let lines = [&lines[0][..length], &lines[1][..length], &lines[2][..length], &lines[3][..length]];
            let [upper, lower] = out;
            let outputs = cast_slice_mut::<_, Vector>(upper).iter_mut().zip(cast_slice_mut::<_, Vector>(lower));
            let shuffles = (filter.starts.as_chunks::<WINDOWS>().0.iter()).zip(filter.indices.as_chunks::<OUTPUTS>().0);
            for (at, ((upper, lower), (starts, &first_indices))) in outputs.zip(shuffles).enumerate() {
                let (block, part) = (at / (LANES / OUTPUTS), at % (LANES / OUTPUTS));
                let mut weights = &filter.taps.weights[block * pairs..][..pairs];
                let (mut sums, mut offset) = ([splat(HALF); ROWS], 0);
                while !weights.is_empty() {
                    let mut windows = sums;
                    for (window, line) in windows.iter_mut().zip(lines) {
                        *window = load_windows(line, starts, offset);
                    }
                    let covered;
                    (covered, weights) = weights.split_at(pairs_per_window.min(weights.len()));
                    let mut indices: Vector = cast(first_indices);
                    for weights in covered {
                        let weights = cast_ref::<_, [Vector; LANES / OUTPUTS]>(weights)[part];
                        for (sum, window) in sums.iter_mut().zip(windows) {
                            *sum = add_products(*sum, shuffle(window, indices), weights);
                        }
                        indices = add(indices, splat(0x0002_0002));
                    }
                    offset += 2 * pairs_per_window;
                }
                (*upper, *lower) = (interleave(sums[0], sums[1]), interleave(sums[2], sums[3]));
            }
        }

        #[target_feature(enable = $features)]
        pub fn vertical(ring: &[Block], rows: &[RowPair], out: &mut [u8]) {
            match rows.len() {
                3 => sum_rows::<3>(ring, rows, out),
                4 => sum_rows::<4>(ring, rows, out),
                5 => sum_rows::<5>(ring, rows, out),
                6 => sum_rows::<6>(ring, rows, out),
                _ => sum_rows::<0>(ring, rows, out),
            }
        }

        /// `PAIRS` is the number of pairs of rows, or 0 for any number.
        #[target_feature(enable = $features)]
        fn sum_rows<const PAIRS: usize>(ring: &[Block], rows: &[RowPair], out: &mut [u8]) {
            let rows = if PAIRS == 0 { rows } else { &rows[..PAIRS] };
            let ring = cast_slice::<_, Vector>(ring).as_chunks::<4>().0;
            let out = out.as_chunks_mut::<{ 4 * OUTPUTS }>().0;
            let count = out.len();
            for (at, out) in out.iter_mut().enumerate() {
                let mut sums = [splat(HALF); 4];
                for &(start, weights) in rows {
                    let row = &ring[start / GROUP * (LANES / OUTPUTS)..][..count];
                    for (sum, samples) in sums.iter_mut().zip(row[at]) {
                        *sum = add_products(*sum, samples, splat(cast(weights)));
                    }
                }
                *out = cast(pack(sums));
            }
        }
    };
}
pub(super) use kernels;
