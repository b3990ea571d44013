//! The two kernels that run on every byte of a CSV file: finding delimiters and parsing decimals.
//!
//! Every x86-64 processor has SSE2, so no run-time detection is needed. The portable versions give
//! the same results.

/// An unsigned decimal of at most 16 characters: `digits` / 10^`scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digits {
    pub digits: u64,
    pub scale: u32,
    pub has_point: bool,
}

#[cfg(not(target_arch = "x86_64"))]
pub use portable::{matches, trailing_digits};
#[cfg(target_arch = "x86_64")]
pub use sse2::{matches, trailing_digits};

pub mod portable {
    use super::Digits;

    /// Returns a mask in which bit i is set if `block[i]` equals `byte`.
    #[inline(always)]
    pub fn matches(block: &[u8; 64], byte: u8) -> u64 {
        const LOW: u64 = u64::from_ne_bytes([0x7f; 8]);
        let words = block.as_chunks::<8>().0.iter().enumerate();
        words.fold(0, |mask, (index, &word)| {
            let other = u64::from_le_bytes(word) ^ u64::from_ne_bytes([byte; 8]);
            let equal = !(((other & LOW) + LOW) | other | LOW) >> 7;
            // The multiplication gathers the low bit of each byte into the top byte.
            mask | (equal.wrapping_mul(0x0102_0408_1020_4080) >> 56) << (8 * index)
        })
    }

    /// Parses the last `length` bytes of `window`, if they are digits with at most one `point`.
    #[inline(always)]
    pub fn trailing_digits(window: &[u8; 16], length: usize, point: u8) -> Option<Digits> {
        let text = &window[16usize.checked_sub(length)?..];
        let (mut digits, mut scale) = (0, None);
        for (at, &byte) in text.iter().enumerate() {
            if byte.is_ascii_digit() {
                digits = digits * 10 + u64::from(byte - b'0');
            } else if byte != point || scale.replace(length - at - 1).is_some() {
                return None;
            }
        }
        (length > usize::from(scale.is_some())).then_some(Digits {
            digits,
            scale: scale.unwrap_or(0) as u32,
            has_point: scale.is_some(),
        })
    }
}

#[cfg(target_arch = "x86_64")]
mod sse2 {
    use std::arch::x86_64::*;

    use super::Digits;

    #[inline(always)]
    fn load(bytes: &[u8; 16]) -> __m128i {
        // SAFETY: the reference covers the 16 bytes, and this load needs no alignment.
        unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }
    }

    /// Returns a mask that selects the last `count` of 16 bytes.
    #[inline(always)]
    fn tail(count: usize) -> Option<__m128i> {
        static MASKS: [[u8; 16]; 2] = [[0; 16], [0xff; 16]];
        Some(load(MASKS.as_flattened().get(count..)?.first_chunk()?))
    }

    #[inline(always)]
    pub fn matches(block: &[u8; 64], byte: u8) -> u64 {
        let parts = block.as_chunks::<16>().0.iter().enumerate();
        parts.fold(0, |mask, (index, part)| {
            // SAFETY: every x86-64 processor has SSE2.
            let bits =
                unsafe { _mm_movemask_epi8(_mm_cmpeq_epi8(load(part), _mm_set1_epi8(byte as i8))) };
            mask | (bits as u64) << (16 * index)
        })
    }

    /// This does not branch on the length or the position of the point, which are unpredictable in
    /// real data.
    #[inline(always)]
    pub fn trailing_digits(window: &[u8; 16], length: usize, point: u8) -> Option<Digits> {
        let (text, inside) = (load(window), tail(length)?);
        // SAFETY: every x86-64 processor has SSE2.
        unsafe {
            let is_point = _mm_and_si128(_mm_cmpeq_epi8(text, _mm_set1_epi8(point as i8)), inside);
            let points = _mm_movemask_epi8(is_point) as u16;
            let values = _mm_and_si128(_mm_sub_epi8(text, _mm_set1_epi8(b'0' as i8)), inside);
            // Adding 118 sets the top bit of every byte above 9, which marks the non-digits.
            let others = _mm_movemask_epi8(_mm_adds_epu8(values, _mm_set1_epi8(118))) as u16;
            let has_point = points != 0;
            if (others ^ points) | (points & points.wrapping_sub(1)) != 0
                || length == usize::from(has_point)
            {
                return None;
            }
            // Shift the digits before the point by one byte, overwriting the point.
            let after = points.leading_zeros();
            let stay = tail(after as usize)?;
            let moved = _mm_andnot_si128(stay, _mm_slli_si128::<1>(values));
            let values = _mm_or_si128(_mm_and_si128(values, stay), moved);
            let pairs = _mm_srli_epi16::<8>(_mm_mullo_epi16(values, _mm_set1_epi16(10 << 8 | 1)));
            let fours = _mm_madd_epi16(pairs, _mm_set1_epi32(1 << 16 | 100));
            let fours = _mm_packs_epi32(fours, fours);
            let eights = _mm_madd_epi16(fours, _mm_set1_epi32(1 << 16 | 10_000));
            let eights = _mm_cvtsi128_si64(eights) as u64;
            Some(Digits {
                digits: (eights & 0xffff_ffff) * 100_000_000 + (eights >> 32),
                scale: after & 15,
                has_point,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_gives_the_same_result() {
        let mut state = 1u64;
        for _ in 0..20_000 {
            let block: [u8; 64] = std::array::from_fn(|_| {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
                b"0123456789012345678901234567..,\xae"[(state >> 59) as usize]
            });
            assert_eq!(matches(&block, b'.'), portable::matches(&block, b'.'));
            let window = block.first_chunk().unwrap();
            for length in 0..18 {
                let expected = portable::trailing_digits(window, length, b'.');
                assert_eq!(trailing_digits(window, length, b'.'), expected);
            }
        }
    }
}
