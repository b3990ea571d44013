//! Parses short decimals into floats four at a time, for matrices. It gives the same values as
//! `Decimal`, which takes every cell that this does not, and all cells on a processor without AVX2.

use crate::fields::Fields;

/// Fills the first `slots` from the first `columns`, and returns how many. It stops before a group
/// of four that has another kind of cell. `SIZE` is 4 for float32, and 8 for float64.
#[inline]
pub fn parse_run<const SIZE: usize>(
    fields: &Fields,
    columns: &[usize],
    point: u8,
    slots: &mut [[u8; SIZE]],
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if columns.len() >= 4 && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::parse_run(fields, columns, point, slots) };
    }
    let _ = (fields, columns, point, slots);
    0
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crate::fields::Fields;
    use crate::number::POWERS_OF_TEN;

    /// The 16 bytes that end with a cell, a mask of those after its sign, and its sign bit.
    #[derive(Clone, Copy)]
    struct Cell<'a> {
        window: &'a [u8; 16],
        inside: &'static [u8; 16],
        sign: i64,
    }

    #[inline(always)]
    fn cell(fields: &Fields, column: usize, point: u8) -> Option<Cell<'_>> {
        static MASKS: [[u8; 16]; 2] = [[0; 16], [0xff; 16]];
        let (window, length, negative) = fields.unsigned_window(column)?;
        let inside = MASKS.as_flattened().get(length..)?.first_chunk()?;
        let sign = i64::from(negative) << 63;
        // A cell needs a digit besides its point.
        (length > usize::from(window[15] == point)).then_some(Cell {
            window,
            inside,
            sign,
        })
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn load(low: &[u8; 16], high: &[u8; 16]) -> __m256i {
        // SAFETY: each reference covers its 16 bytes, and these loads need no alignment.
        unsafe { _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()) }
    }

    /// For the cell in each half, returns its digits in groups of four, two numbers that add up to
    /// the count of bytes up to its point, and a vector that is not zero if it is malformed.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn two(low: Cell, high: Cell, point: u8) -> [__m256i; 3] {
        let (text, inside) = (load(low.window, high.window), load(low.inside, high.inside));
        let is_point = _mm256_cmpeq_epi8(text, _mm256_set1_epi8(point as i8));
        let is_point = _mm256_and_si256(is_point, inside);
        let values = _mm256_and_si256(_mm256_sub_epi8(text, _mm256_set1_epi8(b'0' as i8)), inside);
        let mut to_point = _mm256_or_si256(is_point, _mm256_srli_si256::<1>(is_point));
        to_point = _mm256_or_si256(to_point, _mm256_srli_si256::<2>(to_point));
        to_point = _mm256_or_si256(to_point, _mm256_srli_si256::<4>(to_point));
        to_point = _mm256_or_si256(to_point, _mm256_srli_si256::<8>(to_point));
        // Shift the bytes before the last point by one, overwriting it. Only digits may remain.
        let values = _mm256_blendv_epi8(values, _mm256_slli_si256::<1>(values), to_point);
        let pairs = _mm256_maddubs_epi16(values, _mm256_set1_epi16(1 << 8 | 10));
        [
            _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 100)),
            _mm256_sad_epu8(_mm256_abs_epi8(to_point), _mm256_setzero_si256()),
            _mm256_subs_epu8(values, _mm256_set1_epi8(9)),
        ]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn four(cells: [Cell; 4], point: u8) -> Option<__m256d> {
        let [even, even_counts, even_errors] = two(cells[0], cells[2], point);
        let [odd, odd_counts, odd_errors] = two(cells[1], cells[3], point);
        let fours = _mm256_packus_epi32(even, odd);
        let eights = _mm256_madd_epi16(fours, _mm256_set1_epi32(1 << 16 | 10_000));
        let high = _mm256_mul_epu32(eights, _mm256_set1_epi64x(100_000_000));
        let digits = _mm256_add_epi64(high, _mm256_srli_epi64::<32>(eights));
        let errors = _mm256_or_si256(even_errors, odd_errors);
        let errors = _mm256_or_si256(errors, _mm256_srli_epi64::<52>(digits));
        if _mm256_testz_si256(errors, errors) == 0 {
            return None;
        }
        // An integer below 2^52 becomes a float as the fraction bits of 2^52, less that number.
        let base = _mm256_set1_pd((1u64 << 52) as f64);
        let digits = _mm256_sub_pd(_mm256_or_pd(_mm256_castsi256_pd(digits), base), base);
        let counts = _mm256_add_epi64(
            _mm256_unpacklo_epi64(even_counts, odd_counts),
            _mm256_unpackhi_epi64(even_counts, odd_counts),
        );
        // SAFETY: both types are 32 bytes, in which every pattern is valid.
        let [a, b, c, d] = unsafe { transmute::<__m256i, [usize; 4]>(counts) };
        let power = |count: usize| POWERS_OF_TEN[count.wrapping_neg() & 15];
        let powers = _mm256_setr_pd(power(a), power(b), power(c), power(d));
        let signs = _mm256_setr_epi64x(cells[0].sign, cells[1].sign, cells[2].sign, cells[3].sign);
        let magnitudes = _mm256_div_pd(digits, powers);
        Some(_mm256_or_pd(magnitudes, _mm256_castsi256_pd(signs)))
    }

    #[target_feature(enable = "avx2")]
    pub fn parse_run<const SIZE: usize>(
        fields: &Fields,
        columns: &[usize],
        point: u8,
        slots: &mut [[u8; SIZE]],
    ) -> usize {
        let mut count = 0;
        for (&[a, b, c, d], slots) in columns.as_chunks().0.iter().zip(slots.chunks_exact_mut(4)) {
            let (Some(a), Some(b), Some(c), Some(d)) = (
                cell(fields, a, point),
                cell(fields, b, point),
                cell(fields, c, point),
                cell(fields, d, point),
            ) else {
                break;
            };
            let Some(values) = four([a, b, c, d], point) else {
                break;
            };
            if SIZE == 4 {
                // See `Decimal::to_f32` for the values that cannot be rounded a second time.
                let low_bits = _mm256_slli_epi64::<35>(_mm256_castpd_si256(values));
                let is_halfway = _mm256_cmpeq_epi64(low_bits, _mm256_set1_epi64x(i64::MIN));
                if _mm256_testz_si256(is_halfway, is_halfway) == 0 {
                    break;
                }
                // SAFETY: both types are 16 bytes, in which every pattern is valid.
                let bytes = unsafe { transmute::<__m128, [u8; 16]>(_mm256_cvtpd_ps(values)) };
                slots.as_flattened_mut().copy_from_slice(&bytes);
            } else {
                // SAFETY: both types are 32 bytes, in which every pattern is valid.
                let bytes = unsafe { transmute::<__m256d, [u8; 32]>(values) };
                slots.as_flattened_mut().copy_from_slice(&bytes);
            }
            count += 4;
        }
        count
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::Dialect;

    #[test]
    fn a_run_has_the_values_of_the_standard_parser() {
        let dialect = Dialect {
            delimiter: Some(b','),
            quote: None,
            comment: Vec::new(),
            quoted_newlines: false,
            cr_ends_lines: false,
            width: 4,
            skip_blank_lines: false,
            trim: false,
            max_line_length: 999,
            max_field_length: 999,
            truncate: false,
            decimal: b'.',
            thousands: Vec::new(),
            base: 10,
            missing: Vec::new(),
            missing_text: false,
        };
        let (mut state, mut fields, mut parsed) = (1u64, Fields::default(), 0);
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % limit
        };
        for _ in 0..50_000 {
            let cells: [String; 4] = std::array::from_fn(|_| {
                let mut cell: Vec<u8> = (0..below(18)).map(|_| b'0' + below(10) as u8).collect();
                for (byte, odds) in [(b'.', 2), (b".-/:e"[below(5)], 20)] {
                    if below(odds) == 0 {
                        cell.insert(below(cell.len() + 1), byte);
                    }
                }
                ["", "-"][below(2)].to_owned() + str::from_utf8(&cell).unwrap()
            });
            fields.split(cells.join(",").as_bytes(), &dialect).unwrap();
            let (mut narrow, mut wide) = ([[0; 4]; 4], [[0; 8]; 4]);
            for column in 0..parse_run(&fields, &[0, 1, 2, 3], b'.', &mut narrow) {
                let expected: f32 = cells[column].parse().unwrap();
                assert_eq!(narrow[column], expected.to_le_bytes());
            }
            for column in 0..parse_run(&fields, &[0, 1, 2, 3], b'.', &mut wide) {
                let expected: f64 = cells[column].parse().unwrap();
                assert_eq!(wide[column], expected.to_le_bytes());
                parsed += 1;
            }
        }
        assert!(parsed > 40_000 || !is_x86_feature_detected!("avx2"));
    }
}
