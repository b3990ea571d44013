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
    /// Arranges taps for windows of `bytes` bytes, if one can hold the pairs of `OUTPUTS` outputs.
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
        /// The number of vectors in a block.
        const PARTS: usize = LANES / OUTPUTS;

        pub fn arrange(taps: &Taps) -> Option<Filter<'_>> {
            Filter::new::<{ OUTPUTS / WINDOWS }>(taps, WINDOW_BYTES)
        }

        #[target_feature(enable = $features)]
        pub fn horizontal(filter: &Filter, lines: &Lines, out: [&mut [Block]; 2]) {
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
        fn filter_lines<const PAIRS: usize>(
            filter: &Filter,
            lines: &Lines,
            [upper, lower]: [&mut [Block]; 2],
        ) {
            let (pairs, pairs_per_window) = match PAIRS {
                0 => (filter.taps.pairs, filter.pairs_per_window),
                _ => (PAIRS, PAIRS),
            };
            let (weights, starts) = (&filter.taps.weights[..], filter.starts.as_chunks().0);
            let (count, first_indices) = (starts.len(), filter.indices.as_chunks::<OUTPUTS>().0);
            let (upper, lower) = (cast_slice_mut(upper), cast_slice_mut(lower));
            for plane in 0..lines.planes {
                let lines = lines.of_plane(plane);
                let upper: &mut [Vector] = &mut upper[plane * count..][..count];
                let lower: &mut [Vector] = &mut lower[plane * count..][..count];
                for (at, &first_indices) in first_indices[..count].iter().enumerate() {
                    let part = at.rem_euclid(PARTS);
                    let mut remaining = &weights[at / PARTS * pairs..][..pairs];
                    let (mut sums, mut offset) = ([splat(HALF); ROWS], 0);
                    while !remaining.is_empty() {
                        let mut windows = sums;
                        for (window, line) in windows.iter_mut().zip(lines) {
                            *window = load_windows(line, &starts[at], offset);
                        }
                        let (covered, rest) =
                            remaining.split_at(pairs_per_window.min(remaining.len()));
                        let mut indices: Vector = cast(first_indices);
                        for block in covered {
                            let weights = cast_ref::<_, [Vector; PARTS]>(block)[part];
                            for (sum, window) in sums.iter_mut().zip(windows) {
                                *sum = add_products(*sum, shuffle(window, indices), weights);
                            }
                            indices = add(indices, splat(0x0002_0002));
                        }
                        (remaining, offset) = (rest, offset + 2 * pairs_per_window);
                    }
                    upper[at] = interleave(sums[0], sums[1]);
                    lower[at] = interleave(sums[2], sums[3]);
                }
            }
        }

        #[target_feature(enable = $features)]
        pub fn vertical(ring: &[Group], rows: &[RowPair], out: &mut [[u8; GROUP * LANES]]) {
            match rows.len() {
                3 => sum_few_rows::<3>(ring, rows, out),
                4 => sum_few_rows::<4>(ring, rows, out),
                5 => sum_few_rows::<5>(ring, rows, out),
                6 => sum_few_rows::<6>(ring, rows, out),
                _ => {
                    for (at, out) in out.iter_mut().enumerate() {
                        *out = sum_groups(rows.iter().map(|row| (&ring[row.0 + at], row.1)));
                    }
                }
            }
        }

        /// With a known number of rows, their bounds are checked once and their weights stay in
        /// registers.
        #[target_feature(enable = $features)]
        fn sum_few_rows<const PAIRS: usize>(
            ring: &[Group],
            rows: &[RowPair],
            out: &mut [[u8; GROUP * LANES]],
        ) {
            let mut pairs = [(ring, [0; 2]); PAIRS];
            for (pair, &(start, weights)) in pairs.iter_mut().zip(&rows[..PAIRS]) {
                *pair = (&ring[start..][..out.len()], weights);
            }
            for (at, out) in out.iter_mut().enumerate() {
                *out = sum_groups(pairs.iter().map(|pair| (&pair.0[at], pair.1)));
            }
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn sum_groups<'a>(
            groups: impl Iterator<Item = (&'a Group, [i16; 2])>,
        ) -> [u8; GROUP * LANES] {
            let mut sums = [splat(HALF); GROUP * PARTS];
            for (group, weights) in groups {
                for (sum, &samples) in sums.iter_mut().zip(cast_slice(group)) {
                    *sum = add_products(*sum, samples, splat(cast(weights)));
                }
            }
            let mut bytes = [splat(0); PARTS];
            for (bytes, &sums) in bytes.iter_mut().zip(sums.as_chunks().0) {
                *bytes = pack(sums);
            }
            cast(bytes)
        }
    };
}
pub(super) use kernels;
